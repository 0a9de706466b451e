// A profiler's signal arrives at every instruction of small hot callees, and must unwind to the same caller.
// moves: outer
#include "hazard.h"
#include <signal.h>
#include <unwind.h>

static u64 top, lost, steps;

static _Unwind_Reason_Code find_top(struct _Unwind_Context *context, void *found) {
    *(int *)found |= _Unwind_GetCFA(context) == top;
    return _URC_NO_REASON;
}

static void on_step(int number) {
    int found = 0;
    _Unwind_Backtrace(find_top, &found);
    lost += !found, steps++;
}

KEEP static u64 inner(u64 x) { return x % 4 ? opaque(plain(x)) + x : 1; }
static u64 (*volatile pointer)(u64) = inner;
KEEP static u64 outer(u64 x) { return inner(x) * pointer(x + 1) + x; }

void stepping(int on);
ASM(R"(
func stepping
        pushf
        .cfi_adjust_cfa_offset 8
        mov %dil, %al
        andb $0xfe, 1(%rsp)
        or %al, 1(%rsp)
        popf
        .cfi_adjust_cfa_offset -8
        ret
endfunc stepping
)");

static void run(int eval) {
    top = (u64)__builtin_dwarf_cfa();
    signal(SIGTRAP, on_step);
    for (u64 i = 0; i < ROUNDS; i++) note(outer(i));
    if (!eval) return;
    stepping(1);
    for (u64 i = 0; i < 8; i++) note(outer(i));
    stepping(0);
    CHECK(*(volatile u64 *)&steps > 100 && *(volatile u64 *)&lost == 0);
}
