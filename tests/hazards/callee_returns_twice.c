// A program's own setjmp and longjmp are small and hot, and other small callees are left by them.
// moves: plain
#include "hazard.h"

__attribute__((returns_twice)) int mark(u64 *state);
__attribute__((noreturn)) void go_back(u64 *state);
ASM(R"(
.macro each_register operation
        .set .Lslot, 16
        .irp register, rbx, rbp, r12, r13, r14, r15
        \operation %\register
        .set .Lslot, .Lslot + 8
        .endr
.endm
.macro save register
        mov \register, .Lslot(%rdi)
.endm
.macro restore register
        mov .Lslot(%rdi), \register
.endm
func mark
        mov (%rsp), %rax
        mov %rax, (%rdi)
        lea 8(%rsp), %rax
        mov %rax, 8(%rdi)
        each_register save
        xor %eax, %eax
        ret
endfunc mark
func go_back
        each_register restore
        mov 8(%rdi), %rsp
        mov $1, %eax
        jmp *(%rdi)
endfunc go_back
)");

static u64 state[8];

KEEP static u64 inner(u64 x) {
    if (x % 4 == 3) go_back(state);
    return x + 1;
}

KEEP static u64 outer(u64 x) { return opaque(inner(x)) * 3; }

KEEP static u64 attempt(u64 x) {
    if (mark(state)) return 7;
    return outer(x);
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 x = eval || i % 64 == 3 ? i : 2 * i;
        CHECK(attempt(x) == (x % 4 == 3 ? 7 : 3 * x + 3));
        note(plain(x));
    }
}
