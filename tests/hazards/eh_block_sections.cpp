// Each block has a section, an FDE and an LSDA header of its own, and all share one action table.
// needs: clang
// flags: -ffunction-sections -fbasic-block-sections=all
#include "hazard.h"

KEEP static u64 risky(u64 x) {
    if (x % 100 == 99) throw x;
    if (x == ROUNDS) throw "past the end";
    return x / 7;
}

KEEP static u64 attempt(u64 x) {
    try {
        return x % 3 ? risky(x) * 5 : risky(x + 1) + risky(x + 2);
    } catch (u64 thrown) {
        return -thrown;
    } catch (const char *text) {
        return text[0];
    }
}

static void run(int eval) {
    for (u64 i = 0; i < (eval ? ROUNDS + 5 : ROUNDS / 2); i++) note(attempt(i));
}
