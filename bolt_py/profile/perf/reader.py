"""From a perf.data file to the counts of one binary. See docs/formats.md."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bolt_py.profile.model import Recording, Target
from bolt_py.profile.perf.file import PerfFile, is_perf_data, open_perf_file
from bolt_py.profile.perf.findings import finish_recording
from bolt_py.profile.perf.maps import AddressSpaces
from bolt_py.profile.perf.records import Chunk
from bolt_py.profile.perf.samples import decode_samples
from bolt_py.profile.perf.tally import Tally

__all__ = ["is_perf_data", "read_perf_data"]

# A pipe cannot be read twice, so its samples wait this many bytes for mappings that come late.
PIPE_LOOKAHEAD = 1 << 26

Progress = Callable[[int, int], None]


def read_perf_data(
    path: Path,
    target: Target,
    *,
    basic_events: bool = False,
    ignore_build_id: bool = False,
    pid: int | None = None,
    max_samples: int | None = None,
    progress: Progress | None = None,
) -> Recording:
    """Count the samples of `target`: their branch stacks, or else their addresses.

    `basic_events` uses the addresses even where there are stacks. `max_samples` counts the
    samples of all processes, in file order. `progress` gets the work done and its total; the
    total is 0 for a pipe.
    """
    _keep_freed_memory()
    with open_perf_file(path) as file:
        spaces = AddressSpaces(file.build_ids, target, ignore_build_id)
        tally = Tally(spaces, basic_events, pid)
        for chunk in _chunks_after_their_mappings(file, spaces, progress or (lambda *_: None)):
            offsets = chunk.samples
            if max_samples is not None:
                offsets = offsets[: max(0, max_samples - tally.samples)]
            tally.samples += len(offsets)
            for samples in decode_samples(chunk, offsets, file.events):
                tally.add(samples)
            if max_samples is not None and tally.samples >= max_samples:
                break
    return finish_recording(path, tally, file)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each chunk's arrays to the kernel, only to fault them in again.

    It raises its thresholds for that to the largest block freed so far, up to 32 MiB; see
    M_MMAP_THRESHOLD in mallopt(3). The block is never touched. This saves a third of the time.
    """
    np.empty(30 << 20, np.uint8)


def _chunks_after_their_mappings(
    file: PerfFile, spaces: AddressSpaces, progress: Progress
) -> Iterator[Chunk]:
    """Each chunk, once `spaces` has the process records that can be earlier than its samples."""
    if file.seekable:
        for chunk in file.chunks():
            spaces.queue_records(chunk, file.events)
            progress(file.offset, 2 * file.size)
        for chunk in file.chunks():
            yield chunk
            progress(file.size + file.offset, 2 * file.size)
        progress(2 * file.size, 2 * file.size)
        return
    waiting: deque[Chunk] = deque()
    for chunk in file.chunks():
        spaces.queue_records(chunk, file.events)
        waiting.append(chunk)
        while chunk.position - waiting[0].position > PIPE_LOOKAHEAD:
            yield waiting.popleft()
        progress(file.offset, 0)
    yield from waiting
