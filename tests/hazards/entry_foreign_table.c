// The unchecked table of a function that training never runs leads three bytes into a hot function.
// moves: plain
#include "hazard.h"

u64 scale(u64 x), choose(u64 index, u64 x);
ASM(R"(
func scale
        mov %rdi, %rax
.Lscale: lea (%rax,%rax,4), %rax
        add $1, %rax
        ret
endfunc scale
func choose
        mov %rsi, %rax
        lea .Ltable(%rip), %rcx
        movslq (%rcx,%rdi,4), %rdx
        add %rcx, %rdx
        jmp *%rdx
.Lsame: ret
endfunc choose
        .section .rodata
        .balign 4
.Ltable: .long .Lsame-.Ltable, .Lscale-.Ltable
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        note(plain(scale(i)));
        if (eval) note(choose(i % 2, i));
    }
}
