// An unchecked dispatch computes its index by an addition, in the register that it jumps through.
// link: nopie
// moves: pick
#include "hazard.h"

u64 pick(u64 x, u64 y);
ASM(R"(
func pick
        mov %rdi, %rax
        add %rsi, %rax
        mov .Lcases(,%rax,8), %rax
        jmp *%rax
1:      mov $5, %eax
        ret
2:      mov $7, %eax
        ret
endfunc pick
.section .rodata
.balign 8
.Lcases: .quad 1b, 2b
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 kind = eval && i % 3 == 0;
        CHECK(pick(kind - i, i) == 5 + 2 * kind);
        note(kind);
    }
}
