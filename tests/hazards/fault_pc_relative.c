// A kernel-style exception table: read-only, with 32-bit self-relative entries that leave no relocation.
// moves: plain
#include "faults.h"

struct fixup { int fault, resume; };
extern const struct fixup __start_fixups[], __stop_fixups[];

KEEP static u64 fetch(const u64 *address) {
    u64 value = -1;
    __asm__ volatile("1: mov (%1), %0\n2:\n"
                     ".pushsection fixups, \"a\"\n.balign 4\n.long 1b - ., 2b - .\n.popsection"
                     : "+r"(value) : "r"(address) : "memory");
    return value;
}

static u64 resume_at(u64 pc) {
    const struct fixup *row = __start_fixups;
    while (row < __stop_fixups && (u64)&row->fault + row->fault != pc) row++;
    CHECK(row < __stop_fixups);
    return (u64)&row->resume + row->resume;
}

static void run(int eval) { try_fetching(fetch, eval); }
