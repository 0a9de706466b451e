// On success a callee returns past the jump that follows its call, by way of a frame pointer or a tail call.
// moves: plain
#include "hazard.h"

u64 by_frame(u64 x), by_tail_call(u64 x), by_pointer(u64 x);
ASM(R"(
func skip_if_odd
        push %rbp
        .cfi_def_cfa_offset 16
        .cfi_offset %rbp, -16
        mov %rsp, %rbp
        .cfi_def_cfa_register %rbp
        test $1, %dil
        jz 1f
        addq $2, 8(%rbp)
1:      pop %rbp
        .cfi_def_cfa %rsp, 8
        ret
endfunc skip_if_odd
func skip_if_even
        xor $1, %edi
        nopl 0(%rax)
        jmp skip_if_odd
endfunc skip_if_even
func skip_through_pointer
        mov %rsp, %rax
        and $1, %edi
        add %edi, %edi
        add %rdi, (%rax)
        ret
endfunc skip_through_pointer
.macro caller name, callee
func \name
        call \callee
        jmp 1f
        mov $1, %eax
        ret
1:      xor %eax, %eax
        ret
endfunc \name
.endm
        caller by_frame, skip_if_odd
        caller by_tail_call, skip_if_even
        caller by_pointer, skip_through_pointer
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 x = eval ? i : 2 * i;
        CHECK(by_frame(x) == x % 2);
        CHECK(by_tail_call(x) == 1 - x % 2);
        CHECK(by_pointer(x) == x % 2);
        note(plain(x));
    }
}
