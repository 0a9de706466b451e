// A mask or a comparison allows more than the table holds, and constants that read as entries come next.
// moves: masked halved other_register
#include "hazard.h"

u64 masked(u64 index), halved(u64 index), other_register(u64 index, u64 other);
extern const int *constants[3];
ASM(R"(
.macro three_cases name
        lea .Ltable\name(%rip), %rdx
        movslq (%rdx,%rdi,4), %rax
        add %rdx, %rax
        jmp *%rax
1:      mov $10, %eax
        ret
2:      mov $20, %eax
        ret
3:      mov $30, %eax
        ret
9:      xor %eax, %eax
        ret
endfunc \name
        .pushsection .rodata
        .balign 4
.Ltable\name: .long 1b-.Ltable\name, 2b-.Ltable\name, 3b-.Ltable\name
.Ldata\name: .long 2b-.Ltable\name, 1b-.Ltable\name, 3b-.Ltable\name, 0
        .popsection
.endm
func masked                     # As for a switch whose default is unreachable.
        and $3, %edi
        three_cases masked
func halved
        cmp $5, %rdi
        ja 9f
        shr %rdi
        three_cases halved
func other_register
        cmp $5, %rsi
        ja 9f
        three_cases other_register
        .data
        .balign 8
        .globl constants
constants: .quad .Ldatamasked + 12, .Ldatahalved + 12, .Ldataother_register + 12
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++)
        note(masked(i % 3) + halved(i % (6 + eval)) + other_register(i % 3, i % (6 + eval)));
    for (long i = 0; i < 9; i++) note(constants[i / 3][-1 - i % 3]);
}
