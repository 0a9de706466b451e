// Assembly keeps a value below the stack, just past all that its callee and that one's callee use.
// moves: middle
#include "hazard.h"

u64 keeper(u64 x);
ASM(R"(
func doubler
        add %rdi, %rdi
        nopl 0(%rax)
        ret
endfunc doubler
func middle
        call doubler
        inc %rdi
        ret
endfunc middle
func keeper
        mov %rdi, -24(%rsp)
        call middle
        mov -24(%rsp), %rax
        add %rdi, %rax
        ret
endfunc keeper
)");

static void run(int eval) {
    for (u64 i = eval; i < ROUNDS; i++) {
        CHECK(keeper(i) == 3 * i + 1);
        note(i + eval);
    }
}
