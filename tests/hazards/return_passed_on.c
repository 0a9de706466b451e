// Callees pass their return address to a helper or store it, and it is then compared with the calling function.
// flags: -fno-optimize-sibling-calls
// moves: plain
#include "hazard.h"

static u64 last_site;

KEEP static u64 lies_in(void *address, u64 function) { return (u64)address - function < 64; }
KEEP static u64 called_from(u64 function) { return lies_in(__builtin_return_address(0), function); }
KEEP static void record(void) { last_site = (u64)__builtin_return_address(0); }

KEEP static u64 asks(u64 function) { return opaque(called_from(function)); }
KEEP static u64 is_recorded(u64 x) { return record(), opaque(x); }

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        CHECK(asks(opaque((u64)asks)));
        note(plain(is_recorded(i + eval)));
        CHECK(last_site - opaque((u64)is_recorded) < 64);
    }
}
