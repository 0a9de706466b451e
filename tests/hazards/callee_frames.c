// Small hot callees use alloca, a realigned stack, stack arguments and varargs, or pop their arguments.
// moves: drive
#include "hazard.h"
#include <stdarg.h>

struct big { u64 words[5]; };
u64 push_and_call(u64 x);
ASM(R"(
func pops_arguments
        mov 8(%rsp), %rax
        sub 16(%rsp), %rax
        ret $16
endfunc pops_arguments
func push_and_call
        push $3
        .cfi_adjust_cfa_offset 8
        push %rdi
        .cfi_adjust_cfa_offset 8
        call pops_arguments
        .cfi_adjust_cfa_offset -16
        ret
endfunc push_and_call
)");

KEEP static u64 dynamic(u64 x) {
    volatile char *bytes = __builtin_alloca(x % 64 + 1);
    bytes[x % 64] = x;
    return plain(bytes[x % 64]);
}

KEEP static u64 realigned(u64 x, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g) {
    volatile u64 line[8] __attribute__((aligned(64))), rest[x % 4 + 1];
    line[x % 8] = g, rest[0] = b;
    return opaque((u64)line) % 64 + line[x % 8] + rest[0];
}

KEEP static u64 alignment(void) {
    volatile char slot[16] __attribute__((aligned(16)));
    return opaque((u64)slot) % 16;
}

KEEP static struct big by_value(struct big value) { return value.words[4] += value.words[0], value; }

KEEP static u64 variadic(u64 count, ...) {
    va_list list;
    va_start(list, count);
    u64 sum = va_arg(list, double);
    while (count--) sum += va_arg(list, u64);
    va_end(list);
    return sum;
}

KEEP static u64 drive(u64 x) {
    CHECK(alignment() == 0 && push_and_call(x) == x - 3);
    u64 sum = dynamic(x) + realigned(x, 2, 3, 4, 5, 6, x) + by_value((struct big){{x}}).words[4];
    return sum + variadic(x % 8, 2.5, x, 2UL, 3UL, 4UL, 5UL, 6UL, x);
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(drive(eval ? i : 8 * i));
}
