// Small hot callees end in tail calls: direct, through a pointer, through the PLT, and with stack arguments.
// moves: drive
#include "hazard.h"

KEEP static u64 seldom(u64 x) { return x / 11; }
static u64 (*volatile targets[])(u64) = {plain, seldom};

KEEP static u64 sum8(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h) {
    return a + b + c + d + e + f + 3 * g + 5 * h;
}

KEEP static u64 direct(u64 x) { return x % 64 == 1 ? seldom(x) : x % 4 ? plain(x + 1) : x; }
KEEP static u64 indirect(u64 x) { return x % 8 ? targets[x % 2](x) : 3; }
KEEP static u64 library(const char *text, u64 x) { return x % 4 ? strlen(text + x % 3) : 0; }

KEEP static u64 swapped(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h) {
    return sum8(a, b, c, d, e, f, h, g);
}

KEEP static u64 drive(u64 x) {
    return direct(x) + indirect(x) + library("some text", x) + swapped(1, 2, 3, 4, 5, 6, x, 8);
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(drive(eval ? i : 2 * i));
}
