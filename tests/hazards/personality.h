// For cases with a personality routine of their own, which guards calls of risky().
#ifndef PERSONALITY_H
#define PERSONALITY_H

#include "hazard.h"
#include <unwind.h>

// The case defines this. It returns the landing pad for a return address, or 0.
KEEP static u64 landing_pad(const unsigned char *lsda, u64 start, u64 address);

_Unwind_Reason_Code personality(int version, _Unwind_Action actions, _Unwind_Exception_Class kind,
                                struct _Unwind_Exception *thrown, struct _Unwind_Context *context) {
    const unsigned char *lsda = (const unsigned char *)_Unwind_GetLanguageSpecificData(context);
    u64 pad = lsda ? landing_pad(lsda, _Unwind_GetRegionStart(context), _Unwind_GetIP(context)) : 0;
    if (!pad) return _URC_CONTINUE_UNWIND;
    if (actions & _UA_SEARCH_PHASE) return _URC_HANDLER_FOUND;
    _Unwind_SetIP(context, pad);
    return _URC_INSTALL_CONTEXT;
}

KEEP u64 risky(long x) {
    static struct _Unwind_Exception thrown;
    CHECK(x >= 0 || !_Unwind_RaiseException(&thrown));
    return plain(x);
}

// `guard NAME` returns risky(x), or -1 if that throws. The case's macro `lsda NAME` writes its
// table, from the labels 1 and 2 around the call and 3 at the landing pad.
__asm__(R"(
.macro guard name
func \name
        .cfi_personality 0x1b, personality
        .cfi_lsda 0x1b, .Llsda\name
        push %rbx
        .cfi_def_cfa_offset 16
        .cfi_offset %rbx, -16
1:      call risky
2:      pop %rbx
        .cfi_remember_state
        .cfi_def_cfa_offset 8
        ret
        .cfi_restore_state
3:      mov $-1, %rax
        jmp 2b
endfunc \name
        .pushsection .gcc_except_table, "a"
        .balign 4
.Llsda\name:
        lsda \name
        .popsection
.endm
)");

u64 first(long x), second(long x);

// In training, the landing pad of the second guard stays cold.
static void run(int eval) {
    for (long i = 0; i < 5000; i++) {
        note(first(i % 50 ? i : -1));
        note(second(i % 50 || !eval ? i : -1));
    }
}

#endif
