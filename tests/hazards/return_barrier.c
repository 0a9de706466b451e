// A collector walks frame pointers and replaces the return address of a small hot function with a barrier.
// flags: -fno-omit-frame-pointer
// moves: plain
#include "hazard.h"

u64 saved_return __attribute__((visibility("hidden"))), crossings __attribute__((visibility("hidden")));
void barrier(void);
ASM(R"(
func barrier
        incq crossings(%rip)
        jmp *saved_return(%rip)
endfunc barrier
)");

KEEP static void collect(void) {
    volatile u64 *parent = *(u64 **)opaque((u64)__builtin_frame_address(0));
    saved_return = parent[1];
    parent[1] = (u64)barrier;
}

KEEP static u64 allocate(u64 x) {
    if (x % 4 == 0) collect();
    return opaque(x) + 1;
}

static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) note(plain(allocate(i + eval) + eval));
    CHECK(*(volatile u64 *)&crossings == ROUNDS / 4);
}
