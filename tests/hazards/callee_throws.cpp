// Small hot callees throw through callers with handlers, with cleanups and with no table at all.
// moves: catching
#include "hazard.h"

static long alive;

struct Guard {
    Guard() { alive++; }
    ~Guard() { alive--; }
};

KEEP static void fail(u64 x) {
    if (x % 3) throw x;
    if (x % 5) throw "text";
}

KEEP static u64 leaf(u64 x) {
    if (x % 16 < 2) fail(x);
    return x * 3;
}

KEEP static u64 bare(u64 x) { return opaque(leaf(x)) + 1; }

KEEP static u64 cleaning(u64 x) {
    Guard guard;
    return bare(x) + alive;
}

KEEP static u64 swallowing(u64 x) noexcept {
    try {
        return bare(x);
    } catch (...) {
        return 5;
    }
}

extern "C" KEEP u64 catching(u64 x) {
    u64 sum = swallowing(x);
    try {
        sum += bare(x + 4);
    } catch (u64 value) {
        sum += value;
    }
    try {
        sum += cleaning(x + 8);
    } catch (const char *text) {
        sum += text[0];
    }
    return sum + bare(x + 12);
}

static void run(int eval) {
    for (u64 i = 0; i < 2000; i++) {
        try {
            note(catching(eval ? i : 60 * i));
        } catch (u64 value) {
            note(value + 1);
        } catch (const char *text) {
            note(text[1]);
        }
        CHECK(alive == 0);
    }
}
