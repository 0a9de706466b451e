"""Timing a command on a binary, a tree or a wheel, and on its optimized copy.

Runs in a row can differ by more than the gain, so the two take turns (AB, BA, AB, ...), each pair
gives a ratio of CPU times, and the result is the median ratio with the sign test's interval, which
assumes nothing about the noise. Runs never overlap, since the command may write files.
"""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from io import BufferedRandom
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from time import monotonic
from typing import NamedTuple

from bolt_py.application.keeper import Ending
from bolt_py.application.launch import Command, Launch, as_words
from bolt_py.application.package import Substitute
from bolt_py.application.packages import find_changed_files, open_package
from bolt_py.application.scratch import scratch_directory
from bolt_py.application.stand_in import stand_in, stand_ins
from bolt_py.application.train_package import find_used_files
from bolt_py.application.words import fill_in
from bolt_py.errors import TrainingError
from bolt_py.files import PathLike
from bolt_py.options import is_package
from bolt_py.results import MeasureResult
from bolt_py.workers import Progress, Workers

MIN_PAIRS, MAX_PAIRS = 6, 30  # Fewer than 6 give no 95% interval.
BUDGET_SECONDS = 30
SHORT_SECONDS = 0.05
STDIN = Path("/dev/stdin")


class _Run(NamedTuple):
    ending: Ending
    output_digest: bytes


def measure(
    binary: PathLike,
    optimized: PathLike,
    command: Command,
    *,
    progress: Progress | None = None,
) -> MeasureResult:
    """Run `command` 6 to 30 times on each file. Raises TrainingError if they disagree."""
    words = as_words(command)
    binary, optimized = Path(binary), Path(optimized)
    workers = Workers(progress=progress)
    with _prepare_both(binary, optimized, words, workers) as (old, new):
        before, after = _take_turns(old, new, optimized, workers)
    outputs = {run.output_digest for run in before}
    if len(outputs) == 1 and {run.output_digest for run in after} != outputs:
        raise TrainingError(f"the command prints something else with {optimized}; do not use it")
    old_times, new_times = ([run.ending.cpu_seconds for run in runs] for runs in (before, after))
    ratios = sorted(old / max(new, 1e-6) for old, new in zip(old_times, new_times))
    doubts = {
        "the command's output differs from run to run, so it was not compared": len(outputs) > 1,
        "the command is too short to time well": median(old_times) < SHORT_SECONDS,
        "a pipe cannot be read again, so the timed runs had no standard input": STDIN.is_fifo(),
    }
    outside = count_outside_interval(len(ratios))
    return MeasureResult(
        speedup=median(ratios),
        low=ratios[outside],
        high=ratios[-1 - outside],
        pairs=len(ratios),
        seconds_before=median(old_times),
        seconds_after=median(new_times),
        output_compared=len(outputs) == 1,
        warnings=tuple(text for text, applies in doubts.items() if applies)
        + after[-1].ending.warnings,
    )


def count_outside_interval(size: int) -> int:
    """How many values at each end of a sorted sample lie outside its median's 95% interval."""
    outside = 0
    while 2 * sum(math.comb(size, below) for below in range(outside + 2)) <= 0.05 * 2**size:
        outside += 1
    return outside


@contextmanager
def _prepare_both(
    original: Path, optimized: Path, command: Sequence[str], workers: Workers
) -> Iterator[list[Launch]]:
    """The original gets stand-ins too, so that both pay the same for them."""
    with ExitStack() as stack:
        if not is_package(original):
            files = (original, optimized)
            yield [stack.enter_context(stand_in(original, file, command)) for file in files]
            return
        scratch, words = stack.enter_context(scratch_directory()), fill_in(command, original)
        old, new = open_package(original, scratch), open_package(optimized, scratch)
        changed = find_changed_files(old, new)
        with _unattended(Launch(words)) as (launch, _):
            usage, places = find_used_files(old, launch, workers)
        if usage.ending.status:
            raise TrainingError(f"in a timed run with the original, the command {usage.ending}")
        if not (used := [name for name in changed if name in places]):
            raise TrainingError(f"the command runs no file that is optimized in {optimized}")
        sides = [{n: Substitute(side.files[n], places[n]) for n in used} for side in (old, new)]
        yield [stack.enter_context(stand_ins(old, s, words, usage.changed_root)) for s in sides]


def _take_turns(
    old: Launch, new: Launch, optimized: Path, workers: Workers
) -> tuple[list[_Run], list[_Run]]:
    before: list[_Run] = []
    after: list[_Run] = []
    turns = [(old, before, "the original"), (new, after, str(optimized))]
    start, pairs = monotonic(), MIN_PAIRS
    while len(before) < pairs:
        workers.report("Measuring", len(before), pairs)
        for launch, runs, name in turns:
            runs.append(_run(launch))
            if runs[-1].ending.status:
                raise TrainingError(f"in a timed run with {name}, the command {runs[-1].ending}")
        turns.reverse()
        if len(before) == 1:  # The number of runs must not depend on how they come out.
            pairs = max(MIN_PAIRS, min(MAX_PAIRS, int(BUDGET_SECONDS / (monotonic() - start))))
    workers.report("Measuring", pairs, pairs)
    return before, after


def _run(launch: Launch) -> _Run:
    with _unattended(launch) as (silent, stdout):
        ending = silent.run()
        stdout.seek(0)
        return _Run(ending, hashlib.file_digest(stdout, "sha256").digest())


@contextmanager
def _unattended(launch: Launch) -> Iterator[tuple[Launch, BufferedRandom]]:
    """Also gives its standard output. If standard input is a file, it is read from the start."""
    with (
        open(STDIN if STDIN.is_file() else os.devnull, "rb") as stdin,
        TemporaryFile() as stdout,
        open(os.devnull, "wb") as stderr,
    ):
        yield replace(launch, streams=(stdin, stdout, stderr)), stdout
