// Handlers come from a table and call a hook, which looks the PC up in a list of functions on the heap.
// moves: plain
#include "hazard.h"
#include <signal.h>
#include <ucontext.h>

u64 fetch(const u64 *address), give_up(void);
ASM(R"(
func fetch
        mov (%rdi), %rax
        add $1000, %rax
        ret
endfunc fetch
func give_up
        mov $-1, %rax
        ret
endfunc give_up
)");

static struct site { u64 fault, resume; struct site *next; } *sites;
static void (*volatile hook)(ucontext_t *);

KEEP static void add_site(u64 fault, u64 resume) {
    struct site *site = malloc(sizeof *site);
    *site = (struct site){fault, resume, sites};
    sites = site;
}

static void recover(ucontext_t *context) {
    greg_t *pc = &context->uc_mcontext.gregs[REG_RIP];
    struct site *site = sites;
    while (site && site->fault != (u64)*pc) site = site->next;
    CHECK(site);
    *pc = site->resume;
}

static void on_fault(int number, siginfo_t *info, void *context) { hook(context); }

static const struct row { long number; void (*handler)(int, siginfo_t *, void *); } rows[] = {
    {SIGSEGV, on_fault}, {SIGBUS, on_fault}, {0}};

KEEP static void install(void) {
    for (const struct row *row = (const struct row *)opaque((u64)rows); row->number; row++)
        sigaction(row->number, &(struct sigaction){.sa_sigaction = row->handler, .sa_flags = SA_SIGINFO}, NULL);
}

KEEP static void register_sites(void) { add_site((u64)fetch, (u64)give_up); }
KEEP static void set_hook(void) { hook = recover; }

static void run(int eval) {
    install(), register_sites(), set_hook();
    for (u64 i = 0; i < ROUNDS; i++) {
        int bad = eval && i % 100 == 0;
        CHECK(fetch(bad ? NULL : &i) == (bad ? -1UL : i + 1000));
        note(plain(bad));
    }
}
