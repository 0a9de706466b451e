// A load in a small hot leaf faults, and the signal handler throws through it to the leaf's callers.
// needs: gcc
// flags: -fnon-call-exceptions
// moves: attempt
#include "hazard.h"
#include <signal.h>

static void on_fault(int) { throw 7; }

KEEP static u64 load(const u64 *address) { return *address + 1; }
KEEP static u64 twice(const u64 *address) { return 2 * opaque(load(address)); }

extern "C" KEEP u64 attempt(const u64 *address, u64 kept) {
    try {
        return twice(address) + kept;
    } catch (int thrown) {
        return thrown * kept;
    }
}

static void run(int eval) {
    struct sigaction action = {};
    action.sa_handler = on_fault, action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, NULL);
    for (u64 i = 0; i < ROUNDS; i++) {
        bool bad = eval && i % 100 == 0;
        CHECK(attempt(bad ? NULL : &i, i) == (bad ? 7 * i : 3 * i + 2));
        note(bad);
    }
}
