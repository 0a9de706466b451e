// A jump over a lock prefix lies between the load of a table's address and its dispatch.
// moves: tally
#include "hazard.h"

u64 tally(u64 kind, u64 *counter, u64 is_alone);
ASM(R"(
func tally
        and $1, %edi
        lea .Lcases(%rip), %rcx
        test %rdx, %rdx
        jne 1f
        lock
1:      incq (%rsi)
        movslq (%rcx,%rdi,4), %rax
        add %rcx, %rax
        jmp *%rax
2:      mov $5, %eax
        ret
3:      mov $7, %eax
        ret
endfunc tally
.section .rodata
.balign 4
.Lcases: .long 2b - .Lcases, 3b - .Lcases
)");

static void run(int eval) {
    u64 counter = 0;
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 kind = eval && i % 3 == 0;
        CHECK(tally(kind, &counter, i & 1) == 5 + 2 * kind);
        note(counter + kind);
    }
}
