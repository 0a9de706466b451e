// Speculative load hardening compares jump targets and return addresses with labels, and poisons %rsp.
// needs: clang
// flags: -mspeculative-load-hardening
// moves: unhardened
#include "hazard.h"

static u64 values[8] = {3, 5, 7, 11, 13, 17, 19, 23};

KEEP __attribute__((no_speculative_load_hardening)) static u64 unhardened(u64 x) {
    return x % 3 ? x * 5 : x / 7;
}

KEEP static u64 pick(u64 kind, const u64 *p, u64 x) {
    switch (kind) {
    case 0: return p[x & 7] + 1;
    case 1: return p[x & 3] * x;
    case 2: return p[x & 1] - x;
    case 3: return p[x & 5] ^ x;
    case 4: return p[x & 6] << 3;
    case 5: return p[x & 2] | x;
    default: return 0;
    }
}

KEEP static u64 after_call(const u64 *p, u64 x) { return p[unhardened(x) & 7]; }

static void run(int eval) {
    const u64 *p = (const u64 *)opaque((u64)values);
    for (u64 i = 0; i < ROUNDS; i++) note(pick(i % (eval ? 7 : 4), p, i) + after_call(p, i));
}
