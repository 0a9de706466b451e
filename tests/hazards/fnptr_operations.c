// Constant structs of operations look like vtables, with a zero and a pointer first, yet their slots are ordered.
// moves: read_fast
#include "hazard.h"

struct operations { u64 flags; const char *name; u64 (*read)(u64), (*write)(u64); };
KEEP static u64 read_fast(u64 x) { return x % 3 ? 2 * x : x + 7; }
KEEP static u64 write_slow(u64 x) { return x % 7 ? x / 9 : x + 2; }
KEEP static u64 read_slow(u64 x) { return x % 11 ? x / 13 : x + 1; }
KEEP static u64 write_fast(u64 x) { return x % 5 ? x ^ x >> 3 : ~x; }

static const struct operations fast = {0, "fast", read_fast, write_fast};
static const struct operations slow = {0, NULL, read_slow, write_slow};

KEEP static u64 use(const struct operations *ops, u64 x) { return ops->write(ops->read(x)) + 1; }

KEEP static u64 order(const struct operations *a, const struct operations *b) {
    return ((u64)a->read < (u64)b->read) + 2 * ((u64)a->write < (u64)b->write);
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(use(eval && i % 2 ? &slow : &fast, i));
    note(order(&fast, &slow));
}
