/* Functions that behave differently for each caller, reached in all the ways that hide a frame. */
#include <stdio.h>
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))

volatile long sink;

NOINLINE long shared(long value, int is_long) {
    for (int round = 0; round < 2; round++) {
        if (is_long)
            sink = value / 7;
        else
            sink += value;
        __asm__ volatile("");
    }
    return value * 3 + 1;
}

NOINLINE long takes_long_way(long value) { return shared(value, 1) + 1; }

static inline long takes_short_way(long value) { return shared(value, 0) + 2; }

NOINLINE long last_in_chain(long value) {
    for (long left = value % 4 + 3; left > 0; left--)
        value += takes_long_way(left);
    return value;
}

NOINLINE long calls_by_tail(long value) {
    sink = value;
    return last_in_chain(value + 1);
}

NOINLINE long branches_out(int depth, long value) {
    if (depth == 0)
        return takes_short_way(value);
    long left = branches_out(depth - 1, value * 5 + 1);
    sink = left;
    return value % 3 ? left ^ branches_out(depth - 1, left % 1000) : left + 1;
}

static int compare(const void *first, const void *second) {
    return shared(*(const long *)first, 0) % 17 - shared(*(const long *)second, 0) % 17;
}

long (*volatile indirect)(long) = takes_long_way;

int main(int argc, char **argv) {
    long steps = argc > 1 ? atol(argv[1]) : 1000, total = 0;
    for (long step = 0; step < steps; step++) {
        long values[] = {step, total % 100, 3};
        total += calls_by_tail(step);
        total += indirect(step);
        if (step % 8 == 0)
            total += branches_out(7, step % 1000);
        qsort(values, 3, sizeof *values, compare);
        total = (total + values[0]) % 1000003;
    }
    printf("%ld\n", total);
    return 0;
}
