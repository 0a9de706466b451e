// A handler that signal() installs takes the context anyway, and finds the PC in a table of distances.
// moves: plain
#include "hazard.h"
#include <signal.h>
#include <ucontext.h>

u64 fetch(const u64 *address);
extern const int traps[2];
ASM(R"(
func fetch
        mov $-1, %rax
.Lload: mov (%rdi), %rax
.Ldone: ret
endfunc fetch
        .section .rodata
        .balign 4
        .globl traps
traps:  .long .Lload - ., .Ldone - .
)");

static void on_fault(int number, void *unused, ucontext_t *context) {
    greg_t *pc = &context->uc_mcontext.gregs[REG_RIP];
    CHECK(*pc == (greg_t)&traps[0] + traps[0]);
    *pc = (greg_t)&traps[1] + traps[1];
}

static void run(int eval) {
    signal(SIGSEGV, (void (*)(int))(void *)on_fault);
    for (u64 i = 0; i < ROUNDS; i++) {
        int bad = eval && i % 100 == 0;
        CHECK(fetch(bad ? NULL : &i) == (bad ? -1UL : i));
        note(plain(bad));
    }
}
