// Hot code that invites each forbidden edit, and each permitted one that has a guard.
#include "hazard.h"

typedef u64 Function(u64);
Function callee, bare_caller, entered, enters, is_read, reads, case_inside, unchecked;
Function compares_labels, label_is_taken, label_is_listed, calls_peeker;
Function calls_switcher, calls_sparing, calls_twice, calls_pointer, keeps_flags;
Function passes_flags, calls_over_data;
Function method, taken_method, stored;
extern Function *volatile _ZTV5Shape[], *volatile _ZTV6Circle[], *volatile plain_pointer;
u64 takes_label(void);

ASM(R"(
.macro begin name; .balign 16; func \name; .endm
.macro dispatch table
    lea \table(%rip), %rdx; movslq (%rdx,%rdi,4), %rax; add %rdx, %rax; jmp *%rax
.endm

begin callee; mov $3, %eax; add %rdi, %rax; ret; endfunc callee
.globl bare_caller; .type bare_caller, @function
bare_caller: call callee; ret; .size bare_caller, . - bare_caller

begin entered; inc %edi; .Linside: lea 1(%rdi), %rax; ret; endfunc entered
begin enters; {disp32} jmp .Linside; endfunc enters
begin is_read; mov $5, %eax; ret; endfunc is_read
begin reads; movzbl is_read(%rip), %eax; ret; endfunc reads
begin case_inside
    jmp 1f; .Learly: inc %eax; ret; 1: and $1, %edi; dispatch .Lcases; .Llate: ret
endfunc case_inside

begin unchecked
    and $1, %edi; dispatch .Lunchecked
    .Leven: mov $6, %eax; ret; .Lodd: mov $7, %eax; ret
endfunc unchecked
begin compares_labels
    and $1, %edi; lea .Llabels(%rip), %rdx; mov (%rdx,%rdi,8), %rax
    cmp 8(%rdx), %rax; sete %cl; jmp *%rax
    .Lfirst: mov $8, %eax; ret; .Lsecond: movzbl %cl, %eax; ret
endfunc compares_labels
begin label_is_taken; mov $9, %eax; .Ltaken: ret; endfunc label_is_taken
begin takes_label; lea .Ltaken(%rip), %rax; ret; endfunc takes_label
begin label_is_listed; mov $10, %eax; .Llisted: ret; endfunc label_is_listed

begin peeker; mov (%rsp), %rax; movzbl (%rax), %eax; ret; endfunc peeker
begin calls_peeker; call peeker; ret; endfunc calls_peeker
begin switcher; mov $12, %eax; mov %rdi, %rsp; ret; endfunc switcher
begin calls_switcher; lea -8(%rsp), %rdi; call switcher; ret; endfunc calls_switcher
begin sparing; add %rax, %rdi; add %rax, %rdi; ret; endfunc sparing
begin calls_sparing; mov $13, %eax; call sparing; mov %rdi, %rax; ret; endfunc calls_sparing

begin calls_twice; call callee; mov %rax, %rdi; call callee; inc %rax; ret; endfunc calls_twice
begin calls_pointer; mov plain_pointer(%rip), %rsi; call *%rsi; inc %rax; ret; endfunc calls_pointer
begin keeps_flags
    xor %eax, %eax; and $3, %edi; cmp $2, %edi; je 1f; setb %al; ret; 1: sete %al; ret
endfunc keeps_flags
begin calls_over_data
    mov %rdi, -16(%rsp); xor %eax, %eax; call sparing; mov -16(%rsp), %rax; ret
endfunc calls_over_data
begin passes_flags
    xor %ecx, %ecx; lea .Lflags(%rip), %rdx; movslq (%rdx,%rcx,4), %rax; add %rdx, %rax
    cmp $50, %edi; jmp *%rax
    .Lreader: mov $0, %eax; setb %al; ret; .Lunused: ud2
endfunc passes_flags

.irp name, method, taken_method, stored
    .balign 64; func \name; mov $14, %eax; ret; endfunc \name
.endr

.section .rodata; .balign 8
.Lcases: .long .Llate - .Lcases, .Learly - .Lcases, 1 << 30
.Lunchecked: .long .Leven - .Lunchecked, .Lodd - .Lunchecked, 1 << 30
.Lflags: .long .Lreader - .Lflags, .Lunused - .Lflags, 1 << 30
.section .data.rel.ro; .balign 8
.Llabels: .quad .Lfirst, .Lsecond, 0
.quad .Llisted, 0
_ZTV5Shape: .quad 0, 0, method, taken_method; .size _ZTV5Shape, 32
_ZTV6Circle: .quad 0, 0, method; .size _ZTV6Circle, 24
plain_pointer: .quad stored
)");

static void run(int eval) {
    for (u64 i = 0; i < 100; i++) {
        note(callee(i) + bare_caller(i) + entered(i) + enters(i) + is_read(i) + reads(i));
        case_inside(i);
        note(unchecked(i) + compares_labels(i) + label_is_taken(i) + label_is_listed(i));
        note(calls_peeker(i) + calls_switcher(i) + calls_sparing(i));
        note(calls_twice(i) + calls_pointer(i) + keeps_flags(i));
        note(calls_over_data(i) + passes_flags(i));
        note(_ZTV5Shape[2](i) + _ZTV5Shape[3](i) + (_ZTV5Shape[3] == taken_method));
        CHECK(_ZTV5Shape[2] == _ZTV6Circle[2] && takes_label());
    }
}
