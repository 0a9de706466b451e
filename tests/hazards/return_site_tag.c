// A no-op after each call carries a number, which the callee reads through its return address.
// moves: plain
#include "hazard.h"

u64 tagged(u64 x);
ASM(R"(
func tagged
        push %rbx
        .cfi_def_cfa_offset 16
        test $1, %dil
        jz 1f
        call read_tag
        nopl 0x1111(%rax)
        jmp 2f
1:      call read_tag
        nopl 0x2222(%rax)
2:      pop %rbx
        .cfi_def_cfa_offset 8
        ret
endfunc tagged
)");

KEEP u64 read_tag(void) {
    unsigned tag;
    memcpy(&tag, (const char *)__builtin_return_address(0) + 3, sizeof tag);
    return tag;
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 x = eval ? i : 2 * i;
        CHECK(tagged(x) == (x % 2 ? 0x1111 : 0x2222));
        note(plain(x));
    }
}
