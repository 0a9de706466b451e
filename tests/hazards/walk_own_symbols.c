// A program names the frames of a backtrace by the nearest function in a table of its own.
// flags: -fno-optimize-sibling-calls
// moves: plain
#include "hazard.h"
#include <execinfo.h>

static void *frames[3];

KEEP static u64 inner(u64 x) { return backtrace(frames, COUNT(frames)) + x; }
KEEP static u64 middle(u64 x) { return inner(x) * 3; }
KEEP static u64 outer(u64 x) { return middle(x) ^ 5; }

static const struct symbol { u64 (*start)(u64); u64 name; } symbols[] = {
    {inner, 'i'}, {middle, 'm'}, {outer, 'o'}};

KEEP static u64 name_of(void *address) {
    u64 nearest = 256, name = '?';
    const struct symbol *end = symbols + opaque(COUNT(symbols));
    for (const struct symbol *each = symbols; each != end; each++)
        if ((u64)address - (u64)each->start < nearest)
            nearest = (u64)address - (u64)each->start, name = each->name;
    return name;
}

static void run(int eval) {
    for (u64 i = 0; i < 500; i++) {
        note(plain(outer(i + eval)));
        for (u64 depth = 0; depth < COUNT(frames); depth++) CHECK(name_of(frames[depth]) == "imo"[depth]);
    }
}
