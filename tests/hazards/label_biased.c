// An interpreter reads its dispatch table with opcodes that count from 1, and hands the label out.
// moves: plain
#include "hazard.h"

KEEP static u64 execute(const unsigned char *pc, u64 x) {
    static void *const labels[] = {&&seldom, &&add, &&never, &&mul, &&stop};
    if (!pc) return (u64)labels[x - 1];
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
    for (u64 i = 0; i < ROUNDS; i++) note(plain(execute(eval && i % 2 ? unusual : usual, i)));
    for (u64 i = 1; i < 5; i++) note(execute(NULL, i) - execute(NULL, i + 1));
}
