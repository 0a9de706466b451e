// Handlers pass the label that they were entered by to a tracer, which subtracts it from the function.
// moves: plain
#include "hazard.h"

static u64 execute(const unsigned char *pc, u64 x);
KEEP static void trace(void *label) { note((u64)label - (u64)execute); }

KEEP static u64 execute(const unsigned char *pc, u64 x) {
    static void *const labels[] = {&&add, &&mul, &&traced, &&stop};
    register void *label __asm__("rdi");
#define NEXT label = labels[*pc++]; __asm__("" : "+r"(label)); goto *label
    NEXT;
add:
    x += 17;
    NEXT;
mul:
    x *= 5;
    NEXT;
traced:
    trace(label);
    NEXT;
stop:
    return x;
}

static void run(int eval) {
    static const unsigned char usual[] = {1, 2, 0, 3}, unusual[] = {0, 2, 1, 3};
    for (u64 i = 0; i < ROUNDS; i++) note(plain(execute(eval && i % 2 ? unusual : usual, i)));
}
