// Callees that skip the jump after their call have no FDE, hold data, lie inside a function or run on into one.
// moves: plain
#include "hazard.h"

u64 by_bare(u64), by_data(u64), by_inner(u64), by_running_on(u64), by_copy(u64), by_helper(u64);
ASM(R"(
.macro skip_if_odd slot
        test $1, %dil
        jz 1f
        addq $2, \slot
1:
.endm
.macro parity name, callee
func \name
        mov $0, %eax
        call \callee
        jmp 1f
        inc %eax
1:      ret
endfunc \name
.endm
func with_data
        skip_if_odd (%rsp)
        ret
        .byte 6, 7, 0x0f
endfunc with_data
.Lbare: skip_if_odd (%rsp)
        ret
func host
        sub $24, %rsp
        call abort@PLT
.Linner: skip_if_odd (%rsp)
        ret
endfunc host
func runs_on
        mov %edi, %edi
endfunc runs_on
func run_into
        skip_if_odd (%rsp)
        ret
endfunc run_into
func copies_pointer
        push %rbx
        .cfi_adjust_cfa_offset 8
        mov %rsp, %rbx
        skip_if_odd 8(%rbx)
        pop %rbx
        .cfi_adjust_cfa_offset -8
        ret
endfunc copies_pointer
func helper
        skip_if_odd 8(%rsp)
        ret
endfunc helper
func has_helper
        call helper
        ret
endfunc has_helper
        parity by_bare, .Lbare
        parity by_data, with_data
        parity by_inner, .Linner
        parity by_running_on, runs_on
        parity by_copy, copies_pointer
        parity by_helper, has_helper
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 x = eval ? i : 2 * i;
        CHECK(by_bare(x) == x % 2);
        CHECK(by_data(x) == x % 2);
        CHECK(by_inner(x) == x % 2);
        CHECK(by_running_on(x) == x % 2);
        CHECK(by_copy(x) == x % 2);
        CHECK(by_helper(x) == x % 2);
        note(plain(x));
    }
}
