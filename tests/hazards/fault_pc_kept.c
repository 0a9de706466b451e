// A handler keeps the PC in a thread's record and jumps out; other code then tests which function it lies in.
// moves: plain
#include "hazard.h"
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

static __thread struct { sigjmp_buf recovery; volatile u64 pc; } thread;

KEEP static u64 fetch(const u64 *address) { return *(const volatile u64 *)address + 1000; }

static void on_fault(int number, siginfo_t *info, void *context) {
    thread.pc = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    siglongjmp(thread.recovery, 1);
}

KEEP static u64 attempt(const u64 *address) {
    if (!sigsetjmp(thread.recovery, 1)) return fetch(address);
    CHECK(thread.pc - (u64)fetch < 64);
    return 0;
}

static void run(int eval) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    for (u64 i = 0; i < 2000; i++) note(plain(attempt(eval && i % 100 == 0 ? NULL : &i)));
}
