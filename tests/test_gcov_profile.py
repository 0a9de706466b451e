"""GCC's AutoFDO profiles, through GCC."""

import re
import struct

import pytest
from commands import call
from toolchain import PROGRAMS, ROOT, build, optimize, run, tool, train

from bolt_py.dwarf.samples.gcov import PRODUCER, version_for

SOURCES = [PROGRAMS / "lines.c", PROGRAMS / "lines_other.c"]


def convert(app, profile, *flags, status=0):
    words = ["-p", profile, "--profile-format=gcov", "-o", app.with_name("afdo"), *flags]
    return call("perf2bolt", app, *words, status=status)


def version_of(directory):
    magic, version = struct.unpack_from("<4sI", (directory / "afdo").read_bytes())
    assert magic == b"adcg"
    return version


def annotated(directory, source=SOURCES[0], compiler="gcc"):
    """The block counts of each function, from GCC's dump of the pass that reads the profile."""
    flags = [f"-fauto-profile={directory}/afdo", f"-fdump-ipa-afdo={directory}/dump"]
    assert not run(tool(compiler), "-O2", *flags, "-c", source, "-o", directory / "o").stderr
    bodies = re.split(r"^\S.* (\w+) \(.*\)\n\{$", (directory / "dump").read_text(), flags=re.M)
    return {
        name: [int(count) for count in re.findall(r"<bb \d+> \[count: (\d+)\]", body)]
        for name, body in zip(bodies[1::2], bodies[2::2])
    }


@pytest.fixture
def app(tmp_path):
    return build(SOURCES[0], tmp_path / "app", "-g", SOURCES[1])


def test_gcc_applies_exact_counts(app, tmp_path):
    counters = train(app, 1000)
    assert not convert(app, counters).stderr and version_of(tmp_path) == 2
    counts = annotated(tmp_path)
    assert (counts["forward"], counts["leaf"]) == ([1000], [3500])
    assert {0, 1000, 3500} <= set(counts["middle"])
    expected = (tmp_path / "afdo").read_bytes()
    call("merge-fdata", counters, "-o", tmp_path / "fdata")
    convert(app, tmp_path / "fdata")
    assert (tmp_path / "afdo").read_bytes() == expected


@pytest.mark.parametrize("flags", [[], ["-ba"]], ids=["branch stacks", "timer samples"])
@pytest.mark.parametrize("is_optimized", [False, True], ids=["original", "optimized"])
def test_gcc_applies_recordings(app, tmp_path, flags, is_optimized):
    softlbr = build(ROOT / "samples" / "softlbr.c", tmp_path / "softlbr")
    recorded = optimize(app).path if is_optimized else app
    run(softlbr, "-o", tmp_path / "data", "-n", 40, "-i", 200, "--", recorded, 3_000_000)
    convert(recorded, tmp_path / "data", *flags)
    counts = annotated(tmp_path)
    assert max(counts["middle"]) > 0
    # Its loop has 3 or 4 rounds.
    assert flags or max(counts["middle"]) > 2 * max(counts["forward"])


@pytest.mark.parametrize("label", ["first", "last"])
def test_timer_samples_need_no_sampled_caller(tmp_path, label):
    """GCC scales a function's counts by its calls, which may come through a pointer or a jump."""
    source = tmp_path / "app.c"
    stores = "  v = n;\n" * 100
    source.write_text(
        "volatile int v;\n__attribute__((noipa)) void work(int n) {\n"
        f'  asm volatile("first: nop");\n{stores}  if (v)\n    v = 0;\n'
        '  asm volatile("last: nop");\n}\n'
        "void (*volatile pointer)(int) = work;\nint main(int n) { pointer(n); }\n"
    )
    app = build(source, tmp_path / "app", "-g")
    names = {row[-1]: row[0] for row in map(str.split, run(tool("nm"), app).stdout.splitlines())}
    offset = int(names[label], 16) - int(names["work"], 16)
    (tmp_path / "fdata").write_text(f"no_lbr\n1 work {offset:x} 50\n")
    convert(app, tmp_path / "fdata")
    counts = annotated(tmp_path, source)["work"]
    assert counts[0] == counts[-1] >= 50


def test_functions_that_dwarf_names_differently(tmp_path):
    source = tmp_path / "app.cpp"
    source.write_text(
        "volatile int v;\nnamespace {\n"
        "__attribute__((noinline)) void work(int n) {\n  v = n;\n}\n"
        "__attribute__((noinline)) void work(long n, int) {\n  v += n;\n}\n}\n"
        "int main() { for (int i = 0; i < 900; i++) i % 3 ? work(i) : work(i, 1); }\n"
    )
    app = build(source, tmp_path / "app", "-g")
    convert(app, train(app))
    names = re.findall(rb"_Z\w+", (tmp_path / "afdo").read_bytes())
    assert names == [b"_ZN12_GLOBAL__N_14workEi", b"_ZN12_GLOBAL__N_14workEli"]
    annotated(tmp_path, source, "g++")
    assert {"600", "300"} <= set(re.findall(r"count: (\d+)", (tmp_path / "dump").read_text()))


def test_the_version_follows_the_producer(tmp_path):
    producers = ["GNU C 4.9.2", "GNU C++14 11.4.0 -O2", "GNU GIMPLE 12.2.0", "GNU C23 16.0.1 2026"]
    assert [version_for(int(PRODUCER.match(each)[1])) for each in producers] == [1, 1, 2, 3]
    app = build(SOURCES[0], tmp_path / "app", "-g", SOURCES[1], compiler="gcc-11")
    convert(app, counters := train(app, 1000))
    assert version_of(tmp_path) == 1
    assert annotated(tmp_path, compiler="gcc-11")["leaf"] == [3500]
    convert(app, counters, "-gcov-version=2")
    assert annotated(tmp_path)["leaf"] == [3500]
    assert "1 for GCC 11" in convert(app, counters, "-gcov-version=9", status=1).stderr


def test_another_compilers_binary(tmp_path):
    app = build(SOURCES[0], tmp_path / "app", "-g", SOURCES[1], compiler="clang")
    assert "not compiled by GCC" in convert(app, train(app)).stderr
