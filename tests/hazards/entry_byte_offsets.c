// A table of single bytes holds distances back from a label, and one leads two bytes into the function.
// moves: plain
#include "hazard.h"

u64 count_ones(const unsigned char *operations);
ASM(R"(
func count_ones
        xor %eax, %eax
.Lcount: inc %eax
        movzbl (%rdi), %ecx
        inc %rdi
        lea .Ltable(%rip), %rdx
        movsbq (%rdx,%rcx), %rcx
        lea .Lstop(%rip), %rdx
        add %rdx, %rcx
        jmp *%rcx
.Lstop: ret
endfunc count_ones
        .section .rodata
.Ltable: .byte 0, .Lcount - .Lstop
)");

static void run(int eval) {
    static const unsigned char usual[] = {0}, unusual[] = {1, 1, 0};
    for (u64 i = 0; i < ROUNDS; i++) {
        CHECK(count_ones(eval ? unusual : usual) == (eval ? 3 : 1));
        note(plain(i + eval));
    }
}
