// Helpers install the handler and read the PC, which is then compared with a function whose first load faults.
// flags: -fno-plt
// moves: plain
#include "hazard.h"
#include <signal.h>
#include <ucontext.h>

KEEP static u64 fetch(const u64 *address) { return *(const volatile u64 *)address + 1000; }
KEEP static u64 give_up(void) { return -1; }

KEEP static greg_t *pc_of(void *context) {
    return &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
}

KEEP static void install(int number, void (*handler)(int, siginfo_t *, void *)) {
    sigaction(number, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL);
}

u64 raw_fetch(const u64 *address);
ASM(R"(
func raw_fetch
        mov (%rdi), %rax
        add $1000, %rax
        ret
endfunc raw_fetch
)");

static void on_fault(int number, siginfo_t *info, void *context) {
    CHECK(*pc_of(context) == (greg_t)raw_fetch);
    *pc_of(context) = (greg_t)give_up;
}

static void run(int eval) {
    install(SIGSEGV, on_fault);
    for (u64 i = 0; i < ROUNDS; i++) {
        int bad = eval && i % 100 == 0;
        CHECK(raw_fetch(bad ? NULL : &i) == (bad ? -1UL : fetch(&i)));
        note(plain(bad));
    }
}
