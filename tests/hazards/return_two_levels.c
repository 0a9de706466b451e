// Callees drop their return address and return to their caller's caller, or use ret as a jump.
// moves: plain
#include "hazard.h"

u64 unless_odd(u64 x), by_ret(u64 x, u64 (*next)(u64));
ASM(R"(
func leave_if_odd
        mov $7, %eax
        test $1, %dil
        jz 1f
        add $8, %rsp
1:      ret
endfunc leave_if_odd
func unless_odd
        call leave_if_odd
        lea 1(%rdi), %rax
        ret
endfunc unless_odd
func by_ret
        add $1, %rdi
        push %rsi
        .cfi_def_cfa_offset 16
        ret
endfunc by_ret
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 x = eval ? i : 2 * i;
        CHECK(unless_odd(x) == (x % 2 ? 7 : x + 1));
        CHECK(by_ret(x, plain) == plain(x + 1));
        note(x);
    }
}
