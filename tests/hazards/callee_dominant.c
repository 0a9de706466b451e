// Indirect calls have one target in training and others later; their operands lie on the stack or in %rax.
// moves: through_stack through_rax through_table
#include "hazard.h"

typedef u64 (*callback)(u64);
u64 through_stack(u64 x, callback function), through_rax(u64 x, const callback *slot);
ASM(R"(
func through_stack
        push %rsi
        .cfi_def_cfa_offset 16
        call *(%rsp)
        pop %rsi
        .cfi_def_cfa_offset 8
        ret
endfunc through_stack
func through_rax
        push %rsi
        .cfi_def_cfa_offset 16
        lea -8(%rsi), %rax
        mov $1, %r11d
        call *(%rax,%r11,8)
        pop %rsi
        .cfi_def_cfa_offset 8
        ret
endfunc through_rax
)");

KEEP static u64 usual(u64 x) { return x + 11; }
KEEP static u64 other(u64 x) { return x * 13; }
static callback table[] = {usual, other, (callback)labs};
static callback volatile current;

KEEP static u64 through_table(u64 x, u64 index) { return table[index](x) + current(x); }

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 index = eval ? i % 3 : 0;
        current = table[index];
        note(through_stack(i, table[index]) + through_rax(i, table + index) + through_table(i, index));
    }
}
