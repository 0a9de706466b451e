// A table in .rodata of a fixed-address program has pairs of 32-bit addresses for several functions.
// link: nopie
// moves: plain
#include "faults.h"

enum { ROWS = 4 };
extern const struct { unsigned fault, resume; } traps[ROWS];
extern u64 (*const fetchers[ROWS])(const u64 *);
ASM(R"(
        .irp row, 0, 1, 2, 3
func fetch\row
        mov $-1, %rax
.Lload\row: mov (%rdi), %rax
.Ldone\row: ret
endfunc fetch\row
        .endr
        .section .rodata
        .balign 8
        .globl traps, fetchers
traps:  .irp row, 0, 1, 2, 3
        .long .Lload\row, .Ldone\row
        .endr
fetchers: .quad fetch0, fetch1, fetch2, fetch3
)");

static u64 resume_at(u64 pc) {
    u64 row = 0;
    while (row < opaque(ROWS) && traps[row].fault != pc) row++;
    CHECK(row < ROWS);
    return traps[row].resume;
}

KEEP static u64 fetch(const u64 *address) {
    static u64 turn;
    return opaque(fetchers[turn++ / 100 % ROWS](address));
}

static void run(int eval) { try_fetching(fetch, eval); }
