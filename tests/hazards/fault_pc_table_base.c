// A trap table in .rodata holds distances from its own start, like a jump table that nothing jumps through.
// moves: plain
#include "faults.h"

extern const int traps[2];
u64 fetch(const u64 *address);
ASM(R"(
func fetch
        mov $-1, %rax
.Lload: mov (%rdi), %rax
.Ldone: ret
endfunc fetch
        .section .rodata
        .balign 4
        .globl traps
        .hidden traps
traps:  .long .Ldone - traps, .Lload - traps
)");

static u64 resume_at(u64 pc) {
    CHECK((u64)traps + traps[opaque(1)] == pc);
    return (u64)traps + traps[opaque(0)];
}

static void run(int eval) { try_fetching(fetch, eval); }
