// A trap table in .rodata of a fixed-address program holds 32-bit addresses, in packed rows.
// link: nopie
// moves: plain
#include "faults.h"

struct __attribute__((packed)) trap { char kind; unsigned fault; unsigned char skip; };
extern const struct trap traps[1];
u64 fetch(const u64 *address);
ASM(R"(
func fetch
        mov $-1, %rax
.Lload: mov (%rdi), %rax
.Ldone: ret
endfunc fetch
        .section .rodata
        .balign 8
        .globl traps
traps:  .byte 1
        .long .Lload
        .byte .Ldone - .Lload
)");

static u64 resume_at(u64 pc) {
    const struct trap *row = (const struct trap *)opaque((u64)traps);
    CHECK(row->fault == pc);
    return pc + row->skip;
}

static void run(int eval) { try_fetching(fetch, eval); }
