// A checked jump table has a second reader, which tells from its entries which cases are the default.
// moves: plain
#include "hazard.h"

u64 dispatch(u64 kind);
extern const int cases[6];
ASM(R"(
func dispatch
        cmp $5, %rdi
        ja .Ldefault
        lea cases(%rip), %rdx
        movslq (%rdx,%rdi,4), %rcx
        add %rdx, %rcx
        jmp *%rcx
.Lalias: jmp .Lone
.Ldefault:
        xor %eax, %eax
        ret
.Lone:  mov $1, %eax
        ret
.Ltwo:  mov $2, %eax
        ret
endfunc dispatch
        .section .rodata
        .balign 4
        .globl cases
        .hidden cases
cases:  .long .Lone-cases, .Ldefault-cases, .Ltwo-cases, .Lalias-cases, .Ldefault-cases, .Lone-cases
)");

KEEP static u64 relation(u64 a, u64 b) { return (cases[a] == cases[b]) + 2 * (cases[a] < cases[b]); }

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(plain(dispatch(i % 4)));
    for (u64 i = 0; eval && i < 36; i++) note(relation(i / 6, i % 6));
}
