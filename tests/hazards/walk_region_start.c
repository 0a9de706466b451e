// A stack walk stops at the frame whose function, as the unwinder names it, is a marker.
// flags: -fno-optimize-sibling-calls
// moves: plain
#include "hazard.h"
#include <unwind.h>

KEEP static u64 marker(u64 x);

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *depth) {
    if (_Unwind_GetRegionStart(context) == (u64)marker) return _URC_END_OF_STACK;
    ++*(u64 *)depth;
    return _URC_NO_REASON;
}

KEEP static u64 depth_below_marker(void) {
    u64 depth = 0;
    _Unwind_Backtrace(visit, &depth);
    return depth;
}

static u64 marker(u64 x) { return depth_below_marker() + x; }

static void run(int eval) {
    for (u64 i = 0; i < 500; i++) note(plain(marker(i + eval)));
}
