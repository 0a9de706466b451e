// Code reads the first bytes of hot functions, as programs do that look for breakpoints or hooks.
// moves: plain
#include "hazard.h"

u64 scale(u64 x), shift(u64 x), first_word(void), third_byte(void);
ASM(R"(
func scale
.Lscale: lea (%rdi,%rdi,4), %rax
        add $1, %rax
        ret
endfunc scale
func shift
.Lshift: mov %rdi, %rax
        shl $3, %rax
        ret
endfunc shift
func first_word
        mov .Lscale(%rip), %eax
        ret
endfunc first_word
func third_byte
        movzbl .Lshift+2(%rip), %eax
        ret
endfunc third_byte
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(plain(scale(i) + shift(i)));
    if (eval) note(first_word()), note(third_byte());
}
