"""Profiling all the files of a tree or a wheel that a command uses.

The command runs twice. The first run, on the files as they are, shows which of them it uses and
for how long. Only those that matter are instrumented, and the second run counts in all of them.
"""

import fcntl
import os
import stat
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bolt_py.application.launch import Launch
from bolt_py.application.package import Package, Substitute
from bolt_py.application.scratch import Counters, scratch_directory
from bolt_py.application.stand_in import stand_ins
from bolt_py.application.train import counting, share_of_uncounted, training_failure
from bolt_py.application.usage import Usage
from bolt_py.application.words import fill_in
from bolt_py.errors import BoltError, OutputError
from bolt_py.options import OptimizeOptions
from bolt_py.pipeline import instrument
from bolt_py.profile.formats.counter_file import read_counter_file
from bolt_py.results import TimeResult
from bolt_py.workers import Workers, release_memory

NEGLIGIBLE_TIME = 0.005  # Of the time in the application's own files.
NEGLIGIBLE_COUNTS = 0.001
DOUBT_SAMPLES = 3  # A file that gets no sample may well have deserved this many.
SELDOM_RUN = "it takes too little of the time to matter"
NO_COUNTS = "none of the code that can be counted ran"


@dataclass
class Candidate:
    """A file that ran. It has a profile, or a reason to stay as it is."""

    name: str
    share: float | None = None
    profile: Path | None = None
    profile_label: str = "the profile"  # What messages call it.
    profiled_binary: Path | None = None
    reason: str = ""
    error: BoltError | None = None
    uncounted_time: float | None = None


@dataclass
class Training:
    candidates: list[Candidate]
    time: TimeResult | None = None
    warnings: tuple[str, ...] = ()


def train_package(
    package: Package,
    command: Sequence[str],
    options: OptimizeOptions,
    counters: Counters,
    workers: Workers,
) -> Training:
    words = fill_in(command, package.path)
    with _rewinding_input() as warnings:
        usage, places = find_used_files(package, Launch(words), workers)
    if usage.ending.status:
        raise training_failure(f"{usage.ending} in its first run, with the original files")
    if not places:
        hints = [] if package.path.is_dir() else ["it must use an installed copy of this wheel"]
        raise training_failure(f"never ran a file of {package.path}", hints)
    shares = {name: usage.share_of(paths) for name, paths in places.items()}
    candidates = [Candidate(name, shares[name]) for name in sorted(places)]
    samples = {name: usage.samples_in(paths) for name, paths in places.items()}
    enough = NEGLIGIBLE_TIME * sum(each.total() for each in samples.values())
    with scratch_directory() as scratch:
        substitutes = {}
        for index, candidate in enumerate(candidates):
            name, instrumented = candidate.name, scratch / str(index)
            if samples[name].total() + DOUBT_SAMPLES < enough:
                candidate.reason = SELDOM_RUN
                continue
            file, profile = package.counted_file(name, places[name]), counters.create()
            with working_on(candidate):
                progress = workers.within(name)
                counted = instrument(
                    file, instrumented, counting(options, profile), progress=progress
                )
                candidate.uncounted_time = share_of_uncounted(file, samples[name], counted)
                candidate.profile = profile
                substitutes[name] = Substitute(instrumented, places[name])
        if substitutes:
            with stand_ins(package, substitutes, words, usage.changed_root, counters) as launch:
                workers.report("Training", 0, 1)
                ending = launch.run()
                workers.report("Training", 1, 1)
            if ending.status:
                what = f"{ending} in its second run, with instrumented files"
                raise training_failure(what, [*launch.warnings, *warnings])
            warnings += [*launch.warnings, *ending.warnings]
            if not _drop_seldom_run(candidates):
                what = f"ran no file of {package.path} in its second run"
                raise training_failure(what, warnings)
    time = usage.summarize([path for paths in places.values() for path in paths])
    return Training(candidates, time, (*usage.warnings, *warnings))


def find_used_files(
    package: Package, launch: Launch, workers: Workers
) -> tuple[Usage, dict[str, list[Path]]]:
    workers.report("Finding the files that run", 0, 1)
    usage = package.observe(launch)
    workers.report("Finding the files that run", 1, 1)
    return usage, package.locate(usage.samples)


@contextmanager
def working_on(candidate: Candidate) -> Iterator[None]:
    """A file that cannot be rewritten does not stop the others."""
    try:
        yield
    except OutputError:
        raise
    except BoltError as error:
        candidate.error, candidate.reason = type(error)(str(error)), str(error)  # No frames.
    finally:
        release_memory()


def _drop_seldom_run(candidates: list[Candidate]) -> bool:
    """Counts tell what too few samples could not. Returns whether anything was counted."""
    totals = {
        each.name: int(read_counter_file(each.profile).counters.sum())
        for each in candidates
        if each.profile and each.profile.stat().st_size
    }
    enough_counts = NEGLIGIBLE_COUNTS * sum(totals.values())
    enough_time = NEGLIGIBLE_TIME * sum(each.share or 0 for each in candidates)
    for candidate in candidates:
        total = totals.get(candidate.name, 0)
        if candidate.profile and not total:
            candidate.profile, candidate.reason = None, NO_COUNTS
        elif candidate.profile and total < enough_counts and (candidate.share or 0) <= enough_time:
            candidate.profile, candidate.reason = None, SELDOM_RUN
    return bool(totals)


@contextmanager
def _rewinding_input() -> Iterator[list[str]]:
    """Lets the second run read what the first one read. Gives warnings."""
    position, has_piped_data = None, False
    with suppress(OSError):
        if stat.S_ISFIFO(os.fstat(0).st_mode):
            waiting = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
            has_piped_data = int.from_bytes(waiting, sys.byteorder) > 0
        position = os.lseek(0, 0, os.SEEK_CUR)
    yield ["the command runs twice, and a pipe can be read once; use < FILE"] * has_piped_data
    if position is not None:
        os.lseek(0, position, os.SEEK_SET)
