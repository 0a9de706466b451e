// Small hot callees call themselves and each other, and on other input go far deeper.
// moves: fibonacci is_even
#include "hazard.h"

KEEP static u64 fibonacci(u64 n) {
    return n < 2 ? n : opaque(fibonacci(n - 1)) + opaque(fibonacci(n - 2));
}

KEEP static u64 is_odd(u64 n);
KEEP static u64 is_even(u64 n) { return n ? opaque(is_odd(n - 1)) : 1; }
static u64 is_odd(u64 n) { return n ? is_even(n - 1) : 0; }

static void run(int eval) {
    CHECK(fibonacci(20) == 6765);
    for (u64 i = 0; i < 200; i++) {
        u64 n = eval ? 101 * i : i;
        CHECK(is_even(n) == 1 - n % 2);
        note(n);
    }
}
