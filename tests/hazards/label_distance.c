// A function subtracts entries of its own dispatch table, as Forth systems do to size their primitives.
// moves: plain
#include "hazard.h"

KEEP static u64 execute(const unsigned char *pc, u64 x) {
    static void *const labels[] = {&&add, &&seldom, &&mul, &&measure, &&stop};
    goto *labels[*pc++];
add:
    x += 17;
    goto *labels[*pc++];
seldom:
    x = opaque(x) / 7;
    goto *labels[*pc++];
mul:
    x *= 5;
    goto *labels[*pc++];
measure:
    x += (char *)labels[x % 4 + 1] - (char *)labels[x % 4];
    goto *labels[*pc++];
stop:
    return x;
}

static void run(int eval) {
    static const unsigned char usual[] = {2, 0, 2, 4}, unusual[] = {1, 3, 0, 3, 4};
    for (u64 i = 0; i < ROUNDS; i++) note(plain(execute(eval && i % 2 ? unusual : usual, i)));
}
