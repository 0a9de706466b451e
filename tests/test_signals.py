"""No worker or training command stays behind, however `bolt` ends."""

import os
import signal
import subprocess
import sys
import time

import pytest
from commands import PROGRAM
from toolchain import build, run, tool

from bolt_py.application import keeper
from bolt_py.application.launch import Launch

WORKERS = """
import os, time
from bolt_py.workers import BATCH_BYTES, Workers
def work(_):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(60)
list(Workers(2).map("", work, range(4), [BATCH_BYTES] * 4))
"""
DAEMON = """setsid -f sh -c 'echo $$; exec sleep 60'; sh -c 'echo $$; exec sleep 60'"""


def is_running(pid):
    return keeper.read_status(pid)[:1] not in ([], [b"Z"], [b"X"])


def assert_all_end(command, end):
    """The command prints the ids of two of its processes, which must not survive `end`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as process:
        left = [int(process.stdout.readline()) for _ in range(2)]
        assert all(map(is_running, left))
        end(process.pid)
        deadline = time.monotonic() + 20
        while (left := [*filter(is_running, left)]) and time.monotonic() < deadline:
            time.sleep(0.02)
        for pid in left:
            os.kill(pid, signal.SIGKILL)
    assert not left


def test_workers_end_with_their_parent():
    assert_all_end([sys.executable, "-c", WORKERS], lambda pid: os.kill(pid, signal.SIGKILL))


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL)],
)
def test_a_training_command_ends_with_its_daemons(tmp_path, monkeypatch, send, number):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    app, output = build(PROGRAM, tmp_path / "app"), tmp_path / "out"
    command = [tool("bolt"), app, "-o", output, "--", "sh", "-c", DAEMON]
    assert_all_end(command, lambda pid: send(pid, number))
    assert not output.exists()


def test_what_a_command_leaves_running_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "LINGER_SECONDS", 0)
    monkeypatch.setattr(keeper, "GRACE_SECONDS", 0.2)
    script = """trap '' TERM; sleep 60 & echo $! > "$0" """
    ending = Launch(["sh", "-c", script, str(tmp_path / "pid")]).run()
    assert ending.status == 0 and "left processes running" in ending.warnings[0]
    assert not keeper.read_status(int((tmp_path / "pid").read_text()))


def test_the_command_gets_no_blocked_signal_and_our_process_group(tmp_path):
    with open(tmp_path / "seen", "wb") as seen:
        Launch(["cat", "/proc/self/status"], streams=(None, seen, None)).run()
    status = (tmp_path / "seen").read_text()
    assert f"SigBlk:\t{0:016}" in status and f"NSpgid:\t{os.getpgrp()}\n" in status


def test_signals_are_held_while_the_demangler_loads():
    code = """if True:
        import signal, sys
        from bolt_py.elf.demangle import demangle
        def watch(event, arguments):
            if event == "import" and arguments[0].startswith("lief"):
                print(signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, []))
        sys.addaudithook(watch)
        print(demangle("plain"), "lief" in sys.modules), demangle("_Z1fv")
    """
    first, *held = run(sys.executable, "-c", code).stdout.splitlines()
    assert first == "plain False" and set(held) == {"True"}
