// A function stores its own labels in thread-local variables before each load, for the handler to compare.
// moves: plain
#include "faults.h"

static __thread volatile u64 expected_fault, recovery;

KEEP static u64 fetch(const u64 *address) {
    u64 value = -1;
    __asm__ volatile("lea 1f(%%rip), %%rcx\n mov %%rcx, %1\n"
                     "lea 2f(%%rip), %%rcx\n mov %%rcx, %2\n"
                     "1: mov (%3), %0\n2:"
                     : "+&r"(value), "=m"(expected_fault), "=m"(recovery)
                     : "r"(address) : "rcx", "memory");
    return value;
}

static u64 resume_at(u64 pc) {
    CHECK(pc == expected_fault);
    return recovery;
}

static void run(int eval) { try_fetching(fetch, eval); }
