// Callers keep values in every scratch register across calls, as with -fipa-ra, and pass flags both ways.
// moves: across_direct across_indirect
#include "hazard.h"

u64 across_direct(u64 x), across_indirect(u64 x, void (*callee)(void));
void flip_carry(void), keep_carry(void);
ASM(R"(
func flip_carry
        cmc
        nopl 0(%rax,%rax)
        ret
endfunc flip_carry
func keep_carry
        jc 1f
        nopl 0(%rax,%rax)
        ret
1:      ret
endfunc keep_carry
.macro across name, target
func \name
        push %rbx
        .cfi_def_cfa_offset 16
        .cfi_offset %rbx, -16
        mov %rsi, %rbx
        .irp register, rax, rcx, rdx, rsi, r8, r9, r10, r11
        mov %rdi, %\register
        .endr
        bt $0, %edi
        call \target
        adc %rdi, %rax
        .irp register, rcx, rdx, rsi, r8, r9, r10, r11
        add %\register, %rax
        .endr
        pop %rbx
        .cfi_def_cfa_offset 8
        ret
endfunc \name
.endm
        across across_direct, flip_carry
        across across_indirect, *%rbx
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        int flips = eval && i % 3 == 0;
        CHECK(across_direct(i) == 9 * i + 1 - i % 2);
        CHECK(across_indirect(i, flips ? flip_carry : keep_carry) == 9 * i + (i + flips) % 2);
        note(flips);
    }
}
