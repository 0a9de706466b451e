// After a checked dispatch, a case compares the register that was jumped through with its own label.
// moves: plain
#include "hazard.h"

u64 by_label(u64 kind), by_distance(u64 kind);
ASM(R"(
.macro dispatch table
        cmp $2, %rdi
        ja 9f
        lea \table(%rip), %rdx
        movslq (%rdx,%rdi,4), %rcx
        add %rdx, %rcx
        jmp *%rcx
.endm
func by_label
        dispatch .Lfirst
.La:    lea .La(%rip), %rax
        cmp %rax, %rcx
        sete %al
        movzbl %al, %eax
        ret
.Lb:    mov $2, %eax
        ret
9:      mov $9, %eax
        ret
endfunc by_label
func by_distance
        dispatch .Lsecond
.Lc:    mov $1, %eax
        ret
.Ld:    mov %rcx, %rax          # No label is taken here: the target itself is used as a number.
        sub %rdx, %rax
        ret
9:      mov $9, %eax
        ret
endfunc by_distance
        .section .rodata
        .balign 4
.Lfirst: .long .La-.Lfirst, .Lb-.Lfirst, .La-.Lfirst
.Lsecond: .long .Lc-.Lsecond, .Ld-.Lsecond, .Lc-.Lsecond
)");

static void run(int eval) {
    static const u64 expected[] = {1, 2, 1, 9};
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 kind = i % (3 + eval);
        CHECK(by_label(kind) == expected[kind]);
        note(plain(by_distance(kind)));
    }
}
