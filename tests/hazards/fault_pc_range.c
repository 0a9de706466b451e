// A handler tests whether the PC lies between two labels of a hot function, as for restartable sequences.
// moves: plain
#include "faults.h"

u64 fetch(const u64 *address);
extern const char section_begin[], section_end[], section_abort[];
ASM(R"(
        .globl section_begin, section_end, section_abort
        .hidden section_begin, section_end, section_abort
func fetch
        mov $0, %edx
section_begin:
        lea (%rdi,%rdx), %rcx
        mov (%rcx), %rax
        add %rdx, %rax
section_end:
        ret
section_abort:
        mov $-1, %rax
        ret
endfunc fetch
)");

KEEP static u64 call_fetch(const u64 *address) { return opaque(fetch(address)); }

static u64 resume_at(u64 pc) {
    CHECK((u64)section_begin <= pc && pc < (u64)section_end);
    return (u64)section_abort;
}

static void run(int eval) { try_fetching(call_fetch, eval); }
