// A jump goes to a label plus a multiple of the cases' fixed size, with no table at all.
// moves: plain
#include "hazard.h"

u64 add_steps(u64 skipped, u64 x);
ASM(R"(
func add_steps
        mov %rsi, %rax
        lea .Lsteps(%rip), %rcx
        lea (%rcx,%rdi,4), %rcx
        jmp *%rcx
.Lsteps:
        .rept 8
        add $3, %rax
        .endr
        ret
endfunc add_steps
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 skipped = eval ? i % 9 : i % 2 * 4;
        CHECK(add_steps(skipped, i) == i + 3 * (8 - skipped));
        note(plain(skipped));
    }
}
