// A small hot callee with a jump table and a cold part has two hot callers, and later takes cases never seen.
// moves: left right
#include "hazard.h"

COLD static u64 complain(u64 x) { return x / 13; }

KEEP static u64 pick(u64 kind, u64 x) {
    switch (kind) {
    case 0: return x + 3;
    case 1: return x * 5;
    case 2: return x ^ 77;
    case 3: return opaque(complain(x)) + 1;
    case 4: return x >> 2;
    case 5: return ~x;
    default: return 1;
    }
}

KEEP static u64 left(u64 kind, u64 x) { return pick(kind, x) + 1000; }
KEEP static u64 right(u64 kind, u64 x) { return pick(kind, x) * pick(kind + 1, x); }

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(left(i % (eval ? 8 : 3), i) + right(i % (eval ? 7 : 2), i));
}
