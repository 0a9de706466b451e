// A collector walks frame pointers and looks each return address up in a table of call sites.
// flags: -fno-omit-frame-pointer -fno-optimize-sibling-calls
// moves: plain
#include "hazard.h"

struct site { u64 address, live_slots; };
extern const struct site sites[2];
u64 mutator(u64 x);
ASM(R"(
func mutator
        push %rbp
        .cfi_def_cfa_offset 16
        .cfi_offset %rbp, -16
        mov %rsp, %rbp
        test $1, %dil
        jz 1f
        call allocate
.Lodd:  jmp 2f
1:      call allocate
.Leven: add $100, %rax
2:      pop %rbp
        .cfi_def_cfa_offset 8
        ret
endfunc mutator
        .section .data.rel.ro, "aw"
        .balign 8
        .globl sites
sites:  .quad .Lodd, 3, .Leven, 5
)");

KEEP static u64 collect(void) {
    const u64 *frame = (const u64 *)opaque((u64)__builtin_frame_address(0));
    u64 address = ((const u64 *)frame[0])[1];
    for (u64 i = 0; i < opaque(COUNT(sites)); i++)
        if (sites[i].address == address) return sites[i].live_slots;
    return 0;
}

KEEP u64 allocate(u64 x) { return x % 8 < 2 ? opaque(collect()) : 1; }

static void run(int eval) {
    for (u64 i = eval; i < ROUNDS; i++) {
        CHECK(mutator(i) == (i % 8 == 0 ? 105 : i % 8 == 1 ? 3 : i % 2 ? 1 : 101));
        note(plain(i + eval));
    }
}
