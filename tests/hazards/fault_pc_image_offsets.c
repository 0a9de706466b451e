// A trap table holds 32-bit distances from an anchor in the code, as formats with image-relative addresses do.
// moves: plain
#include "faults.h"

extern const unsigned traps[2];
u64 anchor(void), fetch(const u64 *address);
ASM(R"(
func anchor
.Lanchor: ret
endfunc anchor
        .p2align 4
func fetch
        mov $-1, %rax
.Lload: mov (%rdi), %rax
.Ldone: ret
endfunc fetch
        .section .rodata
        .balign 4
        .globl traps
traps:  .long .Lload - .Lanchor, .Ldone - .Lanchor
)");

static u64 resume_at(u64 pc) {
    CHECK(pc - (u64)anchor == traps[opaque(0)]);
    return (u64)anchor + traps[opaque(1)];
}

static void run(int eval) { try_fetching(fetch, eval); }
