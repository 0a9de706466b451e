// Hot calls, through which the program throws, walks its stack and reads pointers.
#include <execinfo.h>
#include <stdio.h>
#include <string.h>

#ifdef __clang__
#define KEEP __attribute__((noinline))
#else
#define KEEP __attribute__((noipa))
#endif
// In position-independent code, an inlined call needs a register that its callee overwrites.
#define FREE_REGISTER asm volatile("xor %%r10d, %%r10d" ::: "r10")
typedef unsigned long u64;

char anchor;
u64 cleaned, caught, frames, asked;
struct Guard { KEEP ~Guard() { cleaned++; } };
struct Shape { virtual u64 area(u64 x) = 0; };
struct Square : Shape { u64 area(u64 x) override; } square;
Shape *volatile shape = &square;

extern "C" {
KEEP u64 pointed(u64 x) { return x * 7 + cleaned; }
u64 (*volatile pointer)(u64) = pointed;

KEEP void look(u64 x) {
    void *addresses[32];
    if (x == 5) frames = backtrace(addresses, 32);
    if (x % 1000 == 999) throw x;
}

KEEP u64 inner(u64 x) {
    FREE_REGISTER;
    Guard guard;
    look(x);
    return x * 3;
}

KEEP u64 outer(u64 x) { return inner(x) * 5 + cleaned; }
KEEP u64 whence() { return (char *)__builtin_return_address(0) - &anchor; }
KEEP void asks() { asked += whence(); }
}

KEEP u64 Square::area(u64 x) { return x * x + cleaned; }

int main(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "pointers"))
        printf("%ld %ld\n", **(char ***)shape - &anchor, (char *)pointer - &anchor);
    u64 sum = 0;
    for (u64 i = 0; i < 5000ul * argc; i++) {
        try {
            sum += outer(i);
        } catch (u64 x) {
            caught += x;
        }
        sum += shape->area(i) + pointer(i);
        asks();
    }
    printf("frames %lu, caught %lu, cleaned %lu: %lx %lx\n", frames, caught, cleaned, sum, asked);
}
