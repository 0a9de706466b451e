// An exception table in data pairs a faulting PC with its fix-up, in a function with an indirect tail call.
// moves: triple
#include "hazard.h"
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

struct fixup { greg_t fault, resume; };
extern const struct fixup fixups[1];
u64 load_then(const u64 *address, u64 (*next)(u64));
ASM(R"(
func load_then
        test %rdi, %rdi
        jz .Lfailed
.Lload: mov (%rdi), %rdi
        jmp *%rsi
.Lfailed:
        mov $-14, %rax
        ret
endfunc load_then
        .section .data.rel.ro, "aw"
        .balign 8
        .globl fixups
fixups: .quad .Lload, .Lfailed
)");

KEEP static void handler(int number, siginfo_t *info, void *context) {
    greg_t *pc = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    u64 row = 0;
    while (row < opaque(COUNT(fixups)) && fixups[row].fault != *pc) row++;
    CHECK(row < COUNT(fixups));
    *pc = fixups[row].resume;
}

KEEP static u64 triple(u64 x) { return 3 * x; }

static void run(int eval) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL);
    const u64 *unreadable = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (u64 i = 0; i < ROUNDS; i++) {
        int bad = eval && i % 100 == 0;
        u64 value = load_then(bad ? unreadable : &i, triple);
        CHECK(value == (bad ? (u64)-14 : 3 * i));
        note(value);
    }
}
