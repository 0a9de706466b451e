// A callee that returns past the jump after its call is reached through a pointer.
// moves: plain
#include "hazard.h"

u64 parity(u64 x, void (*skipper)(u64));
void skip_if_odd(u64 x);
ASM(R"(
func skip_if_odd
        test $1, %dil
        jz 1f
        addq $2, (%rsp)
1:      ret
endfunc skip_if_odd
func parity
        mov %rsi, %rax
        call *%rax
        jmp 1f
        mov $1, %eax
        ret
1:      xor %eax, %eax
        ret
endfunc parity
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 x = eval ? i : 2 * i;
        CHECK(parity(x, skip_if_odd) == x % 2);
        note(plain(x));
    }
}
