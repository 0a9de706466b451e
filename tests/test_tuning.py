"""The choices that trade size for speed, and what timer samples may change."""

import re

import pytest
from toolchain import HAZARDS, PROGRAMS, build, optimize, run, symbols, tool, train

from bolt_py.ir.reasons import Reason
from bolt_py.optimizer import budget, policy

SKEWED = r"""
#include "hazard.h"
KEEP u64 once(u64 x) { return opaque(x) / 7; }
KEEP u64 seldom(u64 x) { return opaque(x) / 5; }
KEEP u64 often(u64 x) { return opaque(x) * 3; }
static void run(int eval) {
    note(once(eval));
    for (u64 i = 0; i < ROUNDS; i++) note(i % 200 ? often(i) : seldom(i));
}
"""
BRANCHES = 250
# Each branch can pass over three additions.
LADDER = rf"""
#include "hazard.h"
u64 ladder(u64 x), other(u64 x);
ASM("func ladder\n xor %eax, %eax\n .rept {BRANCHES}\n test %edi, %edi\n nop\n jne 1f\n"
    "inc %eax\n inc %eax\n inc %eax\n 1:\n .endr\n ret\n endfunc ladder");
ASM("func other\n mov $5, %eax\n ret\n endfunc other");
static void run(int eval) {{ note(ladder(eval)); note(other(eval)); }}
"""
FORWARDING = r"""
#include "hazard.h"
KEEP u64 last(u64 x) { return opaque(x) * 3; }
u64 caller(u64 x), (*next)(u64) = last;
ASM("func forward\n test %edi, %edi\n je 1f\n jmp *next(%rip)\n 1: mov $7, %eax\n ret\n"
    "endfunc forward");
ASM("func caller\n call forward\n ret\n endfunc caller");
static void run(int eval) { note(caller(0)); note(caller(1 + eval)); }
"""


def moved(optimized):
    return {function.name for function in optimized.result.functions if not function.reason}


def test_a_small_program_is_copied_whole(tmp_path):
    optimized = optimize(build(SKEWED, tmp_path / "app"))
    assert {"once", "seldom", "often"} <= moved(optimized)


def test_what_hardly_runs_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "WHOLE_BYTES", 0)
    optimized = optimize(build(SKEWED, tmp_path / "app"), inline=False)
    optimized.assert_same("eval")
    assert optimized.function("once").reason == Reason.NEGLIGIBLE.value
    assert {"seldom", "often"} <= moved(optimized)


def test_without_room_only_the_densest_function_moves(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "FREE_GROWTH", 0)
    monkeypatch.setattr(budget, "MAX_GROWTH", 0)
    optimized = optimize(build(SKEWED, tmp_path / "app"), inline=False)
    optimized.assert_same("eval")
    assert optimized.function("once").reason == Reason.NEGLIGIBLE.value
    assert optimized.function("seldom").reason == Reason.NO_ROOM.value
    assert moved(optimized) in ({"often"}, {"run/1"})


def test_a_callee_that_was_inlined_is_not_said_to_hardly_run(tmp_path, cold_blocks_stay):
    optimized = optimize(build(SKEWED, tmp_path / "app"))
    assert optimized.function("often").reason == Reason.INLINED.value
    assert optimized.result.coverage > 0.99


@pytest.mark.parametrize(("returns", "inlined"), [(900, 1), (850, 1), (100, 0), (0, 0)])
def test_a_callee_is_inlined_only_if_the_profile_shows_it_return(returns, inlined, tmp_path):
    """LLVM's profiles have no record of a run that ends in an indirect tail call."""
    program, profile = build(FORWARDING, tmp_path / "app"), tmp_path / "fdata"
    calls = "0 [unknown] 0 1 caller 0 0 900\n1 caller 0 1 forward 0 0 900\n"
    profile.write_text(f"{calls}1 forward 2 1 forward a 0 {returns}\n")
    optimized = optimize(program, profile)
    optimized.assert_same("eval")
    assert optimized.result.calls_inlined == inlined


def test_a_shared_tail_is_duplicated(tmp_path):
    source = r"""
    #include "hazard.h"
    u64 pick(u64 x);
    ASM("func pick\n test $1, %edi\n jne 1f\n mov $7, %eax\n jmp 2f\n"
        "1: mov $9, %eax\n 2: add %rdi, %rax\n ret\n endfunc pick");
    static void run(int eval) { for (u64 i = 0; i < ROUNDS; i++) note(pick(i + eval)); }
    """
    optimized = optimize(build(source, tmp_path / "app"), inline=False)
    optimized.assert_same("eval")
    listing = run(tool("objdump"), "--disassemble=pick", optimized.path).stdout
    assert len(re.findall(r"\tret", listing)) == 2 and "\tjmp" not in listing


def test_a_function_of_which_only_calls_were_counted_keeps_its_order(tmp_path, cold_blocks_stay):
    program, profile = build(LADDER, tmp_path / "app"), tmp_path / "calls"
    profile.write_text("0 [unknown] 0 1 ladder 0 0 900\n")
    optimized = optimize(program, profile, describe_functions=("ladder",))
    optimized.assert_same("eval")
    graph = optimized.function("ladder").graph
    assert list(graph.hot_order) == list(range(len(graph.blocks)))


@pytest.mark.parametrize(
    "lines",
    [
        "0 [unknown] 0 1 ladder 0 0 {0}\n1 ladder 5 1 ladder d 0 {0}\n1 ladder 5 1 ladder 7 0 {0}",
        "no_lbr\n1 ladder 0 {0}\n1 ladder 7 {0}",
    ],
)
def test_the_largest_counts_keep_their_proportions(lines, tmp_path):
    program, profile = build(LADDER, tmp_path / "app"), tmp_path / "huge"
    profile.write_text(lines.format((2**63 - 1) // 3))
    optimized = optimize(program, profile)
    optimized.assert_same("eval")
    assert optimized.function("ladder").share == optimized.result.coverage == 1


def test_hot_entries_start_a_cache_line(tmp_path):
    optimized = optimize(build(SKEWED, tmp_path / "app"), inline=False)
    assert [optimized.function(name).new_address % 64 for name in ("often", "seldom")] == [0, 0]


def test_a_function_that_is_often_unwound_gets_short_records(tmp_path):
    calls = "".join(f"Guard g{i}; step(x + {i});" for i in range(12))
    source = tmp_path / "app.cpp"
    source.write_text(f"""
    #include "{HAZARDS}/hazard.h"
    struct Guard {{ KEEP ~Guard() {{ note(1); }} }};
    KEEP void step(u64 x) {{ if (x % 13 == 0) throw x; }}
    extern "C" KEEP void steps(u64 x) {{ {calls} }}
    static void run(int eval) {{
        for (u64 i = 0; i < 500; i++) try {{ steps(i + eval); }} catch (u64 x) {{ note(x); }}
    }}
    """)
    optimized = optimize(build(source, tmp_path / "app"))
    optimized.assert_same("eval")
    steps = optimized.function("steps")
    frames = run("readelf", "--debug-dump=frames", optimized.path).stdout
    starts = [int(start, 16) for start in re.findall(r" FDE .* pc=(\w+)", frames)]
    assert sum(0 <= start - steps.new_address < steps.moved_bytes for start in starts) > 2


@pytest.mark.parametrize("taken", [False, True])
def test_samples_change_a_layout_only_if_they_contradict_it(taken, tmp_path):
    program, profile = build(LADDER, tmp_path / "app"), tmp_path / "samples"
    offsets = [2, 3] if taken else [2, 3, 7, 9]
    lines = [f"1 ladder {2 + 11 * n + at:x} 20\n" for n in range(BRANCHES) for at in offsets]
    profile.write_text("no_lbr\n1 other 0 50\n" + "".join(lines))
    optimized = optimize(program, profile)
    optimized.assert_same("eval")
    optimized.assert_same()
    result = optimized.result
    if taken:
        assert moved(optimized) == {"ladder", "other"} and not result.warnings
        assert result.after.taken < result.before.taken / 10
    else:
        assert optimized.function("ladder").reason == Reason.LAID_OUT.value
        assert "almost nothing was moved" in result.warnings[0]


def test_samples_leave_no_block_behind(tmp_path, cold_blocks_stay):
    program, profile = build(LADDER, tmp_path / "app"), tmp_path / "samples"
    profile.write_text("no_lbr\n1 ladder 4 50\n")
    optimized = optimize(program, profile, describe_functions=("ladder",))
    graph = optimized.function("ladder").graph
    assert sorted(graph.hot_order) == list(range(len(graph.blocks)))


@pytest.mark.parametrize("is_loose", [False, True])
def test_a_loose_match_leaves_no_block_behind(is_loose, tmp_path, cold_blocks_stay, monkeypatch):
    if is_loose:
        monkeypatch.setattr(policy, "MIN_EXACT_SHARE", 1.01)
    program, profile = build(LADDER, tmp_path / "app"), tmp_path / "fdata"
    jumps = [f"1 ladder {5 + 11 * n:x} 1 ladder {13 + 11 * n:x} 0 9\n" for n in range(BRANCHES)]
    profile.write_text("0 [unknown] 0 1 ladder 0 0 9\n" + "".join(jumps))
    optimized = optimize(program, profile, profiled_binary=program, describe_functions=("ladder",))
    optimized.assert_same()
    graph = optimized.function("ladder").graph
    assert (len(graph.hot_order) == len(graph.blocks)) == is_loose


def test_samples_inline_nothing(tmp_path):
    program, profile = build(FORWARDING, tmp_path / "app"), tmp_path / "samples"
    profile.write_text("no_lbr\n1 caller 0 900\n1 caller 5 900\n1 forward a 900\n1 forward f 900\n")
    optimized = optimize(program, profile)
    assert moved(optimized) == {"caller", "forward"} and not optimized.result.calls_inlined


@pytest.mark.parametrize(("samples", "names"), [(1, {"other"}), (100, {"other", "ladder"})])
def test_few_samples_pay_for_few_bytes(samples, names, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "FREE_GROWTH", 0)
    monkeypatch.setattr(budget, "SAMPLED_GROWTH", 10)
    program, profile = build(LADDER, tmp_path / "app"), tmp_path / "samples"
    profile.write_text(f"no_lbr\n1 ladder 4 {samples}\n1 other 0 {samples}\n")
    optimized = optimize(program, profile)
    optimized.assert_same("eval")
    assert moved(optimized) == names


def test_samples_in_a_threaded_interpreter(tmp_path):
    program, profile = build(PROGRAMS / "threaded.c", tmp_path / "app"), tmp_path / "samples"
    exact = optimize(program, train(program), describe_functions=("execute.*",))
    function = exact.function("execute")
    ran = [(start - function.address) for start, _, count in function.graph.blocks if count]
    profile.write_text("no_lbr\n" + "".join(f"1 {function.name} {at:x} 100\n" for at in ran))
    sampled = optimize(program, profile)
    sampled.assert_same("eval")
    assert sampled.result.before.indirect > 0


def test_a_stripped_file_names_the_copies_of_its_exports(tmp_path):
    optimized = optimize(build(SKEWED, tmp_path / "app", "-rdynamic", "-s"))
    optimized.assert_same("eval")
    assert symbols(optimized.path)["often"] == optimized.function("often").new_address
