// A handler tests whether the PC lies between a function's entry and a label just past its last byte.
// moves: plain
#include "faults.h"

u64 fetch(const u64 *address), give_up(void);
extern const char fetch_end[];
ASM(R"(
        .globl fetch_end
        .hidden fetch_end
        .p2align 4
func fetch
        mov $0, %eax
        add (%rdi), %rax
        ret
endfunc fetch
fetch_end:
        .p2align 4
func give_up
        mov $-1, %rax
        ret
endfunc give_up
)");

KEEP static u64 call_fetch(const u64 *address) { return opaque(fetch(address)); }

static u64 resume_at(u64 pc) {
    CHECK((u64)fetch <= pc && pc < (u64)fetch_end);
    return (u64)give_up;
}

static void run(int eval) { try_fetching(call_fetch, eval); }
