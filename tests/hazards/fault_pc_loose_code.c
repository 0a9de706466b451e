// Code with no FDE and no symbol hands out the labels that a handler compares the PC with.
// moves: plain
#include "faults.h"

u64 fetch(const u64 *address), label(u64 number);
ASM(R"(
func fetch
        mov $-1, %rax
.Lload: mov (%rdi), %rax
.Ldone: ret
endfunc fetch
.Llabel: lea .Lload(%rip), %rax
        lea .Ldone(%rip), %rdx
        test %rdi, %rdi
        cmovnz %rdx, %rax
        ret
func label
        jmp .Llabel
endfunc label
)");

static u64 resume_at(u64 pc) {
    CHECK(pc == label(0));
    return label(1);
}

static void run(int eval) { try_fetching(fetch, eval); }
