// Assembly keeps a value below the stack across a call, since it knows that the callee has no frame.
// moves: keeper
#include "hazard.h"

u64 keeper(u64 x);
ASM(R"(
func doubler
        add %rdi, %rdi
        nopl 0(%rax)
        ret
endfunc doubler
func keeper
        mov %rdi, -16(%rsp)
        call doubler
        mov -16(%rsp), %rax
        add %rdi, %rax
        ret
endfunc keeper
)");

static void run(int eval) {
    for (u64 i = eval; i < ROUNDS; i++) {
        CHECK(keeper(i) == 3 * i);
        note(i + eval);
    }
}
