// A table in .rodata has one self-relative word for each of several functions, which share one fix-up.
#include "faults.h"

enum { ROWS = 8 };
extern const int sites[ROWS];
extern u64 (*const fetchers[ROWS])(const u64 *);
u64 give_up(void);
ASM(R"(
        .irp row, 0, 1, 2, 3, 4, 5, 6, 7
func fetch\row
        mov $0, %eax
.Lload\row: add (%rdi), %rax
        ret
endfunc fetch\row
        .endr
func give_up
        mov $-1, %rax
        ret
endfunc give_up
        .section .rodata
        .balign 4
        .globl sites, fetchers
sites:  .irp row, 0, 1, 2, 3, 4, 5, 6, 7
        .long .Lload\row - .
        .endr
        .section .data.rel.ro, "aw"
        .balign 8
fetchers: .quad fetch0, fetch1, fetch2, fetch3, fetch4, fetch5, fetch6, fetch7
)");

static u64 resume_at(u64 pc) {
    u64 row = 0;
    while (row < opaque(ROWS) && (u64)&sites[row] + sites[row] != pc) row++;
    CHECK(row < ROWS);
    return (u64)give_up;
}

KEEP static u64 fetch(const u64 *address) {
    static u64 turn;
    return opaque(fetchers[turn++ / 100 % ROWS](address));
}

static void run(int eval) { try_fetching(fetch, eval); }
