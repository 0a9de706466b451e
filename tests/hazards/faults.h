// For cases whose signal handler looks at the program counter.
#ifndef FAULTS_H
#define FAULTS_H

#include "hazard.h"
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

// The case defines this. It gets the PC of a fault and returns the PC to go on at.
KEEP static u64 resume_at(u64 pc);

static void on_fault(int number, siginfo_t *info, void *context) {
    greg_t *pc = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    *pc = resume_at(*pc);
}

// Calls fetch(address), which gives the word there, or -1 after a fault. Only `eval` faults.
static inline void try_fetching(u64 (*fetch)(const u64 *), int eval) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL);
    const u64 *unreadable = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (u64 i = 0; i < ROUNDS; i++) {
        int bad = eval && i % 100 == 0;
        u64 value = fetch(bad ? unreadable : &i);
        CHECK(value == (bad ? -1UL : i));
        note(plain(value));
    }
}

#endif
