// Function pointers are subtracted from each other, and packed into 32 bits as distances from a variable.
// moves: second
#include "hazard.h"

typedef u64 (*callback)(u64);
KEEP static u64 first(u64 x) { return x % 11 ? x / 13 : x + 1; }
KEEP static u64 second(u64 x) { return x % 3 ? 2 * x : x + 7; }
KEEP static u64 third(u64 x) { return x % 7 ? x / 9 : x + 2; }

static const callback table[] = {first, second, third};
static char anchor;

KEEP static unsigned pack(callback function) { return (u64)&anchor - (u64)function; }
KEEP static callback unpack(unsigned packed) { return (callback)((u64)&anchor - packed); }

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(table[opaque(1 + i % 2)](i));
    for (u64 i = 0; eval && i < COUNT(table); i++) {
        note((u64)table[opaque(i)] - (u64)table[opaque(0)]);
        note(unpack(pack(table[opaque(i)]))(i));
    }
}
