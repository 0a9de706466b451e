// A trap table names each function, and gives its faulting instruction as an offset from the entry.
// moves: plain
#include "faults.h"

struct trap { u64 (*function)(const u64 *); unsigned short fault, resume; };
extern const struct trap traps[1];
u64 fetch(const u64 *address);
ASM(R"(
func fetch
.Lentry: mov $-1, %rax
.Lload: mov (%rdi), %rax
.Ldone: ret
endfunc fetch
        .section .data.rel.ro, "aw"
        .balign 8
        .globl traps
traps:  .quad fetch
        .short .Lload - .Lentry, .Ldone - .Lentry, 0, 0
)");

static u64 resume_at(u64 pc) {
    const struct trap *row = (const struct trap *)opaque((u64)traps);
    CHECK(pc - (u64)row->function == row->fault);
    return (u64)row->function + row->resume;
}

static void run(int eval) { try_fetching(fetch, eval); }
