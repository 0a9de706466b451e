// A handler for SIGFPE takes the PC from si_addr, and tests whether it lies in the first bytes of a C function.
// moves: plain
#include "hazard.h"
#include <setjmp.h>
#include <signal.h>

static sigjmp_buf recovery;

KEEP static u64 divide(u64 x, u64 y) { return x / y + 1; }

static void on_fault(int number, siginfo_t *info, void *context) {
    CHECK((u64)info->si_addr - (u64)divide < 64);
    siglongjmp(recovery, 1);
}

KEEP static u64 attempt(u64 x, u64 y) { return sigsetjmp(recovery, 1) ? 0 : divide(x, y); }

static void run(int eval) {
    sigaction(SIGFPE, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    for (u64 i = 0; i < 2000; i++) note(plain(attempt(i, i % 100 + !eval)));
}
