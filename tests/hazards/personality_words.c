// A personality routine reads only call sites of four-byte words, which is all that its compiler writes.
// moves: plain
#include "personality.h"

ASM(R"(
.macro lsda name
        .byte 0xff, 0xff, 3, 13
        .long 1b-\name, 2b-1b, 3b-\name
        .byte 0
.endm
        guard first
        guard second
)");

static u64 landing_pad(const unsigned char *p, u64 start, u64 address) {
    struct __attribute__((packed)) site { unsigned from, length, pad; char action; };
    CHECK(p[0] == 0xff && p[1] == 0xff && p[2] == 3 && p[3] < 128);
    const struct site *site = (const struct site *)(p + 4), *end = site + p[3] / sizeof *site;
    for (; site < end; site++)
        if (site->pad && address - 1 - start - site->from < site->length) return start + site->pad;
    return 0;
}
