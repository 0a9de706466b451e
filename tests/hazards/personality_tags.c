// A personality routine takes a call site's action for a tag, and there is no table of actions.
// moves: plain
#include "personality.h"

ASM(R"(
.macro lsda name
        .byte 0xff, 0xff, 1, 4
        .uleb128 1b-\name, 2b-1b, 3b-\name, 7
        .fill 12, 1, 0
.endm
        guard first
        guard second
)");

static u64 landing_pad(const unsigned char *p, u64 start, u64 address) {
    for (const unsigned char *site = p + 4; site < p + 4 + p[3]; site += 4)
        if (address - 1 - start - site[0] < site[1] && site[3] == 7) return start + site[2];
    return 0;
}
