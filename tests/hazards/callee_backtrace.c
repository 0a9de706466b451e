// backtrace() and a walk of frame pointers count every frame of a chain of small hot callees.
// flags: -fno-omit-frame-pointer
// moves: outer
#include "hazard.h"
#include <execinfo.h>

static void *top_frame;

KEEP static u64 count_frames(void) {
    void *frames[64];
    u64 walked = 0;
    for (void **frame = __builtin_frame_address(0); frame != top_frame; frame = *frame) walked++;
    return 100 * walked + backtrace(frames, COUNT(frames));
}

KEEP static u64 inner(u64 x) {
    if (RARE(x % 64 == 1)) return opaque(count_frames()) + 1000;
    return x % 16 ? 0 : opaque(count_frames());
}

KEEP static u64 middle(u64 x) { return opaque(inner(x)); }
KEEP static u64 outer(u64 x) { return opaque(middle(x)); }

static void run(int eval) {
    top_frame = __builtin_frame_address(0);
    u64 base = count_frames();
    for (u64 i = 0; i < 4000; i++) {
        u64 x = eval ? i : 2 * i;
        CHECK(outer(x) == (x % 64 == 1 ? base + 1303 : x % 16 ? 0 : base + 303));
        note(x);
    }
}
