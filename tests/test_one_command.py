"""`bolt app -o app.bolt -- COMMAND`, with a private mount and with the fallback for it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from commands import PROGRAM, call, entries
from toolchain import build, run, symbols, tool

import bolt_py
from bolt_py.application import speedup
from bolt_py.cli.summaries import describe_measurement

pytestmark = pytest.mark.usefixtures("workplace")
HELPER = "int helper(int x) { return x + 1; }"
LIBRARY = """
int helper(int);
int work(int n) { int sum = 0; while (n--) sum += helper(n); return sum; }
"""
LOADER = "int work(int); int main(void) { return work(10) != 55; }"
FINDS_ITS_FILES = """
#include <libgen.h>
#include <string.h>
#include <unistd.h>
int helper(int);
int main(int argc, char **argv) {
    char path[4096] = "";
    if (readlink("/proc/self/exe", path, 4000) < 0 || strcmp(strrchr(argv[0], '/'), "/app"))
        return 1;
    return access(strcat(dirname(path), "/../data"), R_OK) || strcmp(argv[1], "$a *") || helper(-1);
}
"""


@pytest.fixture
def app():
    return build(PROGRAM, Path("app"))


@pytest.fixture(params=["mount", "fallback"])
def way(request):
    request.getfixturevalue(request.param)
    return request.param


def train(binary, *command, flags=(), status=0):
    before = Path(binary).read_bytes(), Path(binary).stat().st_ino
    words = [binary, "-o", "out", "-save-profile", "saved", *flags, "--", *command]
    said = call("bolt", *words, status=status)
    assert (Path(binary).read_bytes(), Path(binary).stat().st_ino) == before
    return said


def calls(function):
    return entries(Path("saved").read_text(), function)


@pytest.mark.parametrize(
    "command", [["{}"], ["app"], ["env", "./app"], ["env", "X={}", "sh", "-c", '"$X" "$0"']]
)
def test_optimizes(app, way, command):
    said = train(app, *command, "3000")
    assert ("no private mounts" in said.stderr) == (way == "fallback")
    assert calls("step") == 3000 and run("./out").stdout == run("./app").stdout
    assert symbols("out")["step"] != symbols(app)["step"]


def test_finds_libraries_and_data_as_the_original_does(way):
    Path("bin").mkdir()
    Path("data").touch()
    build(HELPER, Path("libhelper.so"), "-shared", "-fPIC")
    build(FINDS_ITS_FILES, Path("bin/app"), "-L.", "-lhelper", "-Wl,-rpath,$ORIGIN/..")
    train("bin/app", "{}", "$a *")
    assert calls("main") == 1


def test_shared_library(way):
    Path("lib").mkdir()
    build(HELPER, Path("lib/libhelper.so"), "-shared", "-fPIC")
    flags = ["-shared", "-fPIC", "-Llib", "-lhelper", "-Wl,-rpath,$ORIGIN,-soname,libwork.so.1"]
    library = build(LIBRARY, Path("lib/libwork.so.1.0"), *flags)
    Path("lib/libwork.so.1").symlink_to(library.name)
    build(LOADER, Path("loader"), library, "-Wl,-rpath,$ORIGIN/lib")
    train(library, "./loader")
    assert calls("work") == 1
    shutil.move("out", library)
    run("./loader")


def test_make_check_runs_it_and_rebuilds_nothing(app, mount):
    Path("Makefile").write_text(
        'check: stamp\n\t./app 1000\n\tcd / && "$$OLDPWD"/app 500\nstamp: app\n\tfalse\n'
    )
    Path("stamp").touch()
    train(app, tool("make"), "check")
    assert calls("step") == 1500


def test_a_script_finds_it_through_path(app, way, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    train(app, "sh", "-c", "app 70")
    assert calls("step") == 70


def test_the_fallback_says_what_it_cannot_reach(app, fallback):
    said = train(app, "sh", "-c", "./app 5", status=5)
    assert "never ran app" in said.stderr and "still used the original" in said.stderr


def test_the_command_gets_the_users_environment(app, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    train(app, "sh", "-c", '"$0" && env > seen', "{}")
    assert "OPENBLAS_NUM_THREADS" not in Path("seen").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["{}", "10", "3"], "exited with status 3"),
        (["sh", "-c", "kill -9 $$"], "signal 9"),
        (["true"], "never ran app"),
        (["no such program"], "cannot run 'no such program'"),
    ],
)
def test_failed_training_writes_nothing(app, command, message):
    assert message in train(app, *command, status=5).stderr
    assert sorted(os.listdir()) == ["app", "app.c"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_input_outlives_a_signal_during_training(app, number):
    before = app.read_bytes()
    command = [tool("bolt"), app, "-o", "out", "--", "sh", "-c", '"$0" && read line', "{}"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() and app.read_bytes() == before
        process.send_signal(number)
        status = process.wait()
        _, errors = process.communicate()
    assert app.read_bytes() == before and not Path("out").exists()
    if number == signal.SIGTERM:
        assert (status, errors.splitlines()[-1]) == (143, "bolt: error: stopped by SIGTERM")
    else:
        for scratch in Path(tempfile.tempdir).iterdir():
            shutil.rmtree(scratch)
        for sibling in Path().glob(".bolt-*"):
            sibling.unlink()


def test_measure_reports_the_spread(app, way):
    said = train(app, "{}", flags=["-measure", "-stats-json=stats"])
    measured = json.loads(Path("stats").read_text())["measured"]
    assert measured["low"] <= measured["speedup"] <= measured["high"] and measured["pairs"] >= 6
    assert "same exit status and output" in said.stdout and "95% interval" in said.stdout
    assert "too short" in said.stderr


def test_measure_sees_a_gain_and_says_when_there_is_none(app, monkeypatch):
    monkeypatch.setattr(speedup, "MAX_PAIRS", 6)
    slow = build(PROGRAM.replace("i < count", "i < count * 10"), Path("slow"))
    result = bolt_py.measure(slow, app, ["sh", "-c", '"$0" 2000000 > /dev/null', "{}"])
    assert result.low > 1.5 and "none" not in list(describe_measurement(result))[-1]
    assert "noise" in list(describe_measurement(replace(result, low=0.99)))[-1]
    assert "slower" in list(describe_measurement(replace(result, low=0.9, high=0.99)))[-1]


@pytest.mark.parametrize(
    ("change", "message"), [(("+ 2", "+ 3"), "prints something else"), ((": 0;", ": 7;"), "tus 7")]
)
def test_measure_sees_other_behaviour(app, way, change, message):
    other = build(PROGRAM.replace(*change), Path("other"))
    with pytest.raises(bolt_py.TrainingError, match=message):
        bolt_py.measure(app, other, ["{}"])


def test_measure_does_not_compare_output_that_varies(app):
    result = bolt_py.measure(app, app, ["sh", "-c", '"$0"; echo $$', "{}"])
    assert not result.output_compared and "not compared" in result.warnings[0]


def test_measure_reads_a_redirected_file_again(app):
    Path("input").write_text("42\n")
    script = """import bolt_py
print(bolt_py.measure("app", "app", ["sh", "-c", 'read n && "$0" $n', "{}"]).output_compared)"""
    with open("input") as file:
        assert run(sys.executable, "-c", script, stdin=file).stdout == "True\n"


def test_the_interval_is_the_sign_tests():
    assert [speedup.count_outside_interval(size) for size in (6, 8, 9, 20, 30)] == [0, 0, 1, 5, 9]


def test_the_report_has_the_training_runs_warnings(app, fallback):
    train(app, "{}", flags=["-report=page"])
    assert "no private mounts" in Path("page").read_text()
