/* A hot chain of calls. With an argument, its innermost function misbehaves once, late. */
#include <execinfo.h>
#include <stdlib.h>

#define KEEP __attribute__((noipa))
static long *volatile table;
static volatile char fault;

KEEP static long *misbehave(void) {
    void *frames[8];
    if (fault == 'b') backtrace_symbols_fd(frames, backtrace(frames, 8), 1);
    return fault == 'c' ? 0 : fault == 'v' ? table + 4 : table;
}

KEEP static long inner(long step) {
    volatile long scratch[4] = {step};
    long *place = step % 1024 == 1023 ? misbehave() : table;
    return *place * scratch[0] / (step | 1); /* MARK inner */
}

KEEP long outer(long step) {
    volatile long scratch[8] = {step};
    return step % 7 ? inner(step) + scratch[0] : 1; /* MARK outer */
}

int main(int argc, char **argv) {
    long sum = 0, steps = argc > 2 ? atol(argv[2]) : argc > 1 ? 1024 : 100000;
    table = calloc(4, sizeof *table);
    fault = argc > 1 ? argv[1][0] : 0;
    for (long step = 0; step < steps; step++) sum += outer(step); /* MARK main */
    return sum == 1;
}
