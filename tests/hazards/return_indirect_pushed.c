// A pointer leads, by a tail call, to a callee that pops its return address and pushes a later one.
// moves: plain
#include "hazard.h"

u64 parity(u64 x, void (*skipper)(u64));
void thunk(u64 x);
ASM(R"(
func skip_if_odd
        pop %rcx
        and $1, %edi
        lea (%rcx,%rdi,2), %rcx
        push %rcx
        ret
endfunc skip_if_odd
func thunk
        jmp skip_if_odd
endfunc thunk
func parity
        mov $0, %eax
        call *%rsi
        jmp 1f
        inc %eax
1:      ret
endfunc parity
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 x = eval ? i : 2 * i;
        CHECK(parity(x, thunk) == x % 2);
        note(plain(x));
    }
}
