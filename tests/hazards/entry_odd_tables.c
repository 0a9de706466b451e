// Tables that lie in code, are unaligned, or count from each entry lead two bytes into hot functions.
// moves: plain
#include "hazard.h"

u64 first(u64), second(u64), third(u64), in_code(u64, u64), unaligned(u64, u64), relative(u64, u64);
ASM(R"(
.macro hot name
func \name
        inc %edi
.L\name: lea 7(%rdi,%rdi,2), %eax
        add $100000, %eax
        ret
endfunc \name
.endm
.macro dispatch name, table
func \name
        lea \table(%rip), %rdx
        movslq (%rdx,%rsi,4), %rax
        add %rdx, %rax
        jmp *%rax
endfunc \name
.endm
        hot first
        hot second
        hot third
        dispatch in_code, .Lin_code
        dispatch unaligned, .Lunaligned
func relative
        lea .Lrelative(%rip), %rdx
        lea (%rdx,%rsi,4), %rdx
        movslq (%rdx), %rax
        add %rdx, %rax
        jmp *%rax
endfunc relative
        .balign 4
.Lin_code: .long first - .Lin_code, .Lfirst - .Lin_code
        .section .rodata
        .balign 4
.Lrelative: .long first - ., second - ., .Lthird - .
        .byte 1
.Lunaligned: .long second - .Lunaligned, .Lsecond - .Lunaligned
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(plain(first(i) + second(i) + third(i)));
    if (eval) {
        CHECK(in_code(5, 1) == first(4));
        CHECK(unaligned(5, 1) == second(4));
        CHECK(relative(5, 2) == third(4));
        note(eval);
    }
}
