// SafeFetch: a SIGSEGV handler compares the PC with a label in a hot function and resumes at another.
// moves: run
#include "hazard.h"
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

u64 safe_fetch(const u64 *address, u64 fallback);
extern const char fetch_fault[], fetch_resume[];
ASM(R"(
func safe_fetch
        mov %rsi, %rax
        test %rdi, %rdi
        jz fetch_resume
        .globl fetch_fault, fetch_resume
        .hidden fetch_fault, fetch_resume
fetch_fault:
        mov (%rdi), %rax
fetch_resume:
        ret
endfunc safe_fetch
)");

KEEP static void handler(int number, siginfo_t *info, void *context) {
    greg_t *pc = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    CHECK(*pc == (greg_t)fetch_fault);
    *pc = (greg_t)fetch_resume;
}

static void run(int eval) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL);
    const u64 *unreadable = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (u64 i = 0; i < ROUNDS; i++) {
        int bad = eval && i % 100 == 0;
        u64 value = safe_fetch(bad ? unreadable : &i, ~i);
        CHECK(value == (bad ? ~i : i));
        note(value);
    }
}
