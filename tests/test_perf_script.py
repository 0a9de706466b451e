"""The text of `perf script`. test_contexts.py compares real text with its perf.data."""

import os
import random
import threading
from dataclasses import replace

import pytest

from bolt_py.errors import BadInputError
from bolt_py.profile.model import EXTERNAL, Target
from bolt_py.profile.perf import script
from bolt_py.profile.perf.reader import read_perf_data

APP = Target("my app", b"\xab\xcd", True, ((0x1000, 0x1000, 0x3000),))
MAPPINGS = """\
# ========
PERF_RECORD_MMAP -1/0: [0xffffffff81000000(0x13fbb20) @ 0xffffffff81000000]: x [kernel.kallsyms]
PERF_RECORD_COMM exec: app:7/7
PERF_RECORD_MMAP2 7/7: [0x501000(0x3000) @ 0x1000 <abcd>]: r-xp /bin/my app
PERF_RECORD_MMAP2 7/7: [0x901000(0x1000) @ 0x1000 fe:00 12 0]: r-xp /lib/libc.so.6
"""
STACK = (
    " 0x501120/0x502000/M/-/-/0/  0x501110/0x503000/P/-/-/1/COND/SPEC_WRONG_PATH "
    " 0x501010/0x501100/P/-/-/7/CALL/NON_SPEC_CORRECT_PATH \n"
)
PLAIN = MAPPINGS + f"           502004{STACK}           502008\n2\n           502004{STACK}"


def chain(*frames):
    return "\n" + "".join(f"\t{frame:16x}\n" for frame in frames)


def chained(bias=0x500000, library=0x900000):
    full = chain(2**64 - 9, bias + 0x2004, bias + 0x3005, library + 0x1500) + STACK
    without_entries = chain(bias + 0x3100, bias + 0x3005) + "\n"
    return MAPPINGS + full + without_entries + full + full + without_entries


@pytest.fixture
def read(tmp_path):
    def read(text, target=APP, **options):
        (tmp_path / "text").write_bytes(text.encode())
        return read_perf_data(tmp_path / "text", target, **options)

    return read


def assert_hits(recording, count=3):
    assert recording.branches.tolist() == [
        [0x1010, 0x1100, count, 0],
        [0x1120, 0x2000, count, count],
    ]
    assert recording.traces.tolist() == [[0x1010, 0x1100, 0x1120, count]]


def blank_lines_at_random(text):
    rng = random.Random(1)
    return "".join(line + rng.choice(["", "", "\n", " \n\n"]) for line in text.splitlines(True))


SAVED = {
    "clean": str,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "double spacing": lambda text: text.replace("\n", "\n\n"),
    "blank lines": blank_lines_at_random,
    "trimmed": lambda text: text.replace(" \n", "\n").rstrip(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_samples_without_chains(read, saved):
    recording = read(SAVED[saved](PLAIN))
    assert_hits(recording)
    assert (recording.samples, recording.entries, recording.empty_stacks) == (4, 6, 1)
    assert read(SAVED[saved](PLAIN), basic_events=True).ips.tolist() == [[0x2004, 3], [0x2008, 1]]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("text", [chained(), chained(0, 0)], ids=["addresses", "offsets"])
def test_samples_with_chains(read, saved, text):
    batches = []
    assert_hits(read(SAVED[saved](text), on_chains=batches.append))
    (batch,) = batches
    whole = batch.only(batch.depths > 0)
    # Codes count from 1. An offset that fits the library too is a guess.
    last = (0x501, True) if "901500" not in text else (0, False)
    frames = list(zip(whole.frames.tolist(), whole.guessed.tolist()))
    assert frames == [(0x1005, False), (0x2006, False), last] * 3


def test_small_batches_and_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "BATCH_SIZE", 2)
    os.mkfifo(fifo := tmp_path / "fifo")
    threading.Thread(target=fifo.write_text, args=[chained()], daemon=True).start()
    assert_hits(read_perf_data(fifo, APP))


def test_other_fields_and_options(read):
    assert_hits(read(MAPPINGS + STACK * 3))
    with_pids = "".join(f"    7 {line}\n" for line in PLAIN.replace("2\n ", " ").splitlines()[1:])
    assert_hits(read(with_pids), 2)
    assert_hits(read(PLAIN, max_samples=3), 2)
    assert_hits(read(PLAIN, pid=7))
    timer = read(MAPPINGS + "           502004\n           901000\n")
    assert (timer.ips.tolist(), timer.warnings) == ([[EXTERNAL, 1], [0x2004, 1]], [])
    fixed = replace(APP, is_position_independent=False)
    assert_hits(read(STACK.replace("0x50", "0x") * 3, fixed))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("0x502000/M", "0x50g000/M"), "text:6: '0x501120/0x50g000.* not a branch"),
        (PLAIN.replace("502008", "5020?8"), "text:7: '5020.8' is not a line of `perf script"),
        (PLAIN.replace("502008", "502008 main"), "text:7: 'main' is not a field of `perf script"),
        (PLAIN.replace("(0x3000)", "(0x30"), "text:4: .* is a damaged mapping"),
        (PLAIN.replace("\n2\n", f"\n{10**30}\n"), "text:8: .* is not a count"),
        (PLAIN[:-50], "text:9: '0x5.* not a branch entry"),
        (PLAIN.replace("abcd", "abce"), "another build of my app"),
        (STACK, "--show-mmap-events"),
        (MAPPINGS + chain(0x502004, 0x503005) + "\n", "call chains and no branch stacks"),
    ],
    ids=range(9),
)
def test_refusals(read, text, message):
    with pytest.raises(BadInputError, match=message):
        read(text)


def test_a_pid_that_the_text_lacks_is_named(read):
    with pytest.raises(BadInputError, match="no mapping of pid 8"):
        read(PLAIN, pid=8)
