// Start-up code registers a function's range in variables, and a handler compares the PC with those.
// moves: plain
#include "faults.h"

static volatile u64 low, high;
u64 fetch(const u64 *address), give_up(void);
ASM(R"(
func fetch
        mov $0, %eax
        add (%rdi), %rax
        ret
endfunc fetch
func give_up
        mov $-1, %rax
        ret
endfunc give_up
)");

static u64 resume_at(u64 pc) {
    CHECK(low <= pc && pc < high);
    return high;
}

static void run(int eval) {
    low = (u64)fetch, high = (u64)give_up;
    try_fetching(fetch, eval);
}
