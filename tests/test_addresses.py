"""Programs that compare or subtract the addresses of their code."""

import pytest
from toolchain import build, optimize, run

FIXED = "-fno-pie -no-pie -Wl,--emit-relocs"


def assert_both_same(program):
    optimized = optimize(program)
    optimized.assert_same("eval")
    assert run(f"{program}.inst", "eval").stdout == run(program, "eval").stdout
    return optimized


@pytest.mark.parametrize("flags", ["", "-s", FIXED, "-fPIC -Wl,--no-relax"])
def test_a_return_address_stays_within_its_section(flags, tmp_path):
    source = r"""
    #include "hazard.h"
    extern char __start_hooks[], __stop_hooks[];
    KEEP int is_hooked(void) {
        char *caller = __builtin_return_address(0);
        return caller >= __start_hooks && caller < __stop_hooks;
    }
    KEEP __attribute__((section("hooks"))) u64 hook(u64 x) { return opaque(is_hooked()) + x; }
    static void run(int eval) { for (u64 i = 0; i < ROUNDS; i++) note(hook(i)); }
    """
    assert_both_same(build(source, tmp_path / "app", *flags.split()))


def test_a_section_whose_bounds_are_unused_moves(tmp_path):
    source = r"""
    #include "hazard.h"
    KEEP __attribute__((section("hooks"))) u64 hook(u64 x) { return opaque(x) * 3; }
    static void run(int eval) { for (u64 i = 0; i < ROUNDS; i++) note(hook(i)); }
    """
    assert optimize(build(source, tmp_path / "app")).function("hook").new_address


@pytest.mark.parametrize("linker", ["bfd", "lld", "mold"])
@pytest.mark.parametrize("flags", ["", FIXED])
def test_a_function_pointer_stays_below_etext(flags, linker, tmp_path):
    source = r"""
    #include "hazard.h"
    extern char etext[];
    KEEP static u64 first(u64 x) { return opaque(x) * 3; }
    KEEP static u64 second(u64 x) { return opaque(x) * 5; }
    u64 (*volatile pointers[])(u64) = {first, second};
    static void run(int eval) {
        for (u64 i = 0; i < ROUNDS; i++) note(pointers[i % 2](i));
        for (u64 i = 0; i < 2; i++) CHECK((char *)pointers[i] < etext);
    }
    """
    optimized = assert_both_same(build(source, tmp_path / "app", *flags.split(), linker=linker))
    assert optimized.function("second").new_address


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flags", ["", "-O0", FIXED])
def test_a_function_that_is_measured_by_a_marker_can_be_copied(flags, compiler, tmp_path):
    source = r"""
    #include "hazard.h"
    #include <sys/mman.h>
    KEEP u64 stub(u64 x) { return x * 3 + 77; }
    KEEP void stub_end(void) { opaque(0); }
    static void run(int eval) {
        for (u64 i = 0; i < ROUNDS; i++) note(stub(opaque(i))), stub_end();
        void *page = mmap(0, 4096, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(page, stub, (char *)stub_end - (char *)stub);
        note(((u64 (*)(u64))page)(4));
    }
    """
    optimized = assert_both_same(build(source, tmp_path / "app", *flags.split(), compiler=compiler))
    assert optimized.function("stub_end").new_address


@pytest.mark.parametrize("flags", ["", FIXED])
@pytest.mark.parametrize("tag", ["9", "(1ul<<48)", "(1ul<<63)+1"])
def test_a_pointer_with_a_wide_or_high_tag_still_equals_its_function(tag, flags, tmp_path):
    source = r"""
    #include "hazard.h"
    KEEP static u64 first(u64 x) { return opaque(x) * 7; }
    KEEP __attribute__((aligned(16))) static u64 second(u64 x) { return opaque(x) * 3; }
    u64 (*volatile untagged)(u64) = second;
    volatile u64 tagged = (u64)second + (TAG);
    static void run(int eval) {
        for (u64 i = 0; i < ROUNDS; i++) note(first(untagged(i)));
        CHECK(opaque(tagged - (TAG)) == (u64)untagged);
    }
    """
    assert_both_same(build(source, tmp_path / "app", f"-DTAG={tag}", *flags.split()))


def test_a_subtraction_of_something_else_measures_nothing(tmp_path):
    source = r"""
    #include "hazard.h"
    u64 one(u64), two(u64), pick(u64 x, void **both);
    ASM("func one\n lea 1000(%rdi), %rax\n ret\n endfunc one\n"
        "func two\n lea 2000(%rdi), %rax\n ret\n endfunc two\n"
        "func pick\n lea one(%rip), %rax\n lea two(%rip), %rcx\n mov %rax, (%rsi)\n"
        "mov %rcx, 8(%rsi)\n mov %rdi, %rax\n sub %rdi, %rax\n ret\n endfunc pick");
    static void run(int eval) { void *both[2]; note(pick(eval, both) + one(1) + two(2)); }
    """
    assert assert_both_same(build(source, tmp_path / "app")).function("one").new_address
