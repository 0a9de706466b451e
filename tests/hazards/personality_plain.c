// A personality routine reads only what compilers write: no LPStart, and call sites in ULEB128.
// moves: plain
#include "personality.h"

ASM(R"(
.macro lsda name
        .byte 0xff, 0xff, 1
        .uleb128 6f-5f
5:      .uleb128 1b-\name, 2b-1b, 3b-\name, 0
6:
.endm
        guard first
        guard second
)");

static u64 uleb(const unsigned char **p) {
    u64 value = 0, shift = 0;
    do value |= (**p & 127UL) << shift % 64, shift += 7; while (*(*p)++ & 128);
    return value;
}

static u64 landing_pad(const unsigned char *p, u64 start, u64 address) {
    CHECK(p[0] == 0xff && p[1] == 0xff && p[2] == 1);
    p += 3;
    u64 size = uleb(&p);
    for (const unsigned char *end = p + size; p < end; uleb(&p)) {
        u64 from = uleb(&p), length = uleb(&p), pad = uleb(&p);
        if (pad && address - 1 - start - from < length) return start + pad;
    }
    return 0;
}
