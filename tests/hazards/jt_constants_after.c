// Constants with no symbol follow an unchecked table, and read as entries that lead to a block of the function.
// moves: pick
#include "hazard.h"

u64 pick(u64 index, u64 x);
extern const int *constants;
ASM(R"(
func pick
        lea .Ltable(%rip), %rdx
        movslq (%rdx,%rdi,4), %rax
        add %rdx, %rax
        jmp *%rax
.Lzero: mov $10, %eax
        jmp .Ljoin
.Lone:  mov $20, %eax
.Ljoin: imul %rsi, %rax
        ret
endfunc pick
        .section .rodata
        .balign 4
.Ltable: .long .Lzero-.Ltable, .Lone-.Ltable
.Ldata: .long .Ljoin-.Ltable, .Lzero-.Ltable, 7
        .data
        .balign 8
        .globl constants
constants: .quad .Ldata
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(pick(i % 2, i + eval));
    for (u64 i = 0; i < 3; i++) note(constants[i]);
}
