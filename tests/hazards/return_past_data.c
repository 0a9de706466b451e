// Callees read arguments that follow the call, a number or a string, and return past them.
// moves: plain
#include "hazard.h"

u64 with_number(u64 x), with_string(u64 x);
ASM(R"(
func add_number
        mov (%rsp), %rcx
        mov (%rcx), %eax
        add %rdi, %rax
        addq $4, (%rsp)
        ret
endfunc add_number
func add_letters
        pop %rcx
        mov %rdi, %rax
1:      movzbl (%rcx), %edx
        inc %rcx
        add %rdx, %rax
        test %edx, %edx
        jnz 1b
        jmp *%rcx
endfunc add_letters
func with_number
        call add_number
        .long 0x00eb9090        # Reads as two no-ops and a jump to the next instruction.
        add $1, %rax
        ret
endfunc with_number
func with_string
        call add_letters
        .asciz "PXt"            # Reads as push, pop and je.
        add $1, %rax
        ret
endfunc with_string
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        CHECK(with_number(i) == i + 0x00eb9090 + 1);
        CHECK(with_string(i) == i + 'P' + 'X' + 't' + 1);
        note(plain(i + eval));
    }
}
