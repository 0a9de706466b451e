// Small hot callees use their return address: to tell call sites apart, and to find the calling function.
// flags: -fno-optimize-sibling-calls
// moves: plain
#include "hazard.h"

KEEP static u64 site(void) { return opaque((u64)__builtin_return_address(0)); }

KEEP static u64 two_sites(u64 x) {
    u64 first = site(), second = site();
    CHECK(first != second);
    return second - first + x;
}

KEEP static u64 distance_from_entry(void) { return site() - opaque((u64)distance_from_entry); }

KEEP static u64 one_site(void) { return opaque(site()); }

static void run(int eval) {
    u64 known = one_site();
    for (u64 i = 0; i < ROUNDS; i++) {
        CHECK(one_site() == known);
        note(plain(two_sites(i + eval) + distance_from_entry()));
    }
}
