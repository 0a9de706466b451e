// A callee takes its caller's return address, and tests which function that lies in.
// flags: -fno-omit-frame-pointer -fno-optimize-sibling-calls
// moves: plain
#include "hazard.h"

KEEP static u64 outer(u64 x);

KEEP static u64 inner(u64 x) { return (u64)__builtin_return_address(1) - (u64)outer < 64 ? x : 0; }
KEEP static u64 middle(u64 x) { return inner(x) * 3; }
static u64 outer(u64 x) { return middle(x) + 1; }

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(plain(outer(i + eval)));
}
