// An interpreter whose table of labels serves nothing but its jumps.
#include "hazard.h"

KEEP static u64 execute(const unsigned char *code, u64 x) {
    static void *const labels[] = {&&add, &&mul, &&shift, &&negate, &&stop};
    goto *labels[*code++];
add:
    x += 17;
    goto *labels[*code++];
mul:
    x *= 5;
    goto *labels[*code++];
shift:
    x ^= x >> 4;
    goto *labels[*code++];
negate:
    x = -x;
    goto *labels[*code++];
stop:
    return x;
}

static void run(int eval) {
    static const unsigned char usual[] = {0, 1, 2, 1, 0, 4}, unusual[] = {3, 0, 2, 3, 4};
    for (u64 i = 0; i < ROUNDS; i++) note(execute(eval && i % 2 ? unusual : usual, i));
}
