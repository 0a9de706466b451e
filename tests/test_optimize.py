"""What optimized files look like to the loader, to debuggers and to packaging tools."""

import re
import shutil
from functools import partial

import pytest
from toolchain import HAZARDS, PROGRAMS, build, optimize, run, symbols, tool, train

import bolt_py
from bolt_py import pipeline, workers
from bolt_py.elf import address_map
from bolt_py.elf.binary import read_binary
from bolt_py.errors import VerificationError
from bolt_py.options import AggregateOptions, InstrumentOptions

BRANCHY = r"""
#include "hazard.h"
KEEP u64 seldom(u64 x) { return opaque(x) / 7; }
KEEP u64 often(u64 x) { return opaque(x) * 3; }
KEEP u64 choose(u64 x, int eval) {
    u64 sum = opaque(x);
    if (__builtin_expect(eval && x % 2, 1)) sum += seldom(x) * seldom(sum + 1) + seldom(x + 2);
    else sum ^= often(x);
    return opaque(sum) + 1;
}
static u64 (*volatile pointer)(u64, int) = choose;
static void run(int eval) { for (u64 i = 0; i < ROUNDS; i++) note(pointer(i, eval)); }
"""


@pytest.fixture
def branchy(tmp_path):
    return build(BRANCHY, tmp_path / "app")


def test_the_hot_path_falls_through_and_cold_blocks_stay(branchy, cold_blocks_stay):
    optimized = optimize(branchy, inline=False)
    optimized.assert_same("eval")
    result, choose = optimized.result, optimized.function("choose")
    assert result.coverage > 0.99
    assert result.after.taken <= result.before.taken - 19_000
    assert 0 < choose.moved_bytes < choose.size
    names = symbols(optimized.path)
    assert (names["choose"], names["choose.org.0"]) == (choose.new_address, choose.address)
    assert names["seldom"] == symbols(branchy)["seldom"]


def test_options_change_the_layout(branchy, cold_blocks_stay):
    lay_out = partial(optimize, branchy, train(branchy), inline=False)
    default = lay_out()
    whole = lay_out(split_functions=False)
    whole.assert_same("eval")
    assert whole.function("choose").moved_bytes >= whole.function("choose").size - 16
    assert whole.function("choose").moved_bytes > default.function("choose").moved_bytes
    plain = lay_out(split_functions=False, reorder_blocks="none", reorder_functions="none")
    plain.assert_same("eval")
    assert plain.result.after.taken > default.result.after.taken
    moved = sorted((f.address, f.new_address) for f in plain.result.functions if not f.reason)
    assert [new for _, new in moved] == sorted(new for _, new in moved)
    for order in ("c3", "exec-count"):
        lay_out(reorder_functions=order).assert_same("eval")
    skipping = lay_out(skip_functions=("cho+se", "run/1"))
    assert skipping.function("choose").reason == skipping.function("run").reason != ""
    assert skipping.function("often").new_address


def test_the_same_bytes_for_any_number_of_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "BATCH_BYTES", 64)
    program = build(HAZARDS / "eh_specs.cpp", tmp_path / "app", "-std=gnu++14", "-w")
    counters, outputs = train(program), set()
    for count in (1, 3):
        options = InstrumentOptions(thread_count=count)
        pipeline.instrument(program, tmp_path / "inst", options)
        optimized = optimize(program, counters, thread_count=count)
        outputs.add((optimized.path.read_bytes(), (tmp_path / "inst").read_bytes()))
    assert len(outputs) == 1


@pytest.mark.parametrize("style", ["sha1", "md5", "none"])
def test_the_output_has_its_own_build_id(style, tmp_path):
    program = build(BRANCHY, tmp_path / "app", f"-Wl,--build-id={style}")
    optimized = optimize(program)
    optimized.assert_same("eval")
    old, new = (
        re.findall(r"Build ID: (\w+)", run("readelf", "-n", p).stdout)
        for p in (program, optimized.path)
    )
    assert len(new) == 1 and new != old
    assert style == "none" or read_binary(optimized.path).build_id_note.offset < 4096


def test_calls_of_libraries_skip_the_plt(tmp_path):
    optimized = optimize(
        build(HAZARDS / "cet.c", tmp_path / "app", "-fcf-protection=full", "-Wl,-z,lazy")
    )
    optimized.assert_same("eval")
    assert address_map.GOT_CALL in optimized.address_map().pieces[:, 0]


@pytest.mark.parametrize("linker", ["bfd", "lld", "mold"])
@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_tail_calls_of_libraries_skip_the_plt(binding, linker, tmp_path):
    source = r"""
    #include "hazard.h"
    KEEP long parse(const char *text) { return strtol(text, 0, 8); }
    KEEP u64 length(const char *text) { return strlen(text); }
    static void run(int eval) { for (int i = 0; i < 99; i++) note(parse("17") + length("four")); }
    """
    program = build(source, tmp_path / "app", f"-Wl,-z,{binding}", linker=linker)
    optimized = optimize(program)
    optimized.assert_same("eval")
    if linker == "mold":  # Its stubs also set %r11.
        return
    listing = run("objdump", "--disassemble=length", optimized.path).stdout
    assert re.search(r"jmp +\*-0x\w+\(%rip\)", listing)
    data = bytearray(optimized.path.read_bytes())
    at = read_binary(optimized.path).offset_of(optimized.function("length").new_address)
    for index, flip in ((1, 0x30), (2, 0x08)):  # Into a call; to another slot.
        damaged = bytearray(data)
        damaged[at + index] ^= flip
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(VerificationError, match="GOT slot"):
            pipeline.check(program, tmp_path / "damaged")


def test_a_moved_probe_gets_a_note(tmp_path):
    optimized = optimize(build(HAZARDS / "usdt.c", tmp_path / "app"))
    optimized.assert_same("eval")
    serve = optimized.function("serve")
    sites = [
        int(site, 16)
        for site in re.findall(r"Location: (\w+)", run("readelf", "-n", optimized.path).stdout)
    ]
    assert serve.address in sites and serve.new_address in sites


@pytest.mark.parametrize("link", ["-pie", "-no-pie", "-static", "-static-pie"])
@pytest.mark.parametrize("linker", ["bfd", "lld", "mold"])
@pytest.mark.parametrize("bss", [1, 3_000_000])
def test_outputs_survive_packaging(linker, link, bss, tmp_path):
    (tmp_path / "bss.cpp").write_text(f"char buffer[{bss}];")
    flags = link, tmp_path / "bss.cpp"
    program = build(HAZARDS / "strip_output.cpp", tmp_path / "app", *flags, linker=linker)
    if run(program, "eval", check=False).returncode:
        pytest.skip("this linker cannot make such a program")
    mine = "(?!_ZL6recordm|_ZL3runi|main|__cxa_throw|_Unwind_RaiseException).*"
    instrumented = tmp_path / "app.inst"
    options = InstrumentOptions(counter_file=tmp_path / "counts", skip_functions=(mine,))
    pipeline.instrument(program, instrumented, options)
    run(instrumented, "eval")
    optimized, expected = optimize(program, tmp_path / "counts"), run(program, "eval").stdout
    assert optimized.function("_ZL6recordm").new_address
    assert optimized.result.warnings == ()
    complaints = [
        run("readelf", "-a", path).stderr.replace(str(path), "")
        for path in (program, optimized.path)
    ]
    assert set(complaints[1].splitlines()) <= set(complaints[0].splitlines())
    edits = [["strip"], ["objcopy"], ["llvm-strip"], ["eu-strip"]]
    edits += [] if "static" in link else [["patchelf", "--set-rpath", "/a/rather/long/path" * 9]]
    for name, *arguments in edits:
        copy = shutil.copy(optimized.path, tmp_path / name)
        assert run(tool(name), *arguments, copy).stderr == "", name
        assert run(copy, "eval").stdout == expected, name


@pytest.mark.parametrize("flags", [[], ["-g"]])
def test_gdb_breaks_by_name_and_unwinds_from_both_bodies(flags, tmp_path, cold_blocks_stay):
    optimized = optimize(build(BRANCHY, tmp_path / "app", *flags), inline=False)
    commands = ["break choose", "run eval", "bt", "delete", "break often", "continue", "bt"]
    commands += ["delete", "break seldom", "continue", "bt"]
    output = run(
        tool("gdb"), "-nx", "-batch", *(f"-ex={c}" for c in commands), optimized.path
    ).stdout
    traces = [
        re.findall(r"^#\d+ +(?:0x\w+ in )?(\w+)", part, re.M)
        for part in output.split("\n#0")[1:]
        for part in ["#0" + part]
    ]
    assert [trace[: trace.index("main") + 1] for trace in traces] == [
        ["choose", "run", "main"],
        ["often", "choose", "run", "main"],
        ["seldom", "choose", "run", "main"],
    ]


def test_a_file_without_section_headers(tmp_path):
    program = build(HAZARDS / "eh_cleanup.cpp", tmp_path / "app")
    data = bytearray(program.read_bytes())
    data[0x28:0x30], data[0x3C:0x40] = bytes(8), bytes(4)
    program.write_bytes(data)
    optimized = optimize(program)
    assert optimized.result.functions_moved >= 4
    optimized.assert_same("eval")


@pytest.mark.parametrize(("bss", "lines"), [(30_000, False), (3_000_000, False), (3_000_000, True)])
def test_perf_attributes_samples_to_moved_code(bss, lines, tmp_path):
    source = f"""
    volatile char buffer[{bss}];
    [[gnu::noinline]] long spin(long n) {{ long x = 1; while (n--) x = x * 3 + n / 7; return x; }}
    int main(int argc, char **argv) {{ buffer[0] = spin(argc > 1 ? 200000000 : 1000); }}
    """
    program = build(source, tmp_path / "app", "-g")
    optimized = optimize(program, update_debug_sections=lines, inline=False)
    data = tmp_path / "perf.data"
    command = tool("perf"), "record", "-N", "-e", "cpu-clock:u", "-o", data, optimized.path, "long"
    if run(*command, check=False).returncode:
        pytest.skip("perf cannot record here")
    report = run("perf", "report", "-i", data, "-q", "--sort", "srcline" if lines else "sym").stdout
    assert report.split("\n")[0].split()[-1] == ("app.c:3" if lines else "spin")


def test_a_cold_block_under_the_entry_jump_is_copied(tmp_path, cold_blocks_stay):
    source = r"""
    #include "hazard.h"
    u64 pick(u64 x);
    ASM("func pick\n test %edi, %edi\n jne 1f\n mov $7, %eax\n ret\n"
        "1: mov $9, %eax\n ret\n endfunc pick");
    static void run(int eval) { for (u64 i = 0; i < ROUNDS; i++) note(pick(!eval)); }
    """
    optimized = optimize(build(source, tmp_path / "app"), inline=False)
    assert optimized.function("pick").new_address
    optimized.assert_same("eval")


def test_an_appended_payload_stays_at_the_end(branchy):
    branchy.write_bytes(branchy.read_bytes() + b"an archive")
    assert optimize(branchy).path.read_bytes().endswith(b"an archive")


def test_new_code_goes_into_a_gap_within_reach(tmp_path):
    flags = "-fno-pie", "-no-pie", "-Wl,--section-start=.far=0x90000000"
    optimized = optimize(build(HAZARDS / "far_segments.c", tmp_path / "app", *flags))
    optimized.assert_same("eval")
    assert optimized.function("fetch").new_address < 0x8000_0000


def test_a_computed_goto_stays_in_the_copy(tmp_path):
    optimized = optimize(build(PROGRAMS / "threaded.c", tmp_path / "app"))
    optimized.assert_same("eval")
    assert list(optimized.address_map().patches[:, 0]).count(address_map.POINTER) >= 4


def test_timer_samples_move_the_sampled_functions(branchy):
    profile = branchy.with_name("samples.fdata")
    profile.write_text("no_lbr cpu-clock:u:\n1 choose 0 900\n1 often 0 700\n1 run/1 0 300\n")
    optimized = optimize(branchy, profile)
    optimized.assert_same("eval")
    assert optimized.result.estimated
    assert optimized.function("choose").new_address
    assert "too few" in optimized.result.warnings[0]


def test_a_function_of_many_blocks(tmp_path):
    body = "".join(f"cmp ${i}, %rdi\\n jne 1f\\n add ${i}, %rax\\n1:\\n" for i in range(5000))
    source = f"""
    #include "hazard.h"
    u64 big(u64 x);
    ASM("func big\\n xor %eax, %eax\\n {body} ret\\n endfunc big");
    static void run(int eval) {{
        for (u64 i = 0; i < 5000; i += eval ? 1 : 7) CHECK(big(i) == i);
        note(eval);
    }}
    """
    optimized = optimize(build(source, tmp_path / "app"))
    optimized.assert_same("eval")
    assert optimized.result.after.taken < optimized.result.before.taken / 100


@pytest.mark.parametrize("link", ["-pie", "-no-pie"])
@pytest.mark.parametrize("name", ["with_jump", "call_last"])
def test_a_return_address_in_a_frame_table_stays(name, link, tmp_path):
    """As OCaml builds them. A tail call through a pointer does not make it a label."""
    source = r"""
    #include <setjmp.h>
    #include "hazard.h"
    extern void *frames[];
    static jmp_buf back;
    KEEP void collect(void) { CHECK(__builtin_return_address(0) == frames[0]); longjmp(back, 1); }
    void with_jump(void (*next)(void)), call_last(void (*next)(void));
    ASM(R"(
    func with_jump
        push %rdi; call collect
    .Lwith_jump:
        pop %rdi; jmp *%rdi
    endfunc with_jump
    func call_last
        push %rdi; call collect
    .Lcall_last:
    endfunc call_last
        int3
    )");
    ASM(".data; .balign 8; frames: .quad .LNAME, 16");
    static void run(int eval) { if (!setjmp(back)) NAME(0); }
    """
    optimized = optimize(build(source.replace("NAME", name), tmp_path / "app", link))
    optimized.assert_same("eval")
    assert optimized.function("collect").new_address


@pytest.mark.parametrize("flags", [["-pie"], ["-fno-pie", "-no-pie"]])
def test_code_that_a_runtime_embeds_as_data_stays(flags, tmp_path):
    """As V8's built-ins: it finds its frames by their place in the block, and copies the block."""
    source = r"""
    #include <sys/mman.h>
    #include "hazard.h"
    extern char blob[], blob_end[];
    typedef char *Where(void);
    KEEP static char *where(void) { return __builtin_return_address(0); }
    char *second(Where *);
    ASM(R"(
    blob:
    .type first, @function; first: ret; .size first, .-first
    .type second, @function; second: push %rax; call *%rdi; pop %rdx; xor %edx, %edx; ret
    .size second, .-second
    blob_end:
    )");
    static void run(int eval) {
        char *copy = mmap(0, 4096, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(copy, blob, blob_end - blob);
        CHECK(second(where) == blob + 4);
        CHECK(((char *(*)(Where *))(copy + 1))(where) == copy + 4);
    }
    """
    optimized = optimize(build(source, tmp_path / "app", *flags))
    optimized.assert_same("eval")
    assert optimized.function("where").new_address


@pytest.mark.parametrize("strip", [[], ["-s"]])
def test_a_pointer_keeps_the_data_before_its_function(strip, tmp_path):
    """Each indirect call checks a hash of the callee's type, which precedes its entry."""
    program = build(BRANCHY, tmp_path / "app", "-fsanitize=kcfi", *strip, compiler="clang")
    optimize(program).assert_same("eval")


@pytest.mark.parametrize("line", ["S {0:x} {1}", "B {0:x} {0:x} {1} 0"])
def test_counts_in_code_without_symbol_or_fde_are_not_stale(line, tmp_path):
    program = build(HAZARDS / "no_fde.c", tmp_path / "app")
    names, recording, fdata = symbols(program), tmp_path / "recording", tmp_path / "fdata"
    known = "S {0:x} 1000" if line[0] == "S" else "B X:0 {0:x} 1000 0"
    recording.write_text(f"{known.format(names['run'])}\n{line.format(names['uncovered'], 9000)}\n")
    found = bolt_py.aggregate(program, [recording], fdata, AggregateOptions(pre_aggregated=True))
    assert any("neither a symbol nor an FDE" in warning for warning in found.warnings)
    optimized = optimize(program, fdata)
    assert optimized.result.stale_share == 0
    optimized.assert_same("eval")


def test_gdb_still_knows_the_exports_of_a_stripped_file(tmp_path):
    optimized = optimize(build(BRANCHY, tmp_path / "app", "-rdynamic", "-s"))
    commands = ["break seldom", "run eval", "bt"]
    output = run(tool("gdb"), "-nx", "-batch", *(f"-ex={c}" for c in commands), optimized.path)
    assert re.findall(r"^#[01] .* in (\w+)", output.stdout, re.M) == ["seldom", "choose"]
    for name in ("strip", "llvm-strip", "eu-strip"):
        copy = shutil.copy(optimized.path, tmp_path / name)
        assert run(tool(name), copy).stderr == ""
        assert run(copy, "eval").stdout == run(optimized.original, "eval").stdout


POINTERS = r"""
#include "hazard.h"
static u64 total;
#define ALIGNED KEEP __attribute__((aligned(16))) static
ALIGNED u64 global(u64 x) { return total += x * 3; }
ALIGNED u64 pure(u64 x) { return opaque(x) * 5 + opaque(x + 1); }
static volatile u64 table[] = {(u64)global + TAG, (u64)pure + TAG};
static void run(int eval) {
    for (u64 i = 0; i < ROUNDS; i++) {
        u64 (*chosen)(u64) = (void *)(table[i % 2] & ~3ul);
        CHECK((void *)opaque((u64)(i % 2 ? pure : global)) == chosen);
        note(chosen(i) + global(i) + pure(i));
    }
}
"""


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("link", [["-pie"], ["-no-pie", "-Wl,-q"]])
def test_the_large_code_model_keeps_its_distances_from_the_got(compiler, link, tmp_path):
    flags = ["-DTAG=0", "-fPIC", "-mcmodel=large", "-fcf-protection=none", *link]
    optimized = optimize(build(POINTERS, tmp_path / "app", *flags, compiler=compiler))
    optimized.assert_same("eval")
    assert optimized.function("pure").new_address


def test_half_of_a_wide_table_entry_is_not_edited(tmp_path):
    source = r"""
    #include "hazard.h"
    #define CASE(n) case n: return opaque(x + n) * (n + 3);
    KEEP u64 choose(u64 x) {
        switch (x % 8) { CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
        return 0;
    }
    static void run(int eval) { for (u64 i = 0; i < ROUNDS; i++) note(choose(i)); }
    """
    optimize(build(source, tmp_path / "app", "-fPIC", "-mcmodel=large")).assert_same("eval")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_tagged_pointer_still_equals_its_function(compiler, tmp_path):
    optimize(build(POINTERS, tmp_path / "app", "-DTAG=1", compiler=compiler)).assert_same("eval")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("others", ["", "&&mix, &&end"])
def test_a_stored_base_of_label_offsets_stays(others, compiler, tmp_path):
    source = r"""
    #include "hazard.h"
    KEEP u64 interpret(u64 x) {
        static char *volatile base[] = {&&add, OTHERS};
        static const int offsets[] = {0, &&mix - &&add, &&end - &&add};
        static void *volatile code[64];
        for (u64 i = 0; i < 64; i++) code[i] = *base + offsets[opaque(i < 63 ? i % 3 > 0 : 2)];
        void *volatile *next = code;
        goto **next++;
    add: x = opaque(x + 3); goto **next++;
    mix: x = opaque(x * 5); goto **next++;
    end: return x;
    }
    static void run(int eval) { for (u64 i = 0; i < 100; i++) note(interpret(i)); }
    """
    program = build(source, tmp_path / "app", f"-DOTHERS={others}", compiler=compiler)
    optimize(program).assert_same("eval")


@pytest.mark.parametrize("is_pie", [False, True])
def test_a_number_that_looks_like_a_table_entry_stays(is_pie, tmp_path):
    source = r"""
    #include "hazard.h"
    #define CASE(n) case n: return opaque(x + n) * (n + 3);
    const TYPE numbers[] = {NUMBER, 1, 2};
    KEEP u64 choose(u64 x) {
        note(numbers[x % 3]);
        switch (x % 8) { CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
        return 0;
    }
    static void run(int eval) { for (u64 i = 0; i < ROUNDS; i++) note(choose(i)); }
    """
    flags = ["-DTYPE=int"] if is_pie else ["-DTYPE=long", "-fno-pie", "-no-pie"]
    draft = build(source, tmp_path / "app", "-DNUMBER=-9", *flags)
    code = run(tool("objdump"), "--disassemble=choose", "--no-show-raw-insn", draft).stdout
    case = int(re.search(r"\tret\n(?:.*(?:nop|xchg).*\n)* *(\w+):", code)[1], 16)
    number = case - is_pie * symbols(draft)["numbers"]
    optimized = optimize(build(source, tmp_path / "app", f"-DNUMBER={number}", *flags))
    optimized.assert_same("eval")
    assert optimized.function("choose").new_address
