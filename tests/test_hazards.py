"""Every hazard in one way of building it, and the common ones in three. scripts/hazards has all."""

import importlib.util
import shutil
import signal
import sys

import pytest
from toolchain import HAZARDS, optimize, run, tool

from bolt_py import pipeline
from bolt_py.elf.binary import read_binary
from bolt_py.options import InstrumentOptions

spec = importlib.util.spec_from_file_location("hazard_runner", HAZARDS / "run.py")
runner = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(runner)

SOURCES = sorted(path for path in HAZARDS.iterdir() if path.suffix in (".c", ".cpp", ".rs"))
CASES = {path.stem: runner.Case.load(path) for path in SOURCES}
DYNAMIC = [variant for variant in runner.FULL if not variant.link.startswith("static")]
# The function of each case that must move. True: all that it ran in training runs in the copy.
MUST_MOVE = {
    "cond_tail_call": ("route", True),
    "eh_cleanup": ("_ZL6middlem", True),
    "eh_cold_catch": ("_ZL7attemptm", True),
    "eh_frame_rules": ("_ZL9realignedm", True),
    "eh_specs": ("_ZL8filteredm", True),
    "goto_labels": ("execute", False),  # It compares its labels, so they keep their addresses.
    "goto_offsets": ("execute", False),
    "jt_absolute": ("two_level", True),
    "jt_cold_target": ("scan", True),
    "jt_hoisted": ("interpret", True),
    "jt_past_end": ("holey", True),
    "jt_shared": ("shared", True),
    "jt_switch": ("two_switches", True),
    "jt_unbounded": ("pick", True),
    "relr": ("jump", True),
}


def some_variant(index, case):
    usable = [variant for variant in DYNAMIC if case.applies_to(variant)]
    return usable[index % len(usable)]


def build_case(case, variant, tmp_path):
    if case.source.suffix == ".rs":
        tool("rustc")
    return runner.build(case, variant, tmp_path)


@pytest.mark.parametrize(
    ("name", "variant"),
    [(name, some_variant(index, case)) for index, (name, case) in enumerate(CASES.items())],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.parametrize("copies", ["whole", "partial"])
def test_behaves_the_same(name, variant, copies, tmp_path, request):
    if copies == "partial":
        request.getfixturevalue("cold_blocks_stay")
    case = CASES[name]
    original = build_case(case, variant, tmp_path)
    expected = runner.run_original(original)
    counting, optimized = (shutil.copytree(original, tmp_path / s) for s in ("inst", "bolt"))
    for file in case.rewritten_files():
        options = InstrumentOptions(counter_file=tmp_path / f"{file}.counts")
        pipeline.instrument(original / file, counting / file, options)
    runner.compare("instrumented", counting, "training", expected["training"])
    for file in case.rewritten_files():
        result = pipeline.optimize(original / file, tmp_path / f"{file}.counts", optimized / file)
        assert result.functions_moved > 0
    runner.compare("instrumented", counting, "eval", expected["eval"])
    if after := case.words("after"):
        run(*after, optimized / runner.PROGRAM)
    for mode, outcome in expected.items():
        runner.compare("optimized", optimized, mode, outcome)


def with_traps(path, ranges, copy):
    binary = read_binary(path)
    data = bytearray(binary.data)
    for start, end in ranges:
        offset = binary.offset_of(start)
        data[offset : offset + max(0, end - start)] = b"\xcc" * (end - start)
    copy.write_bytes(data)
    copy.chmod(0o755)
    return copy


@pytest.mark.parametrize("variant", runner.QUICK, ids=lambda variant: variant.name)
@pytest.mark.parametrize("name", MUST_MOVE)
def test_runs_from_the_new_segment(name, variant, tmp_path, cold_blocks_stay):
    symbol, wholly = MUST_MOVE[name]
    named = runner.Variant(variant.compiler, variant.opt, variant.link, "norelocs")
    program = build_case(CASES[name], variant if variant.keep == "relocs" else named, tmp_path)
    program /= runner.PROGRAM
    lines = run("nm", program).stdout.splitlines()
    address = next(int(line[:16], 16) for line in lines if line[19:] == symbol)
    if variant.keep == "stripped":
        run("strip", program)
    optimized = optimize(program, describe_functions=(".*",))
    optimized.assert_same("eval")
    function = next(f for f in optimized.result.functions if f.address == address)
    assert function.reason == ""

    new = [(function.new_address, function.new_address + 1)]
    new += [(function.new_address + 4, function.new_address + 5)]
    trapped = with_traps(optimized.path, new, tmp_path / "new-trapped")
    assert run(trapped, check=False).returncode == -signal.SIGTRAP
    if wholly:
        old = [
            (max(start, address + 9) if start >= address else start, start + size)
            for start, size, _ in function.graph.blocks
        ]
        trapped = with_traps(optimized.path, old, tmp_path / "old-trapped")
        assert run(trapped).stdout == run(program).stdout
