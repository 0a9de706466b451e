// An interpreter sorts its handlers' labels, and classifies each by whether it lies below another.
// moves: plain
#include "hazard.h"

static void *const *exported;

KEEP static u64 execute(const unsigned char *pc, u64 x) {
    static void *const labels[] = {&&seldom, &&add, &&never, &&mul, &&stop};
    if (!pc) return exported = labels, 0;
    goto *labels[*pc++];
seldom:
    x = opaque(x) / 7;
    goto *labels[*pc++];
add:
    x += 17;
    goto *labels[*pc++];
never:
    x = opaque(x) % 1000;
    goto *labels[*pc++];
mul:
    x *= 5;
    goto *labels[*pc++];
stop:
    return x;
}

static void run(int eval) {
    static const unsigned char usual[] = {3, 1, 3, 3, 1, 4}, unusual[] = {0, 2, 1, 4};
    execute(NULL, 0);
    for (u64 i = 0; i < ROUNDS; i++) note(plain(execute(eval && i % 2 ? unusual : usual, i)));
    for (u64 a = 0; a < 5; a++)
        for (u64 b = 0; b < 5; b++) note((u64)exported[a] < (u64)exported[b]);
}
