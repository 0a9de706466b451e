// Functions that may fault have a section of their own, and a handler compares the PC with its bounds.
// moves: plain
#include "faults.h"
#include <setjmp.h>

#define MAY_FAULT KEEP __attribute__((section("may_fault")))
extern const char __start_may_fault[], __stop_may_fault[];
static sigjmp_buf recovery;

MAY_FAULT static u64 fetch_low(const volatile u64 *address) { return opaque(*address) & 0xffff; }
MAY_FAULT static u64 fetch_high(const volatile u64 *address) { return opaque(*address) & ~0xffffUL; }
MAY_FAULT static u64 fetch_sign(const volatile u64 *address) { return opaque(*address) & 1UL << 63; }

KEEP static u64 fetch(const u64 *address) {
    static u64 turn;
    if (sigsetjmp(recovery, 1)) return -1;
    if (turn++ % 3 == 0) return fetch_high(address) | fetch_low(address);
    if (turn % 3 == 0) return fetch_low(address) | fetch_high(address);
    return fetch_sign(address) | fetch_high(address) | fetch_low(address);
}

static u64 resume_at(u64 pc) {
    CHECK((u64)__start_may_fault <= pc && pc < (u64)__stop_may_fault);
    siglongjmp(recovery, 1);
}

static void run(int eval) { try_fetching(fetch, eval); }
