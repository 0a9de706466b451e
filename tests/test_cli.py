"""The flag grammar, what the commands print, and how they fail."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from commands import MAINS, PROGRAM, call, entries
from toolchain import ROOT, build, run, symbols, tool, train

import bolt_py
from bolt_py.cli import progress
from bolt_py.cli.arguments import parse_arguments
from bolt_py.cli.command import EXIT_CODES
from bolt_py.cli.flags import FLAGS

DOCS = ROOT / "docs" / "command-line.md"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    program = build(PROGRAM, tmp_path_factory.mktemp("built") / "app", "-g")
    train(program)
    return program.parent


@pytest.fixture(autouse=True)
def directory(built, tmp_path, monkeypatch):
    """Each test starts among copies of `app` and `app.counts`."""
    shutil.copytree(built, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def optimize(*flags, status=0):
    return call("bolt", "app", "-data", "app.counts", "-o", "out", *flags, status=status)


@pytest.mark.parametrize(
    "words",
    [
        "app -data p -split-eh=0 -v",
        "--data=p app --split-eh=false --verbose",
        "-data=p -split-eh -split-eh=FALSE -v 1 app",
        "--data p -split-eh=0 -v=2 app",
    ],
)
def test_spellings_mean_the_same(words):
    parsed = parse_arguments(["", *words.split()])
    assert (parsed.files, parsed.text("data")) == ([Path("app")], "p")
    assert parsed.switch("v") and not parsed.switch("split-eh", True)


def test_response_files():
    Path("inner").write_bytes(b"-o \\\r\n'an output'\r\n")
    Path("outer").write_bytes(b'\xef\xbb\xbfapp\r\n-data "app.counts"\r\n@inner\r\n')
    call("bolt", "@outer")
    assert run("./an output").stdout == run("./app").stdout
    Path("loop").write_text("@loop")
    assert "name itself" in call("bolt", "@loop", status=2).stderr
    Path("open").write_text("-o 'x")
    assert "open: no closing quotation" in call("bolt", "@open", status=1).stderr
    assert "must be UTF-8 text" in call("bolt", "@app", status=1).stderr


def test_words_after_two_dashes_are_the_commands_own():
    assert parse_arguments(["--", "{}", "@x", "", "-o"]).command == ["{}", "@x", "", "-o"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("bolt app -reorder-block=none", 2, "did you mean -reorder-blocks?"),
        ("bolt app -reorder-blocks=best", 2, "takes one of ext-tsp,"),
        ("bolt app -split-eh=maybe", 2, "takes one of 0, false, 1, true"),
        ("bolt app -thread-count=-1", 2, "takes a whole number"),
        ("bolt app -max-growth=-1", 2, "takes a percentage"),
        ("bolt app -max-growth=nan", 2, "takes a percentage"),
        ("bolt app -data app.counts -o out -funcs-file=/dev/null", 1, "names no function"),
        ("bolt app -data app.counts -o out -skip-funcs-file=app", 1, "must be UTF-8 text"),
        ("bolt app -o", 2, "-o needs a value"),
        ("bolt app -o out", 2, "a profile is needed"),
        ("bolt app -data app.counts", 2, "-o is missing"),
        ("bolt -data app.counts -o out", 2, "one input binary"),
        ("bolt app -data a -data b -o out", 2, "give one profile"),
        ("bolt app -data app.counts -instrument -o out", 2, "do not go together"),
        ("bolt app -data app.counts -measure -o out", 2, "need a command"),
        ("bolt app -o out --", 2, "command after -- is missing"),
        ("bolt missing -data app.counts -o out", 1, "missing: cannot read"),
        ("bolt app.c -data app.counts -o out", 1, "app.c: "),
        ("bolt app -data app.c -o out", 1, "app.c"),
        ("bolt app -data app.counts -o app", 1, "also an input"),
        ("bolt app -data app.counts -o out -stats-json app.counts", 1, "also an input"),
        ("bolt app -data app.counts -o out -report no/r.html", 1, "directory does not exist"),
        ("bolt app -data app.counts -o out -skip-funcs=(", 2, "not a regular expression"),
        ("bolt app -instrument -instrumentation-file=out -o out", 1, "also the counter file"),
        ("bolt app -data app.counts -o out -skip-funcs=.*", 3, "no function can be moved"),
        ("bolt app -data app.counts -o /dev/full", 1, "No space left on device"),
        ("perf2bolt app -o out", 2, "-p is missing"),
        ("perf2bolt app -p missing -o out", 1, "missing: cannot read"),
        ("merge-fdata -o out", 2, "name the profiles"),
        ("merge-fdata app -o out", 1, "not a profile"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(words, status, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    said = call(*words.split(), status=status)
    assert message in said.stderr and said.stderr.count("\n") == 1 and not said.stdout
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_running_out_of_memory_is_one_line(monkeypatch):
    monkeypatch.setattr("bolt_py.elf.refusals.read_binary", lambda _: bytes(1 << 60))
    assert "out of memory" in optimize(status=1).stderr


@pytest.mark.parametrize("target", ["closed pipe", "/dev/full"])
def test_unwritable_standard_output(target):
    if target == "closed pipe":
        reading, writing = os.pipe()
        os.close(reading)
    else:
        writing = os.open(target, os.O_WRONLY)
    command = [tool("merge-fdata"), "app.counts"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.returncode == 1
    assert re.fullmatch("merge-fdata: error: cannot write: .*\n", done.stderr)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_no_file(number, monkeypatch, request):
    previous = signal.signal(number, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(number, previous))
    monkeypatch.setattr("bolt_py.merging.write_fdata", lambda *_: signal.raise_signal(number))
    before = sorted(os.listdir())
    said = call("merge-fdata", "app.counts", "-o", "out", status=128 + number)
    assert number.name in said.stderr and sorted(os.listdir()) == before


@pytest.mark.parametrize("name", MAINS)
def test_help_is_short_and_its_flags_exist(name):
    text = call(name, "--help").stdout
    assert text.startswith("Examples:") and text.count("\n") < 30
    listed = set(re.findall(r"^  -([\w-]+)", text, re.MULTILINE))
    assert listed and listed <= {each for flag in FLAGS for each in flag.names}
    assert re.fullmatch(rf"{name} \(bolt-py\) \d[\w.]*\n", call(name, "--version").stdout)


def test_help_imports_no_dependency():
    done = run(sys.executable, "-X", "importtime", tool("bolt"), "--help")
    assert "bolt_py.cli.bolt" in done.stderr
    assert not re.search(r"numpy|lief|capstone|keystone|rich|networkx|elftools", done.stderr)


def test_the_docs_show_the_flag_table():
    text = DOCS.read_text()
    rows = re.findall(r"^\| `-.*", text.split("## Flags\n")[1].split("\n## ")[0], re.MULTILINE)
    assert rows == [f"| {_spelled(flag)} | {flag.meaning} |" for flag in FLAGS if flag.jobs]
    unused = text.split("## Flags without effect\n")[1].split("\n## ")[0].split("\n\n")[1]
    assert unused.split() == ", ".join(_spelled(flag) for flag in FLAGS if not flag.jobs).split()
    assert all(f"\n| {code} |" in text for code in (0, 1, *EXIT_CODES.values()))


def _spelled(flag):
    return ", ".join(f"`-{name} {flag.placeholder}`".replace(" `", "`") for name in flag.names)


def test_flags_without_effect_are_named_in_one_line():
    said = optimize("-icf=safe", "-split-eh", "-ba", "-jump-tables", "move")
    notes = [line for line in said.stderr.splitlines() if "note" in line]
    assert notes == ["bolt: note: accepted without effect: -icf -ba -jump-tables"]


def test_summary_and_json_agree():
    said = optimize("-stats-json=stats", "-skip-funcs=step,none", "-dyno-stats")
    stats = json.loads(Path("stats").read_text())
    assert f"moved            {stats['functions_moved']} functions" in said.stdout
    assert f"{stats['before']['taken']:,} -> {stats['after']['taken']:,}" in said.stdout
    assert re.search(r"\d%  step: -skip-funcs names it", said.stdout)
    assert "taken conditional branches" in said.stdout and "estimated" not in said.stdout
    assert stats["output_size"] == Path("out").stat().st_size


@pytest.mark.parametrize(
    ("flag", "moved"), [("-funcs-file", {"step", "rare"}), ("-skip-funcs-file", {"main"})]
)
def test_lists_of_functions_as_editors_save_them(flag, moved):
    Path("names").write_bytes(b"\xef\xbb\xbfstep\r\n\r\n ra.e")
    optimize(flag, "names")
    before, after = symbols("app"), symbols("out")
    assert {name for name in ("main", "step", "rare") if before[name] != after[name]} == moved


def test_quiet_and_verbose():
    assert optimize("-q", "-icf", "-update-debug-sections") == ("", "")
    said = optimize("-v")
    assert "bolt: Optimizing: done in" in said.stderr and "printf@PLT" in said.stdout


def test_an_output_on_stdout_has_it_alone():
    done = run(tool("bolt"), "app", "-data=app.counts", "-o=out", "-stats-json=/dev/stdout")
    assert json.loads(done.stdout)["functions_moved"] and "taken branches" in done.stderr


def test_layout_flags_reach_the_engine():
    def layout(*flags):
        text = optimize("-q", "-print-cfg", "-print-only=main", *flags).stdout
        assert text.startswith("main at") and "step at" not in text and "5,000" in text
        return [int(each) for each in re.findall(r"B(\d+)", re.search("new order.*", text)[0])]

    plain = layout("-reorder-blocks=none", "-split-functions=0")
    assert plain == sorted(plain) and len(layout()) < len(plain)


def test_check():
    optimize()
    assert "out matches app" in call("bolt", "app", "-check", "out").stdout
    data = bytearray(Path("out").read_bytes())
    data[symbols("app")["_init"]] ^= 1
    Path("out").write_bytes(data)
    call("bolt", "app", "-check", "out", status=4)


def test_names_stay_text():
    name = '../a"\x1b[2J\\'
    run(tool("objcopy"), f"--redefine-sym=step={name}", "app")
    said = optimize("-print-cfg", "-dump-dot-all", "-print-only=.*J.*")
    assert "\x1b" not in said.stdout and r'../a"\x1b[2J\ at' in said.stdout
    (dot,) = Path().glob("*.dot")
    assert r'label="../a\"\\x1b[2J\\";' in dot.read_text() and "B0 -> B1" in dot.read_text()


def test_merge_fdata_adds_up_on_stdout():
    said = call("merge-fdata", "app.counts", "app.counts")
    assert entries(said.stdout, "step") == 10000 and "merged 2 files" in said.stderr


def test_samples_without_branches_are_marked_as_estimates():
    Path("samples").write_text(f"S {symbols('app')['step']:x} 9000\n")
    said = call("perf2bolt", "app", "-pa", "-nl", "-p=samples", "-p=samples", "-o=app.fdata")
    assert "no_lbr" in said.stdout and "step 0 18000" in Path("app.fdata").read_text()
    said = call("bolt", "app", "-data=app.fdata", "-o=out")
    assert re.search(r"taken branches .*\(estimated\)", said.stdout)


def test_sample_profile_summary_explains_wrapped_offsets():
    said = call("perf2bolt", "app", "-p=app.counts", "--profile-format=llvm-sample", "-o=app.prof")
    assert re.search(r"wrapped offsets +[\d.]+% .*\n.*line 0", said.stdout)
    assert re.search(r"^step:\d+:5000$", Path("app.prof").read_text(), re.MULTILINE)


def test_a_log_mentions_only_long_phases(monkeypatch):
    log = progress.Log()

    def lines(phase, times):
        monkeypatch.setattr(progress, "monotonic", iter(times).__next__)
        return [line for done in range(5) if (line := log.update(phase, done, 4, False))]

    assert lines("Short", [0, 0, 1, 1, 2]) == []
    assert lines("Long", [2, 3, 8, 9, 12]) == ["Long: 50%", "Long: done in 10.0 s"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_bars(no_color, monkeypatch):
    monkeypatch.setattr(progress, "BAR_DELAY", 0)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    reading, writing = pty.openpty()
    with open(writing, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        assert MAINS["merge-fdata"](["app.counts", "app.counts", "-o=out", "-icf"]) == 0
    shown = b""
    with open(reading, "rb", buffering=0) as screen, suppress(OSError):  # The end is an error.
        while more := screen.read(4096):
            shown += more
    assert b"Merging" in shown and b"\x1b[?25h" in shown  # The cursor is back.
    assert bool(re.search(rb"\x1b\[[\d;]+m", shown)) != bool(no_color)


def test_the_commands_give_what_the_api_gives():
    optimize()
    bolt_py.optimize("app", "app.counts", "direct")
    assert Path("out").read_bytes() == Path("direct").read_bytes()
