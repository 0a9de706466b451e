"""Sample profiles: against llvm-profgen, through clang, and from unusable inputs."""

import re

import numpy as np
import pytest
from commands import call
from toolchain import PROGRAMS, ROOT, run, tool, train

from bolt_py.dwarf.sample_profile import build_sample_profile
from bolt_py.elf import constants as c
from bolt_py.elf.binary import read_binary
from bolt_py.elf.symbols import read_symbols
from bolt_py.errors import BadInputError
from bolt_py.profile.model import no_rows
from bolt_py.workers import Workers

C = [PROGRAMS / "lines.c", PROGRAMS / "lines_other.c"]
CPP = [PROGRAMS / "lines.cpp"]
FOR_PROFILING = ["-g", "-fdebug-info-for-profiling"]


def build(directory, compiler, sources, *flags):
    run(tool(compiler), "-O2", *flags, *sources, "-o", directory / "app")
    return directory / "app"


def convert(app, recording):
    profile = app.with_suffix(".prof")
    run(tool("perf2bolt"), app, "-p", recording, "--profile-format=llvm-sample", "-o", profile)
    return profile


def bounds(app, name):
    symbols = read_symbols(read_binary(app), c.SHT_SYMTAB)
    entry = next(e for index, e in enumerate(symbols.entries) if symbols.name(index) == name)
    return int(entry["value"]), int(entry["value"] + entry["size"] - 1)


def profile_of_whole(app, *names):
    """As if each instruction of the named functions had run 10 times."""
    ranges = np.array([(*bounds(app, name), 10) for name in names])
    return build_sample_profile(read_binary(app), ranges, no_rows(3), Workers())


@pytest.fixture(scope="module")
def softlbr(tmp_path_factory):
    source = ROOT / "samples" / "softlbr.c"
    return build(tmp_path_factory.mktemp("softlbr"), "gcc", [source])


@pytest.mark.parametrize(
    ("compiler", "sources", "flags", "steps"),
    [
        ("clang", C, FOR_PROFILING, 3_000_000),
        ("clang", C, [*FOR_PROFILING, "-mllvm", "-enable-fs-discriminator"], 3_000_000),
        ("clang++", CPP, [*FOR_PROFILING, "-gdwarf-4", "-gz"], 150_000),
        ("g++", CPP, ["-g", "-no-pie"], 150_000),
    ],
    ids=["clang", "flow-sensitive", "clang++-dwarf4-gz", "g++"],
)
def test_agrees_with_llvm_profgen(tmp_path, softlbr, compiler, sources, flags, steps):
    app, data, theirs = build(tmp_path, compiler, sources, *flags), tmp_path / "d", tmp_path / "p"
    run(softlbr, "-o", data, "-n", 60, "-i", 200, "--", app, steps)
    run(tool("llvm-profgen"), "--binary", app, "--perfdata", data, "--format=text", "-o", theirs)
    report = run(tool("llvm-profdata"), "overlap", "--sample", theirs, convert(app, data)).stdout
    figures = re.findall(r"Whole program (?:profile similarity|sample overlap): ([\d.]+)%", report)
    assert len(figures) == 2 and min(map(float, figures)) >= 95


def test_clang_applies_a_profile_from_counters(tmp_path):
    app = build(tmp_path, "clang", C, *FOR_PROFILING)
    profile = convert(app, train(app, 1000))
    text = profile.read_text()
    assert re.search(r"^middle:\d+:1000$", text, re.M)
    assert re.search(r"^ 3: 1000 forward:1000$", text, re.M)
    assert re.search(r"^ 8: through:\d+\n  1: 3500\n  2: 3500 leaf:3500\n  1: mix:", text, re.M)
    assert re.search(r"^ 5: 0$", text, re.M)
    assert "Function: middle" in run(tool("llvm-profdata"), "show", "-sample", profile).stdout
    use = [f"-fprofile-sample-use={profile}", "-Rpass-analysis=sample-profile"]
    remarks = run(tool("clang"), "-O2", *FOR_PROFILING, *use, *C, "-o", tmp_path / "again").stderr
    assert "Applied 3500 samples from profile" in remarks


def test_lines_above_the_function_wrap(tmp_path):
    source = tmp_path / "wrap.c"
    source.write_text(
        "volatile int v;\n#line 20\nint main(void) {\n  v = 1;\n#line 5\n  v = 2;\n"
        "#line 23\n  return 0;\n}\n"
    )
    profile = profile_of_whole(build(tmp_path, "clang", [source], "-g"), "main")
    assert profile.content.decode().splitlines()[1:] == [" 1: 10", " 3: 10", " 65521: 10"]
    assert profile.wrapped_share == pytest.approx(1 / 3)


def test_unrolled_lines_count_for_each_copy(tmp_path):
    source = tmp_path / "unroll.c"
    source.write_text(
        "volatile int v;\nint main(void) {\n#pragma unroll 4\n"
        "  for (int i = 0; i < 4000; i++)\n    v = i;\n}\n"
    )
    profile = profile_of_whole(build(tmp_path, "clang", [source], *FOR_PROFILING), "main")
    assert b"\n 3: 40\n" in profile.content


def test_a_cold_part_belongs_to_its_function(tmp_path):
    app = build(tmp_path, "gcc", C, "-g")
    jump = np.array([(bounds(app, "middle")[0], bounds(app, "middle.cold")[0], 10)])
    ranges = np.array([(*bounds(app, "middle.cold"), 10)])
    profile = build_sample_profile(read_binary(app), ranges, jump, Workers())
    assert profile.functions == 1
    first, last = bounds(app, "middle.cold")
    assert profile.content.startswith(b"middle:%d:0\n" % (10 * (last + 1 - first)))


@pytest.mark.parametrize("flag", ["-gdwarf-3", "-gdwarf64", "-gz=zlib-gnu"])
def test_the_encoding_makes_no_difference(tmp_path, flag):
    expected = profile_of_whole(build(tmp_path, "gcc", C, "-g"), "leaf", "other_unit")
    assert profile_of_whole(build(tmp_path, "gcc", C, "-g", flag), "leaf", "other_unit") == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "no debug information; build it with -g"), (["-g", "-gsplit-dwarf"], "split DWARF")],
)
def test_unusable_builds_are_explained(tmp_path, flags, message):
    with pytest.raises(BadInputError, match=message):
        profile_of_whole(build(tmp_path, "gcc", C, *flags), "middle")


def test_a_split_unit_is_left_out(tmp_path):
    run("gcc", "-O2", "-g", "-gsplit-dwarf", "-c", C[1], "-o", tmp_path / "other.o")
    app = build(tmp_path, "gcc", [C[0], tmp_path / "other.o"], "-g")
    profile = profile_of_whole(app, "middle", "other_unit")
    assert profile.functions == 1
    assert len(profile.warnings) == 1 and "split DWARF" in profile.warnings[0]


@pytest.mark.parametrize(
    ("compiler", "form", "flag"),
    [("gcc", "gcov", "-g"), ("clang", "llvm-sample", "-fpseudo-probe-for-profiling")],
)
def test_a_separate_debug_file_gives_the_same_profile(tmp_path, monkeypatch, compiler, form, flag):
    monkeypatch.chdir(tmp_path)
    app = build(tmp_path, compiler, C, "-g", flag)
    words = [app, "-p", train(app, 1000), f"-profile-format={form}", "-o"]
    call("perf2bolt", *words, "whole")
    run(tool("objcopy"), "--only-keep-debug", app, "app.debug")
    run(tool("objcopy"), "--strip-all", "--add-gnu-debuglink=app.debug", app)
    call("perf2bolt", *words, "split")
    assert (tmp_path / "split").read_bytes() == (tmp_path / "whole").read_bytes()


def test_fdata_of_another_build_gets_a_warning(tmp_path):
    app, fdata = build(tmp_path, "gcc", C, "-g"), tmp_path / "fdata"
    call("merge-fdata", train(app, 1000), "-o", fdata)
    words = [app, "-p", fdata, "-profile-format=gcov", "-o", tmp_path / "out"]
    assert "another build" not in call("perf2bolt", *words).stderr
    fdata.write_text(re.sub(r"build:\w+", "build:" + "0" * 32, fdata.read_text()))
    assert "a profile of another build" in call("perf2bolt", *words).stderr
