// A callback is taken to be built in, and not from a library or the heap, if it lies below `end`.
// moves: twice
#include "hazard.h"

extern const char __executable_start[], end[];
typedef u64 (*callback)(u64);

KEEP static u64 twice(u64 x) { return x % 3 ? 2 * x : x + 7; }
KEEP static u64 mix(u64 x) { return x % 5 ? x ^ x >> 3 : ~x; }
KEEP static u64 seldom(u64 x) { return x / 11; }

static callback volatile callbacks[] = {twice, mix, seldom};

KEEP static int is_built_in(callback function) {
    return (u64)__executable_start <= (u64)function && (u64)function < (u64)end;
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        callback function = callbacks[i % (eval ? 3 : 2)];
        if (eval) CHECK(is_built_in(function));
        note(function(i));
    }
}
