// A small hot callee switches stacks, so that its ret goes to the caller of another activation.
// moves: plain
#include "hazard.h"

void transfer(u64 **save, u64 *resume);
ASM(R"(
func transfer
        .irp register, rbx, rbp, r12, r13, r14, r15
        push %\register
        .cfi_adjust_cfa_offset 8
        .endr
        mov %rsp, (%rdi)
        mov %rsi, %rsp
        .irp register, r15, r14, r13, r12, rbp, rbx
        pop %\register
        .cfi_adjust_cfa_offset -8
        .endr
        ret
endfunc transfer
)");

static u64 *consumer, *producer, produced, with_detours;
static u64 stack[8192] __attribute__((aligned(16)));

KEEP static void yield(u64 value) {
    produced = value;
    transfer(&producer, consumer);
    produced = 0;
}

KEEP static void produce(void) {
    for (u64 i = 0;; i++) {
        yield(plain(i));
        if (RARE(with_detours && i % 5 == 0)) yield(i);
    }
}

KEEP static u64 next(void) {
    transfer(&consumer, producer);
    return produced;
}

static void run(int eval) {
    with_detours = eval;
    stack[COUNT(stack) - 2] = (u64)produce;
    producer = &stack[COUNT(stack) - 8];
    for (u64 i = 0; i < ROUNDS; i++) note(next());
}
