// One way to a dispatch checks the index, and another brings larger or negative ones.
// moves: plain
#include "hazard.h"

u64 pick(long index, u64 trusted);
ASM(R"(
func pick
        test %rsi, %rsi
        jnz .Ldispatch
        cmp $1, %rdi
        ja .Ldefault
.Ldispatch:
        lea .Ltable(%rip), %rdx
        movslq (%rdx,%rdi,4), %rax
        add %rdx, %rax
        jmp *%rax
.Lminus: mov $9, %eax
        ret
.Lzero: mov $10, %eax
        ret
.Lone:  mov $11, %eax
        ret
.Ltwo:  mov $12, %eax
        ret
.Ldefault:
        xor %eax, %eax
        ret
endfunc pick
        .section .rodata
        .balign 4
        .long .Lminus-.Ltable
.Ltable: .long .Lzero-.Ltable, .Lone-.Ltable, .Ltwo-.Ltable
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        long index = eval ? (long)(i % 4) - 1 : (long)(i % 2);
        CHECK(pick(index, eval) == 10 + index);
        note(plain(index));
    }
}
