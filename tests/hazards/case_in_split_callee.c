// A callee with one usual case has a single caller, and its .cold part dispatches through its table too.
// moves: run
#include "hazard.h"

u64 pick(u64 kind);
ASM(R"(
func pick
        cmp $1, %rdi
        ja pick.cold
        lea .Lcases(%rip), %rcx
        movslq (%rcx,%rdi,4), %rax
        add %rcx, %rax
        jmp *%rax
1:      mov $5, %eax
        ret
2:      mov $7, %eax
        ret
endfunc pick
.type pick.cold, @function
pick.cold:
        .cfi_startproc
        and $1, %edi
        lea .Lcases(%rip), %rcx
        movslq (%rcx,%rdi,4), %rax
        add %rcx, %rax
        jmp *%rax
endfunc pick.cold
.section .rodata
.balign 4
.Lcases: .long 1b - .Lcases, 2b - .Lcases
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 kind = eval ? i % 4 : 0;
        CHECK(pick(kind) == 5 + 2 * (kind & 1));
        note(kind);
    }
}
