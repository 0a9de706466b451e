"""Instrumented programs count exactly, and lose nothing however they end."""

import io
import subprocess

import pytest
from toolchain import HAZARDS, PROGRAMS, build, instrument, optimize, run, tool, train

import bolt_py
from bolt_py import pipeline
from bolt_py.errors import BadInputError
from bolt_py.options import InstrumentOptions
from bolt_py.profile.formats.fdata import parse_fdata


@pytest.fixture
def program(tmp_path):
    return build(PROGRAMS / "counted.c", tmp_path / "counted")


def merged(*profiles):
    output = profiles[0].with_name("merged.out")
    bolt_py.merge(profiles, output)
    return parse_fdata(output).profile.branches


def calls(*profiles):
    """How often `step` calls each function."""
    lines = merged(*profiles).items()
    return {to: n for (name, _, to, _), (n, _) in lines if name == "step" and to != "step"}


def expected(steps):
    return {
        "third": steps // 3,
        "other": steps * 2 // 3,
        "left": steps // 4,
        "right": steps * 3 // 4,
    }


@pytest.mark.parametrize("link", ["-pie", "-no-pie", "-static", "-static-pie"])
def test_counts_are_exact_in_threads_and_children(link, tmp_path):
    instrumented, counters = instrument(build(PROGRAMS / "counted.c", tmp_path / "app", link))
    for way, copies in (("plain", 1), ("threads", 4), ("fork", 4)):
        counters.unlink(missing_ok=True)
        assert run(instrumented, way, 1_200_000).stderr == ""
        assert calls(counters) == expected(copies * 1_200_000), way


def test_runs_and_concurrent_processes_add_up(program):
    instrumented, counters = instrument(program)
    assert run(instrumented).stdout == run(program).stdout
    command = [instrumented, "plain", "2400000"]
    for process in [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]:
        assert process.wait() == 0
    assert calls(counters) == expected(3 * 2_400_000 + 1200)


@pytest.mark.parametrize("way", ["daemon", "forever"])
def test_a_killed_program_leaves_a_profile(program, way, monkeypatch):
    monkeypatch.chdir(program.parent)
    pipeline.instrument(
        program,
        "app.inst",
        InstrumentOptions(counter_file=program.with_name("c").relative_to(program.parent)),
    )
    with subprocess.Popen(["./app.inst", way], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            if way == "daemon":
                assert calls(program.with_name("c")) == expected(1200)  # While it still runs.
        finally:
            process.kill()
    optimized = optimize(program, program.with_name("c"))
    assert optimized.function("step").new_address
    optimized.assert_same()


def test_append_pid_gives_each_process_a_file(program):
    instrumented, counters = instrument(program, append_pid=True)
    with subprocess.Popen([instrumented, "fork"]) as process:
        assert process.wait() == 0
    files = sorted(program.parent.glob("*.counts.*.fdata"))
    assert len(files) == 4
    assert calls(counters.with_name(f"{counters.name}.{process.pid}.fdata")) == expected(1200)
    assert calls(*files) == expected(4800)


@pytest.mark.parametrize("owner", ["another build", "text"])
def test_a_foreign_file_is_never_added_to(program, owner):
    counters = train(program)
    if owner == "text":
        counters.write_text("1 main 0 1 step 0 0 5\n")
    before = counters.read_bytes()
    instrumented, _ = instrument(build(PROGRAMS / "counted.c", program, "-O1"))
    message = run(instrumented, "fork").stderr
    (second,) = program.parent.glob("*.counts.*")
    assert message == f"bolt: {counters} is not this program's; counting in {second}\n"
    assert counters.read_bytes() == before
    assert calls(second) == expected(4800)
    if owner != "text":
        with pytest.raises(BadInputError, match="different binaries"):
            bolt_py.merge([counters, second], io.BytesIO())
        with pytest.raises(BadInputError, match="another build"):
            optimize(program, counters)


def test_runs_on_when_the_file_cannot_be_made(program):
    counters = program.parent / "no such directory" / "counts"
    pipeline.instrument(program, f"{program}.inst", InstrumentOptions(counter_file=counters))
    for way in ("plain", "fork", "threads"):
        done = run(f"{program}.inst", way)
        assert done.stderr == f"bolt: cannot count in {counters}; running without a profile\n"
        assert done.stdout == run(program, way).stdout


def test_a_profile_applies_to_the_stripped_twin(program):
    counters, twin = train(program), program.with_name("twin")
    run("strip", "-o", twin, program)
    named, stripped = optimize(program, counters), optimize(twin, counters)
    stripped.assert_same()
    assert named.function("step").address in {
        f.address for f in stripped.result.functions if not f.reason
    }
    assert stripped.result.after == named.result.after


def test_counts_are_exact_around_exceptions(tmp_path):
    program = build(HAZARDS / "eh_cold_catch.cpp", tmp_path / "app")
    lines = merged(train(program, "eval")).items()
    into = lambda callee: sum(n for (_, _, to, at), (n, _) in lines if (to, at) == (callee, 0))  # noqa: E731
    assert into("_ZL7attemptm/1") == 4000
    assert into("_ZL5retrym/1") == 2000
    assert into("__cxa_throw@PLT") == 5000


def test_every_instruction_can_be_unwound(tmp_path):
    program = build(PROGRAMS / "stepped.c", tmp_path / "app", "-Wl,-z,now")
    assert run(program).stdout.endswith("stepped 1, lost 0\n")
    instrumented, counters = instrument(program)
    assert run(instrumented).stdout == run(program).stdout
    optimize(program, counters).assert_same()


def test_flags_that_cross_calls_and_returns_survive(tmp_path):
    source = r"""
    #include "hazard.h"
    long relay(long a, long b);
    ASM("func compare\n cmp %rsi, %rdi\n je 1f\n nop\n nop\n mov $1, %ecx\n"
        "1: ret\n endfunc compare\n"
        "func carry\n mov $0, %eax\n setl %al\n ret\n endfunc carry\n"
        "func relay\n push %rbx\n call compare\n mov $5, %eax\n je 1f\n call carry\n 1: pop %rbx\n"
        "ret\n endfunc relay");
    static void run(int eval) {
        for (long i = 0; i < 99; i++) CHECK(relay(i % 3, 1) == (i % 3 == 1 ? 5 : i % 3 < 1));
    }
    """
    program = build(source, tmp_path / "app")
    assert run(instrument(program)[0]).stdout == run(program).stdout


def test_edges_agree_with_llvm(tmp_path):
    program = build(HAZARDS / "jt_switch.c", tmp_path / "app", "-Wl,--emit-relocs")
    theirs = tmp_path / "llvm.fdata"
    run(
        tool("llvm-bolt"),
        program,
        "-instrument",
        f"-instrumentation-file={theirs}",
        "-o",
        tmp_path / "llvm",
    )
    run(tmp_path / "llvm", "eval")
    ours = merged(train(program, "eval"))
    inner = {
        k: v
        for k, v in parse_fdata(theirs).profile.branches.items()
        if k[0] == k[2] == "two_switches/1"
    }
    assert len(inner) > 15
    assert {key: ours.get(key) for key in inner} == inner
