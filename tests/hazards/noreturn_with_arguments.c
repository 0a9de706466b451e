// A call that never returns has arguments on the stack, and code with a shallower frame follows it.
// moves: caller
#include "hazard.h"

u64 bump(u64 x, u64, u64, u64, u64, u64, u64, u64 on_stack);
KEEP __attribute__((used)) void give_up(void) { exit(2); }
ASM(R"(
func bump
        test %rdi, %rdi
        js 1f
        push %rbx
        .cfi_def_cfa_offset 16
        call .Lnothing
        pop %rbx
        .cfi_def_cfa_offset 8
        jmp 2f
1:      push $0
        .cfi_def_cfa_offset 16
        push $0
        .cfi_def_cfa_offset 24
        call give_up
        .cfi_def_cfa_offset 8
2:      incq 16(%rsp)
        mov 16(%rsp), %rax
        ret
endfunc bump
func nothing
.Lnothing:
        ret
endfunc nothing
)");

KEEP static u64 caller(u64 x) { return bump(x, 0, 0, 0, 0, 0, 0, x) * 3; }

static void run(int eval) {
    for (u64 i = eval; i < ROUNDS; i++) {
        CHECK(caller(i) == 3 * i + 3);
        note(i + eval);
    }
}
