// The cases of a table of addresses read flags that were set before the jump, as GCC's may.
// link: nopie
// moves: classify
#include "hazard.h"

u64 classify(u64 kind, u64 x);
ASM(R"(
func classify
        xor %eax, %eax
        cmp $1, %rdi
        ja 3f
        cmp $1000, %rsi
        jmp *.Lcases(,%rdi,8)
1:      setb %al
        ret
2:      seta %al
3:      ret
endfunc classify
.section .rodata
.balign 8
.Lcases: .quad 1b, 2b
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 kind = eval && i % 3 == 0;
        CHECK(classify(kind, i) == (kind ? i > 1000 : i < 1000));
        note(kind);
    }
}
