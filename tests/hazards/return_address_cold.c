// Callees use their return address only in a split-off part, or from a realigned frame.
// flags: -fno-optimize-sibling-calls
// moves: plain
#include "hazard.h"

COLD static u64 report(void *address) { return opaque((u64)address); }

KEEP static u64 checked(u64 x) {
    if (RARE(x % 1024 == 1)) return report(__builtin_return_address(0)) + 1;
    return 0;
}

KEEP static u64 realigned(u64 x) {
    volatile u64 line[8] __attribute__((aligned(64))), rest[x % 4 + 1];
    line[x % 8] = rest[0] = x;
    return (u64)__builtin_return_address(0);
}

KEEP static u64 calls_checked(u64 x) { return opaque(checked(x)); }
KEEP static u64 calls_realigned(u64 x) { return opaque(realigned(x)); }

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 address = calls_checked(eval ? i : 2 * i);
        CHECK(!address || address - (u64)calls_checked < 64);
        CHECK(calls_realigned(i) - (u64)calls_realigned < 64);
        note(plain(i + eval));
    }
}
