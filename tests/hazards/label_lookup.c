// Label addresses are mapped back to opcodes, so a label whose block is only a jump must stay distinct.
// moves: run
#include "hazard.h"

enum { ADD, ADD_ALIAS, MUL, MUL_ALIAS, STOP, OPCODES };

// Runs threaded code. With no code, it returns its table of labels.
u64 interpret(void *const *thread, u64 x);
ASM(R"(
func interpret
        lea .Llabels(%rip), %rax
        test %rdi, %rdi
        jz .Lreturn
        jmp *(%rdi)
.Ladd_alias:
        jmp .Ladd
.Lmul_alias:
        jmp .Lmul
.Ladd:  add $17, %rsi
        add $8, %rdi
        jmp *(%rdi)
.Lmul:  imul $5, %rsi, %rsi
        add $8, %rdi
        jmp *(%rdi)
.Lstop: mov %rsi, %rax
.Lreturn:
        ret
endfunc interpret
        .section .data.rel.ro, "aw"
        .balign 8
.Llabels:
        .quad .Ladd, .Ladd_alias, .Lmul, .Lmul_alias, .Lstop
)");

KEEP static u64 opcode_of(void *const *labels, void *label) {
    u64 opcode = 0;
    while (opcode < OPCODES && labels[opcode] != label) opcode++;
    return opcode;
}

static void run(int eval) {
    static const unsigned char code[] = {ADD_ALIAS, MUL_ALIAS, ADD_ALIAS, ADD, MUL_ALIAS, MUL, STOP};
    void *const *labels = (void *const *)interpret(NULL, 0);
    void *thread[COUNT(code)];
    for (u64 i = 0; i < COUNT(code); i++) thread[i] = labels[code[i]];
    for (u64 i = 0; i < ROUNDS; i++) note(interpret(thread, i));
    for (u64 i = 0; eval && i < COUNT(code); i++) {
        CHECK(opcode_of(labels, thread[i]) == code[i]);
        note(i);
    }
}
