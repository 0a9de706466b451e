// A function has a personality routine and no LSDA: its landing pad lies at a fixed distance after the call.
// moves: plain
#include "hazard.h"
#include <unwind.h>

_Unwind_Reason_Code personality(int version, _Unwind_Action actions, _Unwind_Exception_Class kind,
                                struct _Unwind_Exception *thrown, struct _Unwind_Context *context) {
    if (actions & _UA_SEARCH_PHASE) return _URC_HANDLER_FOUND;
    _Unwind_SetIP(context, _Unwind_GetIP(context) + 2);
    return _URC_INSTALL_CONTEXT;
}

KEEP u64 risky(long x) {
    static struct _Unwind_Exception thrown;
    CHECK(x >= 0 || !_Unwind_RaiseException(&thrown));
    return plain(x);
}

u64 guarded(long x);
ASM(R"(
func guarded
        .cfi_personality 0x1b, personality
        push %rbx
        .cfi_def_cfa_offset 16
        .cfi_offset %rbx, -16
        call risky
        jmp 1f
        mov $-1, %rax
1:      pop %rbx
        .cfi_def_cfa_offset 8
        ret
endfunc guarded
)");

static void run(int eval) {
    for (long i = 0; i < 5000; i++) note(guarded(i % 50 || !eval ? i : -1));
}
