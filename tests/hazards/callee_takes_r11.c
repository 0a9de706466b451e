// A convention such as preserve_none has an argument in %r11, which passes untouched through calls by pointer.
// moves: plain
#include "hazard.h"

u64 enter(u64 x, void (**target)(void));
void add_r11(void);
ASM(R"(
func add_r11
        lea (%rdi,%r11), %rax
        ret
endfunc add_r11
func forward
        call *(%rsi)
        ret
endfunc forward
func enter
        mov $1000, %r11d
        call forward
        ret
endfunc enter
)");

static void run(int eval) {
    void (*target)(void) = add_r11;
    for (u64 i = eval; i < ROUNDS; i++) {
        CHECK(enter(i, &target) == i + 1000);
        note(plain(i + eval));
    }
}
