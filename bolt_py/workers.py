"""Running a function over batches in forked processes, with the results in order."""

import ctypes
import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any, TypeVar

from bolt_py.errors import BoltError

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]
"""Told a phase's name, how much of it is done, and its total."""

BATCH_BYTES = 1 << 17
MAX_DEFAULT_WORKERS = 16
PR_SET_PDEATHSIG = 1

_inherited: Any = None  # Set in each worker: its function and all batches.


@dataclass(frozen=True)
class Workers:
    count: int | None = None  # None: one for each processor.
    progress: Progress | None = None

    def report(self, phase: str, done: int, total: int) -> None:
        if self.progress:
            self.progress(phase, done, total)

    def within(self, name: str) -> Progress:
        """For the phases of one file among several."""
        return lambda phase, done, total: self.report(f"{name}: {phase}", done, total)

    def map(
        self,
        phase: str,
        function: Callable[[list[Item]], Result],
        items: Sequence[Item],
        sizes: Sequence[int],
    ) -> Iterator[Result]:
        """Call `function` on batches of items. The batches depend on `sizes` alone."""
        batches = _make_batches(items, sizes)
        count = self.count or min(len(os.sched_getaffinity(0)), MAX_DEFAULT_WORKERS)
        count = min(count, len(batches) // 2)
        if multiprocessing.current_process().daemon:  # It may have no children.
            count = 1
        self.report(phase, 0, len(batches))
        results = _in_pool(function, batches, count) if count > 1 else map(function, batches)
        for done, result in enumerate(results, 1):
            self.report(phase, done, len(batches))
            yield result


def release_memory() -> None:
    """Between large jobs. What malloc has kept would count again in each forked worker."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(ctypes.c_size_t(0))


def prctl(option: int, value: int | bytes) -> None:
    argument = ctypes.c_ulong(value) if isinstance(value, int) else value
    ctypes.CDLL(None).prctl(option, argument, *[ctypes.c_ulong(0)] * 3)


def signal_at_parents_death(number: int, parent: int) -> None:
    """To be called in a forked process. The kernel sends the signal however the parent ends."""
    prctl(PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)


def _make_batches(items: Sequence[Item], sizes: Sequence[int]) -> list[list[Item]]:
    batches: list[list[Item]] = []
    room = 0
    for item, size in zip(items, sizes):
        if room <= 0:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(item)
        room -= size
    return batches


def _in_pool(
    function: Callable[[list[Item]], Result], batches: list[list[Item]], count: int
) -> Iterator[Result]:
    pool = ProcessPoolExecutor(
        count, multiprocessing.get_context("fork"), _start, (os.getpid(), function, batches)
    )
    try:
        yield from pool.map(_run, range(len(batches)))
    except BrokenProcessPool as error:
        raise BoltError("a worker process was killed; is the machine out of memory?") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(parent: int, *inherited: Any) -> None:
    global _inherited
    _inherited = inherited
    signal_at_parents_death(signal.SIGKILL, parent)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # The parent's handlers are not for us.
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the pool.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # Collecting the parent's objects would copy their pages.
    gc.set_threshold(500_000)


def _run(index: int) -> Any:
    function, batches = _inherited
    return function(batches[index])
