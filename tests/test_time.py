"""Where a command's time goes, what the summary makes of it, and servers."""

import json
import os
import re
import shlex
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from applications import build_tree
from commands import PROGRAM, call, entries
from toolchain import build, run, tool, train

import bolt_py
from bolt_py.application import sampler, speedup
from bolt_py.report.advice import explain_no_gain

pytestmark = pytest.mark.usefixtures("workplace")
# Spends as long in a thread, in code of its own making, and in a child's system calls.
MIXED = r"""
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
static char buffer[1 << 20];
static void own(void) { for (volatile int i = 0; i < 300000; i++); }
static void kernel(void) { int f = open("/dev/zero", 0); read(f, buffer, 1 << 20); close(f); }
static void *repeat(void *step) {
    struct timespec start, now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    do ((void (*)(void))step)(), clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    while ((now.tv_sec - start.tv_sec) * 1e9 + now.tv_nsec - start.tv_nsec < 15e7);
}
int main(void) {
    void *made = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(made, "\xb9\0\0\x10\0\xff\xc9\x75\xfc\xc3", 10);
    pthread_t thread;
    pthread_create(&thread, 0, repeat, own), pthread_join(thread, 0);
    repeat(kernel);
    if (fork()) wait(0); else repeat(made);
}
"""
# Functions with neither a size nor an FDE, which take all the time.
UNBOUNDED = """.globl step{0}; .type step{0}, @function; .p2align 5; step{0}: mov $3000, %ecx
1: lea 1(%rdi,%rdi,4), %rdi; dec %ecx; jnz 1b; jmp step{1}
"""
LAST_STEP = 'step300: mov %rdi, %rax; ret; .section .note.GNU-stack, "", @progbits\n'
CALLS_STEPS = """
long step0(long);
int main(void) { long x = 0; for (int i = 0; i < 100; i++) x = step0(x); return x == 1; }
"""


@pytest.mark.parametrize("sees_kernel", [True, False])
def test_the_kernel_and_jit_code_are_apart(sees_kernel, monkeypatch):
    monkeypatch.setattr(
        sampler, "FLAGS", sampler.FLAGS | sampler.EXCLUDE_KERNEL * (not sees_kernel)
    )
    monkeypatch.setattr(sampler, "BUFFER_BYTES", 1 << 14)  # So that it wraps around.
    time = bolt_py.find_hot_files([str(build(MIXED, Path("mixed")).absolute())])
    assert Path(time.files[0].path).name == "mixed"
    assert time.jit_share == pytest.approx(time.files[0].share, abs=0.2) and time.jit_share > 0.15
    assert not sees_kernel or time.kernel_share == pytest.approx(1 / 3, abs=0.2)


def test_a_new_mapping_replaces_what_it_overlaps():
    space = []
    for start, end, name in [(0, 10, "a"), (20, 30, "b"), (5, 25, "c"), (7, 8, "d"), (30, 31, "e")]:
        sampler._insert(space, sampler._Mapping(start, end, 0, name))
    assert " ".join(f"{m.samples}{m.start}-{m.end}" for m in space) == (
        "a0-5 c5-7 d7-8 c8-25 b25-30 e30-31"
    )


def test_the_printed_command_optimizes_the_hot_files(system):
    build_tree(Path("install"))
    said = call("bolt", "--", "install/bin/app", "60000000", "60000000")
    assert os.listdir() == ["install"] and "libunused" not in said.stdout
    assert "libwork.so.1.0" in said.stdout and "the kernel" in said.stdout
    assert ("refuses perf_event_open" in said.stdout) == (system == "container")
    words = shlex.split(said.stdout.splitlines()[-1])
    assert words[:5] == ["bolt", "install", "-o", "install.bolt", "--"]
    call(*words[:-2], "9", "9")


def test_a_shell_reads_the_printed_words_back():
    words = ["plain", "a b", "two\nlines, it's \\ caf\xe9", os.fsdecode(b"\xff\x1b")]
    said = call("bolt", "--", build(PROGRAM, Path("app")).absolute(), 90000000, 0, *words)
    run("bash", "-c", f"printf '%s\\0' {said.stdout.splitlines()[-1]} > words")
    assert Path("words").read_bytes().split(b"\0")[-5:-1] == list(map(os.fsencode, words))


def test_a_driver_learns_that_its_libraries_have_the_time():
    build_tree(Path("install"))
    said = call("bolt", "install/bin/app", "-o=out", "-report=page", "--", "{}", 20000000, 9000000)
    assert re.search(r"share of time .*\n.*%.*libwork.so.1.0\n.*%.*libplugin.so", said.stdout)
    assert "no gain: the time goes elsewhere" in said.stdout
    assert "Time also goes to libwork.so.1.0" in Path("page").read_text()


def test_reasons_to_expect_no_gain():
    result = bolt_py.train_and_optimize(build(PROGRAM, Path("app")), ["{}", "9000000"], "out")
    assert result.time.input_share > 0.5 and "small loops" in explain_no_gain(result)[0]
    large = replace(result, footprint_before=bolt_py.Footprint(cache_lines=9000, pages=900))
    for old, new, is_laid_out in [(450, 400, False), (200, 100, False), (150, 120, True)]:
        before, after = (
            replace(result.before, conditional=1000, taken_conditional=n) for n in (old, new)
        )
        reasons = explain_no_gain(replace(large, before=before, after=after))
        assert ["PGO" in reason for reason in reasons] == [True] * is_laid_out


@pytest.mark.parametrize("way", ["training", "counters", "fdata"])
def test_code_without_counters_is_never_hidden(way):
    Path("steps.s").write_text("".join(UNBOUNDED.format(n, n + 1) for n in range(300)) + LAST_STEP)
    app = build(CALLS_STEPS, Path("app"), "steps.s")
    if way == "training":
        said = call("bolt", app, "-o=out", "-stats-json=stats", "--", "{}")
        assert json.loads(Path("stats").read_text())["uncounted_time"] > 0.9
        assert "no gain: the time is in code that could not be counted" in said.stdout
    else:
        call("merge-fdata", train(app.absolute()).rename("counters"), "-o=fdata")
        said = call("bolt", app, "-o=out", "-data", way)
    assert (
        re.search(r"not counted +9\d\.\d% of the code", said.stdout) and "100.0%" not in said.stdout
    )


def test_measure_counts_a_daemons_time(monkeypatch):
    monkeypatch.setattr(speedup, "MAX_PAIRS", 6)
    slow = build(PROGRAM.replace("i < count", "i < count * 20"), Path("slow"))
    os.mkfifo("done")
    script = """setsid -f sh -c '"$0" 2000000 > /dev/null; echo > done' "$0"; read line < done"""
    assert bolt_py.measure(slow, build(PROGRAM, Path("app")), ["sh", "-c", script, "{}"]).low > 1.5


@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
@pytest.mark.parametrize("kind", ["file", "tree"])
def test_a_command_may_become_another_user(system, kind, request):
    place = Path(tempfile.mkdtemp(dir="/tmp"))
    request.addfinalizer(lambda: shutil.rmtree(place))
    place.chmod(0o755)
    app = build(PROGRAM, place / "app")
    shutil.chown(app, "nobody")
    app.chmod(0o700)
    command = [tool("runuser"), "-u", "nobody", "--", app, 777]
    call("bolt", app if kind == "file" else place, "-o=out", "-save-profile=saved", "--", *command)
    if kind == "tree":
        assert Path("out/app").owner() == "nobody"
        shutil.unpack_archive("saved", ".", "zip")
    assert entries(Path("saved" if kind == "file" else "app.fdata").read_text(), "step") == 777


@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
def test_no_user_outside_the_command_reaches_the_counts(mount):
    script = r"""counts=$(grep -aoE '/tmp/\.?bolt-\w+/[0-9a-f]{24}' "$0" | head -n 1) && "$0" &&
        runuser -u nobody -- test -w "$counts" &&
        nsenter -t "$1" -m runuser -u nobody -- test ! -r "$counts" """
    call("bolt", build(PROGRAM, Path("app")), "-o=out", "--", "sh", "-c", script, "{}", os.getpid())
    assert run("./out").stdout == run("./app").stdout
