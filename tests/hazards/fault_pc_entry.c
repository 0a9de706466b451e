// The load that may fault is a function's first instruction, so the handler compares the PC with the function.
// moves: plain
#include "faults.h"

u64 fetch(const u64 *address);
extern const char fetch_failed[];
ASM(R"(
        .globl fetch_failed
        .hidden fetch_failed
func fetch
        mov (%rdi), %rax
        add $0, %rax
        ret
fetch_failed:
        mov $-1, %rax
        ret
endfunc fetch
)");

KEEP static u64 call_fetch(const u64 *address) { return opaque(fetch(address)); }

static u64 resume_at(u64 pc) {
    CHECK(pc == (u64)fetch);
    return (u64)fetch_failed;
}

static void run(int eval) { try_fetching(call_fetch, eval); }
