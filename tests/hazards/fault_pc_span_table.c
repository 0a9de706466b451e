// A table's row has the bounds of several functions, and a handler tests whether the PC lies between them.
// moves: plain
#include "faults.h"

u64 fetch(const u64 *address), give_up(void), after(void);
ASM(R"(
func give_up
        mov $-1, %rax
        ret
endfunc give_up
func fetch
        mov $0, %eax
        add (%rdi), %rax
        ret
endfunc fetch
func after
        ret
endfunc after
)");

static const struct span { u64 (*start)(void), (*end)(void); } spans[] = {{give_up, after}, {0}};

static u64 resume_at(u64 pc) {
    const struct span *span = (const struct span *)opaque((u64)spans);
    for (; span->start; span++)
        if ((u64)span->start <= pc && pc < (u64)span->end) return (u64)span->start;
    exit(1);
}

static void run(int eval) { try_fetching(fetch, eval); }
