// Two labels enclose several functions, and a handler tests whether the PC lies between them.
// moves: plain
#include "faults.h"

u64 fetch(const u64 *address), give_up(void);
extern const char guarded_start[], guarded_end[];
ASM(R"(
        .globl guarded_start, guarded_end
        .hidden guarded_start, guarded_end
guarded_start:
func give_up
        mov $-1, %rax
        ret
endfunc give_up
func fetch
        mov $0, %eax
        add (%rdi), %rax
        ret
endfunc fetch
func unused
        ret
endfunc unused
guarded_end:
        int3
)");

static u64 resume_at(u64 pc) {
    CHECK((u64)guarded_start <= pc && pc < (u64)guarded_end);
    return (u64)give_up;
}

static void run(int eval) { try_fetching(fetch, eval); }
