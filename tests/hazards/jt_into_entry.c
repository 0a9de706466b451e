// An unchecked table leads three bytes into a split-off part, where a jump at that part's entry would lie.
// moves: run
#include "hazard.h"

u64 step(u64 operation, u64 value);
ASM(R"(
func step
        mov %rsi, %rax
        lea .Ltable(%rip), %rcx
        movslq (%rcx,%rdi,4), %rdx
        add %rcx, %rdx
        jmp *%rdx
.Ladd:  add $5, %rax
        ret
.Lshift: shl $2, %rax
        ret
endfunc step
        .section .text.unlikely, "ax", @progbits
        .type step.cold, @function
step.cold:
        .cfi_startproc
.Lclear: xor %eax, %eax
        ret
.Lflip: not %rax
        add $7, %rax
        ret
        .cfi_endproc
        .size step.cold, .-step.cold
        .section .rodata
        .balign 4
.Ltable: .long .Ladd-.Ltable, .Lshift-.Ltable, .Lclear-.Ltable, .Lflip-.Ltable
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 operation = i % (eval ? 4 : 3), expected[] = {i + 5, i << 2, 0, ~i + 7};
        CHECK(step(operation, i) == expected[operation]);
        note(operation);
    }
}
