// Function pointers from code and from data are sorted by address, and their order is printed.
// moves: second
#include "hazard.h"

typedef u64 (*callback)(u64);
KEEP static u64 first(u64 x) { return x % 11 ? x / 13 : x + 1; }
KEEP static u64 second(u64 x) { return x % 3 ? 2 * x : x + 7; }
KEEP static u64 third(u64 x) { return x % 7 ? x / 9 : x + 2; }
KEEP static u64 fourth(u64 x) { return x % 5 ? x ^ x >> 3 : ~x; }

static callback registered[4] = {fourth, third};

static int by_address(const void *a, const void *b) {
    u64 left = *(const u64 *)a, right = *(const u64 *)b;
    return (left > right) - (left < right);
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(second(i) + registered[opaque(0)](i));
    registered[2] = second, registered[3] = first;
    if (!eval) return;
    qsort(registered, COUNT(registered), sizeof *registered, by_address);
    for (u64 i = 0; i < COUNT(registered); i++) note(registered[i](100));
}
