"""Instrumented programs in containers, under limits and as servers: harmless, and exact."""

import io
import os
import resource
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from toolchain import PROGRAMS, build, run, tool

import bolt_py
from bolt_py.elf.binary import read_binary
from bolt_py.profile.formats.counter_file import take_reading


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Counts in a directory of its own, so that a test can mount over it."""
    directory = tmp_path_factory.mktemp("runtime")
    program = build(PROGRAMS / "confined.c", directory / "app", "-no-pie")
    counters = directory / "profiles" / "counts"
    counters.parent.mkdir()
    bolt_py.instrument(
        program, directory / "inst", bolt_py.InstrumentOptions(counter_file=counters)
    )
    return SimpleNamespace(original=program, path=directory / "inst", counters=counters)


@pytest.fixture
def app(built):
    built.counters.unlink(missing_ok=True)
    return built


def calls(counters, **options):
    output = io.BytesIO()
    bolt_py.merge([counters], output, **options)
    lines = [line.split() for line in output.getvalue().splitlines()]
    return sum(int(words[7]) for words in lines if words[1:5:3] == [b"work", b"hot"])


def banks(counters):
    shape = take_reading(counters).shape
    return (counters.stat().st_size - shape.first_bank) // shape.bank_size


def limit_size(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_increments_become_atomic_without_writable_code(app):
    binary = read_binary(app.path)
    locks = np.frombuffer(binary.content(binary.section(".bolt.locks")), "<u4")
    start = binary.section(".bolt.text").address
    done = run(app.path, "mdwe", 600_000, start + int(locks.min()), start + int(locks.max()))
    assert (done.stdout, done.stderr) == ("1 1\n", "")
    assert calls(app.counters) == 1_800_000


def test_each_live_process_has_a_bank_on_overlayfs(app, tmp_path):
    script = """cd "$1"; mkdir layers; mount -t tmpfs none layers; cd layers; mkdir low up work
    mount -t overlay -o lowerdir=low,upperdir=up,workdir=work none "${3%/*}"
    for _ in 1 2 3; do "$2" children 10 5; done; cp "$3" ../copy"""
    run(tool("unshare"), "-rm", "sh", "-ec", script, "sh", tmp_path, app.path, app.counters)
    assert calls(tmp_path / "copy") == 150
    assert banks(tmp_path / "copy") == 7  # The parent's, five children's, and the common one.


def test_banks_of_many_processes_are_used_again(app):
    run(app.path, "children", 10, 200)
    assert banks(app.counters) == 202
    for _ in range(3):
        run(app.path, "children", 10, 100)
    assert banks(app.counters) == 202 and calls(app.counters) == 5000


def test_children_that_cannot_open_the_file_count_exactly(app):
    assert run(app.path, "no-descriptors", 600_000).stderr == ""
    assert calls(app.counters) == 2_400_000 and banks(app.counters) == 2


def test_processes_share_a_bank_when_the_file_cannot_grow(app):
    run(app.path, "serve", 0)
    limit = limit_size(app.counters.stat().st_size)
    assert run(app.path, "children", 10, 4, preexec_fn=limit).stderr == ""
    assert calls(app.counters) == 40 and banks(app.counters) == 2


def test_processes_share_a_bank_when_the_disk_fills_up(app, tmp_path):
    script = 'mount -t tmpfs -o size=300k none "${2%/*}"; "$1" children 10 9; cp "$2" "$3"'
    paths = app.path, app.counters, tmp_path / "copy"
    assert run(tool("unshare"), "-rm", "sh", "-ec", script, "sh", *paths).stderr == ""
    assert calls(tmp_path / "copy") == 90 and banks(tmp_path / "copy") < 9


@pytest.mark.parametrize("size", [0, 100, 8192])
def test_a_file_size_limit_is_reported_once(app, size):
    done = run(app.path, "children", 10, 4, preexec_fn=limit_size(size))
    assert done.stderr.count("\n") == 1 and f"no room in {app.counters}" in done.stderr
    run(app.path, "children", 10, 4)  # Finishes the file.
    assert calls(app.counters) == 40


def test_the_message_raises_no_signal(app, tmp_path):
    unread, broken = os.pipe()
    os.close(unread)
    with open(broken, "wb") as pipe, (tmp_path / "log").open("wb") as log:
        for stream in (pipe, log):
            command = [app.path, "children", "10", "2"]
            assert subprocess.run(command, stderr=stream, preexec_fn=limit_size(0)).returncode == 0


def test_a_running_server_can_be_reset(app):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([app.path, "serve", "0"], **pipes) as server:

        def request(count):
            server.stdin.write(b"%d\n" % count)
            assert server.stdout.readline() == b"done\n"

        request(5000)
        bolt_py.merge([app.counters], None, reset=True)
        request(300)
        run(app.path, "children", 10, 3)
        assert calls(app.counters) == calls(app.counters, reset=True) == 330
        size = app.counters.stat().st_size
        request(8)
        assert calls(app.counters, reset=True) == 8 and app.counters.stat().st_size == size
    assert server.returncode == 0
