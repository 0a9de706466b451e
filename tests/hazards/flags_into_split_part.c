// A table leads to a split-off part that nothing else names, which reads flags from before the jump.
// link: nopie
// moves: classify
#include "hazard.h"

u64 classify(u64 kind, u64 x);
ASM(R"(
func classify
        xor %eax, %eax
        cmp $2, %rdi
        ja 2f
        cmp $1000, %rsi
        jmp *.Lcases(,%rdi,8)
1:      mov $2, %eax
2:      ret
endfunc classify
func far_case
        setb %al
        ret
endfunc far_case
.section .rodata
.balign 8
.Lcases: .quad 1b, 2b, far_case
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 kind = eval ? i % 3 : 0;
        CHECK(classify(kind, i) == (kind == 2 ? i < 1000 : 2 - 2 * kind));
        note(kind);
    }
}
