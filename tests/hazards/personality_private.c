// A personality routine has a table format of its own, whose first bytes read as an LSDA with no call sites.
// moves: plain
#include "personality.h"

ASM(R"(
.macro lsda name
        .byte 0xff, 0xff, 1, 0
        .short 2b-\name, 3b-\name
.endm
        guard first
        guard second
)");

static u64 landing_pad(const unsigned char *p, u64 start, u64 address) {
    unsigned short offsets[2];
    memcpy(offsets, p + 4, sizeof offsets);
    return address == start + offsets[0] ? start + offsets[1] : 0;
}
