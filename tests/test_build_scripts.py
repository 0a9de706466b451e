"""The command lines that other projects' builds pass to llvm-bolt and merge-fdata."""

import shlex
from pathlib import Path

import pytest
from commands import PROGRAM, call, entries
from toolchain import ROOT, build, run, symbols, tool

PYTHON_COMMON = "-update-debug-sections -skip-funcs=rare,sre_ucs1_match/1,sre_ucs2_match/.*"
PYTHON_REST = (
    "-reorder-blocks=ext-tsp -split-functions -inline-all -split-eh -peepholes=none -inline-ap "
    "-reorder-functions-use-hot-size -jump-tables=aggressive -indirect-call-promotion=all "
    "-dyno-stats -frame-opt=hot"
)
CLANG = (
    "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold "
    "-split-eh -dyno-stats -use-gnu-stack -update-debug-sections"
)
COMPACT = (
    "--reorder-blocks=ext-tsp --reorder-functions=cdsort --jump-tables=move --icf=all "
    "--align-functions=1 --align-functions-max-bytes=0 --align-blocks=false --use-old-text "
    "--no-huge-pages --hugify=false"
)
# For each project: more flags for instrumenting, whether it merges with -o, and its layout flags.
PROJECTS = {
    "cpython": (
        PYTHON_COMMON,
        False,
        f"{PYTHON_COMMON} {PYTHON_REST} -reorder-functions=cdsort -icf=1 -use-gnu-stack",
    ),
    "cpython-3.12": (
        "",
        False,
        f"-update-debug-sections {PYTHON_REST} -reorder-functions=hfsort+ -icf=1 -use-gnu-stack",
    ),
    "python-build-standalone": (
        PYTHON_COMMON,
        False,
        f"{PYTHON_COMMON} {PYTHON_REST} -reorder-functions=cdsort -split-strategy=cdsplit "
        "-icf=safe",
    ),
    "rustc": (
        "",
        False,
        "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold "
        "-split-strategy=cdsplit -jump-tables=move -icf=all -update-debug-sections -dyno-stats",
    ),
    "cargo-pgo": (
        "-update-debug-sections",
        False,
        "-reorder-blocks=ext-tsp -reorder-functions=hfsort -split-functions=2 -split-all-cold "
        "-jump-tables=move -use-gnu-stack -split-eh -lite=1 -icf=1 -relocs "
        "-update-debug-sections -dyno-stats",
    ),
    "julia": (
        "-no-huge-pages",
        False,
        "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold "
        "-jump-tables=move -no-huge-pages -icf=1 -update-debug-sections -dyno-stats "
        "-skip-funcs=.*apply_cl.* --use-old-text -split-strategy=cdsplit",
    ),
    "ruff": (
        "--thread-count=3 --runtime-instrumentation-lib=libbolt_rt_instr.a",
        False,
        f"{COMPACT} --split-functions=false --split-all-cold --split-strategy=cdsplit "
        "--thread-count=3",
    ),
    "pyrefly": (
        "--runtime-instrumentation-lib=libbolt_rt_instr.a",
        False,
        f"{COMPACT} --bolt-info=false",
    ),
    "clang": ("", True, f"{CLANG} ''"),
}


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return build(PROGRAM, tmp_path / "app", "-g", "-Wl,--emit-relocs")


def assert_optimized(app):
    assert run("./app.bolt", 777).stdout == run(app, 777).stdout
    assert symbols("app.bolt")["step"] != symbols(app)["step"]


def profile(app, flags="", merges_with_o=False):
    """Instrument, run twice and merge, into app.fdata."""
    counting = ["-instrument", "-instrumentation-file-append-pid", *shlex.split(flags)]
    call("bolt", app, *counting, "--instrumentation-file", f"{app}.prof", "-o", "app.inst")
    run("./app.inst", 2000)
    run("./app.inst", 3000)
    files = list(Path().glob("app.prof.*.fdata"))
    assert len(files) == 2
    if merges_with_o:
        call("merge-fdata", "-o", "app.fdata", *files)
    else:
        Path("app.fdata").write_text(call("merge-fdata", *files).stdout)
    assert entries(Path("app.fdata").read_text(), "step") == 5000


@pytest.mark.parametrize("project", PROJECTS)
def test_instrumented_build(app, project):
    counting, merges_with_o, layout = PROJECTS[project]
    profile(app, counting, merges_with_o)
    said = call("bolt", app, "-o", "app.bolt", "-data=app.fdata", *shlex.split(layout))
    assert said.stderr.count("without effect") == 1
    assert ("all taken branches" in said.stdout) == ("-dyno-stats" in layout)
    assert_optimized(app)


def test_the_second_profile_is_one_that_bolt_reads(app):
    Path("text").write_text(f"S {symbols(app)['step']:x} 9000\n")
    said = call("perf2bolt", app, "-pa", "-p=text", "-o=/dev/null", "-w=app.yaml")
    assert "fdata in place of YAML" in said.stderr
    call("bolt", app, "-b=app.yaml", "-o=app.bolt", "-enable-bat")
    assert_optimized(app)


def test_either_profile_may_go_to_a_device(app):
    Path("text").write_text(f"S {symbols(app)['step']:x} 9000\n")
    call("perf2bolt", app, "-pa", "-p=text", "-o=app.fdata", "-w=/dev/null")
    assert " 9000\n" in Path("app.fdata").read_text()


def test_llvm_reads_the_merged_profile(app):
    llvm_bolt = tool("llvm-bolt")
    profile(app)
    said = run(llvm_bolt, app, "-data=app.fdata", "-o", "app.llvm", "-dyno-stats")
    assert "have non-empty execution profile" in said.stdout and "invalid" not in said.stderr
    assert " 0 out of" not in said.stdout


@pytest.mark.parametrize("basic", ["", "-ba"])
def test_clangs_perf_modes(app, basic):
    softlbr = build(ROOT / "samples" / "softlbr.c", app.with_name("softlbr"))
    run(softlbr, "-o", "perf.data", "-n", 40, "-i", 200, "--", app, 100_000_000)
    aggregating = ["--aggregate-only", "--profile-format=yaml", "-p", "perf.data", basic]
    said = call("bolt", *aggregating, "-o", "one.fdata", app)
    assert "fdata in place of YAML" in said.stderr and "ignored" in said.stdout
    assert ("no_lbr" if basic else "mismatching") in said.stdout
    call("merge-fdata", "-o", "app.fdata", "one.fdata")
    call("bolt", app, "-o", "app.bolt", "-data", "app.fdata", *CLANG.split(), basic)
    assert_optimized(app)
