// An unchecked table of addresses leads two bytes into its own function, on a path that training never takes.
// moves: plain
#include "hazard.h"

u64 count_ones(const unsigned char *operations);
ASM(R"(
func count_ones
        xor %eax, %eax
.Lcount: inc %eax
.Lnext: movzbl (%rdi), %ecx
        inc %rdi
        lea .Ltable(%rip), %rdx
        jmp *(%rdx,%rcx,8)
.Ldouble: add %eax, %eax
        jmp *.Lagain(%rip)
.Lstop: ret
endfunc count_ones
        .section .data.rel.ro, "aw"
        .balign 8
.Ltable: .quad .Lstop, .Ldouble, .Lcount
.Lagain: .quad .Lnext
)");

static void run(int eval) {
    static const unsigned char usual[] = {0}, unusual[] = {2, 1, 2, 0};
    for (u64 i = 0; i < ROUNDS; i++) {
        CHECK(count_ones(eval ? unusual : usual) == (eval ? 5 : 1));
        note(plain(i + eval));
    }
}
