// In a fixed-address program, numbers that equal a function's labels follow its unchecked table.
// link: nopie
// moves: plain
#include "hazard.h"

u64 pick(u64 index, u64 x);
extern const u64 after_numbers[];
ASM(R"(
func pick
        jmp *.Ltable(,%rdi,8)
.Lzero: mov $10, %eax
        jmp .Ljoin
.Lone:  mov $20, %eax
.Ljoin: imul %rsi, %rax
        ret
endfunc pick
        .section .rodata
        .balign 8
.Ltable: .quad .Lzero, .Lone
        .quad .Ljoin, .Lone     # Only ever read backwards, from the next symbol.
        .globl after_numbers
after_numbers: .quad 7
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(plain(pick(i % 2, i + eval)));
    const u64 *numbers = (const u64 *)opaque((u64)after_numbers);
    note(numbers[-1]), note(numbers[-2]);
}
