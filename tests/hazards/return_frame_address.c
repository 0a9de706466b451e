// A C callee reaches its return address through __builtin_frame_address, and skips the jump after its call.
// moves: plain
#include "hazard.h"

u64 parity(u64 x);
ASM(R"(
func parity
        sub $8, %rsp
        .cfi_def_cfa_offset 16
        call skip_if_odd
        jmp 1f
        mov $1, %eax
        jmp 2f
1:      xor %eax, %eax
2:      add $8, %rsp
        .cfi_def_cfa_offset 8
        ret
endfunc parity
)");

KEEP static void advance(volatile u64 *frame, u64 bytes) { frame[1] += bytes; }

KEEP void skip_if_odd(u64 x) {
    advance(__builtin_frame_address(0), x % 2 * 2);
    opaque(0);
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 x = eval ? i : 2 * i;
        CHECK(parity(x) == x % 2);
        note(plain(x));
    }
}
