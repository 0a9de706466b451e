// A small program with one of everything that is moved or patched.
#include <stdio.h>
#include <stdlib.h>

#define KEEP extern "C" __attribute__((noipa))

struct Small { long value; };
struct Large { long value; };
long total, other_total;

KEEP long leaf(long x) { return x * 0x12345 + total; }
KEEP long twig(long x) { return x * 0x54321 - other_total; }

KEEP long pick(long x) {
    if (x % 3 == 0) return leaf(x) + twig(x + 1) + 5;
    return twig(x) * 7;
}

KEEP long dispatch(long x) {
    switch (x % 7) {
    case 0: return total += 3;
    case 1: return other_total ^= x;
    case 2: return leaf(x) + 1;
    case 3: return total * x;
    case 4: return x >> 3;
    case 5: return twig(x) - 9;
    }
    return 0;
}

KEEP long thrower(long x) {
    if (x % 4 == 1) throw Small{x};
    if (x % 4 == 2) throw Large{x};
    return x;
}

KEEP long catcher(long x) {
    try {
        return thrower(x) + 1;
    } catch (const Small &small) {
        return small.value * 2;
    } catch (const Large &large) {
        return large.value * 3;
    }
}

KEEP long pointed(long x) { return x * 0x777 + other_total; }
long (*volatile first_pointer)(long) = pointed;
long (*volatile second_pointer)(long) = pointed;

KEEP long unused(long x) { return pick(x) * leaf(x) + 0x4242; }

// Tests overwrite these no-ops with instructions of their own.
asm(".pushsection .text; .type spare, @function; spare: .cfi_startproc; .fill 16, 1, 0x90; ret;"
    ".cfi_endproc; .size spare, . - spare; .popsection");

int main(int argc, char **argv) {
    long sum = argc > 2 ? unused(atol(argv[2])) : 0;
    for (long i = 0; i < 1000; i++)
        sum += pick(i) + dispatch(i) + catcher(i) + first_pointer(i) + second_pointer(i);
    printf("%ld %d\n", sum, first_pointer == second_pointer);
}
