// Callees that are reached through pointers read a number after the call: one pops and jumps, one only reads.
// moves: plain
#include "hazard.h"

u64 with_number(u64 x, void (*)(void)), with_tag(u64 x, void (*)(void));
void add_number(void), add_tag(void);
ASM(R"(
func add_number
        pop %rcx
        mov (%rcx), %eax
        add %rdi, %rax
        add $4, %rcx
        jmp *%rcx
endfunc add_number
func add_tag
        mov (%rsp), %rcx
        mov 3(%rcx), %eax
        add %rdi, %rax
        ret
endfunc add_tag
func with_number
        mov %rsi, %rax
        call *%rax
        .long 0x00eb9090
        add $1, %rax
        ret
endfunc with_number
func with_tag
        mov %rsi, %rax
        call *%rax
        nopl 0x1111(%rax)
        add $1, %rax
        ret
endfunc with_tag
)");

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        CHECK(with_number(i, add_number) == i + 0x00eb9090 + 1);
        CHECK(with_tag(i, add_tag) == i + 0x1111 + 1);
        note(plain(i + eval));
    }
}
