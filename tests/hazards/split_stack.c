// With -fsplit-stack, __morestack resumes after the ret that follows its call; gold rewrites the prologues.
// needs: gcc bfd dynamic
// flags: -fno-builtin -fsplit-stack -fuse-ld=gold
// moves: unchecked
#include "hazard.h"

KEEP __attribute__((no_split_stack)) static u64 unchecked(u64 x) { return x % 3 ? x * 5 : x / 7; }

KEEP static u64 recurse(u64 depth) {
    volatile u64 frame[8] = {depth};
    return depth ? recurse(depth - 1) + unchecked(frame[0]) : 0;
}

// It calls the C library, so gold makes it ask for more stack every time.
KEEP static u64 mixed(u64 depth) {
    volatile u64 frame[8] = {atol("1")};
    return depth ? mixed(depth - 1) + unchecked(depth) + frame[0] : 0;
}

static void run(int eval) {
    for (u64 i = 0; i < 20; i++) note(recurse(eval ? 50000 : 100) + mixed(eval ? 200 : 10));
}
