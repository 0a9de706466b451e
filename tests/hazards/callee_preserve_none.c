// Handlers with clang's preserve_none take an eleventh argument in %r11, and forward it through a pointer.
// needs: clang
// moves: plain
#include "hazard.h"

#define HANDLER __attribute__((preserve_none))
#define STATE u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j, u64 k

KEEP HANDLER static u64 last(STATE) { return a + 3 * k; }
KEEP HANDLER static u64 other(STATE) { return b ^ k; }
HANDLER u64 (*next)(STATE);
KEEP HANDLER u64 forward(STATE) { return next(a, b, c, d, e, f, g, h, i, j, k) + 1; }

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        next = eval && i % 2 ? other : last;
        note(plain(forward(i, 2, 3, 4, 5, 6, 7, 8, 9, 10, i / 3)));
    }
}
