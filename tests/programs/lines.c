/* Inlining, cold paths and calls through pointers. Tests find lines by their MARK comments. */
#include <stdio.h>
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))

struct point {
    long x, y;
};

long other_unit(long value);

static volatile int unit_id = 1;
volatile long sink;

__attribute__((cold)) NOINLINE void complain(long value) {
    fprintf(stderr, "odd value %ld\n", value);
}

static inline long mix(long seed, long salt) {
    long mixed = seed * 31 + salt;
    if (mixed % 7 == 3)
        mixed ^= 0x55;
    return mixed & 0xffff;
}

NOINLINE long leaf(struct point *point, long bias) {
    long sum = point->x + point->y;
    sink = sum + bias; /* MARK leaf */
    return sum + unit_id;
}

static inline long through(long step, long bias) {
    struct point point = {step, mix(step, bias)};
    return leaf(&point, bias) + 1; /* MARK through */
}

NOINLINE double scale(int count, float factor) {
    double wide = count;
    double scaled = wide * factor;
    sink = count; /* MARK scale */
    return factor + 1;
    (void)scaled;
}

NOINLINE long middle(long step, long bias) {
    long total = 0;
    for (int round = 0; round < 3 + step % 2; round++) {
        if (step < 0) {
            long total = step * 3;
            complain(total);
            sink = total;
        }
        total += through(step + round, bias); /* MARK middle */
        if (total % 5 == 0)
            total += other_unit(total);
    }
    return total;
}

NOINLINE long forward(long step) {
    sink = step;
    return middle(step, 11); /* MARK forward */
}

static inline long peek(void) {
    return sink; /* MARK peek */
}

/* Its second line, and its inlined call, begin within the first five bytes. */
NOINLINE int tiny(int first, int second) {
    __asm__ volatile("nop");
    return peek() + first * second; /* MARK tiny */
}

int (*volatile indirect)(int, int) = tiny;

int main(int argc, char **argv) {
    long steps = argc > 1 ? atol(argv[1]) : 1000, total = 0;
    for (long step = 0; step < steps; step++) {
        total += forward(step); /* MARK main */
        switch (mix(step, total) % 6) {
        case 0: total += indirect(step, 3); break;
        case 1: total ^= 9; break;
        case 2: total += scale(step, 1.5f); break;
        case 3: total -= sink; break;
        case 4: total += rand() % 2; break;
        default: total /= 3;
        }
    }
    printf("%ld\n", total);
    return 0;
}
