// An interpreter's labels are a member of a struct, whose address it hands out; the caller orders them.
// moves: plain
#include "hazard.h"

struct machine { u64 count; void *labels[5]; };
static const struct machine *exported;

KEEP static u64 execute(const unsigned char *pc, u64 x) {
    static const struct machine machine = {5, {&&seldom, &&add, &&never, &&mul, &&stop}};
    if (!pc) return exported = &machine, 0;
    void *const *labels = machine.labels;
    __asm__("" : "+r"(labels));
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
    for (u64 i = 0; i < exported->count; i++) note((u64)exported->labels[i] - (u64)execute);
}
