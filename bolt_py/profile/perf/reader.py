"""From a perf.data file, or its text, to the counts of one binary. See docs/formats.md."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bolt_py.files import open_input
from bolt_py.profile.model import Recording, Target
from bolt_py.profile.perf.file import PerfFile, open_perf_file
from bolt_py.profile.perf.findings import finish_recording
from bolt_py.profile.perf.maps import AddressSpaces
from bolt_py.profile.perf.records import Chunk
from bolt_py.profile.perf.samples import decode_samples
from bolt_py.profile.perf.script import ScriptReader, is_perf_script
from bolt_py.profile.perf.stacks import ChainReceiver
from bolt_py.profile.perf.tally import Tally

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
    on_chains: ChainReceiver | None = None,
) -> Recording:
    """Count the samples of `target`: their branch stacks, or else their addresses.

    `basic_events` uses the addresses even where there are stacks. `max_samples` counts the
    samples of all processes, in file order. `progress` gets the work done and its total; the
    total is 0 for a pipe. `on_chains` gets the samples too, which must then have call chains.
    """
    _keep_freed_memory()
    progress = progress or (lambda *_: None)
    with nullcontext() if path.is_dir() else open_input(path) as stream:
        if isinstance(stream, BufferedReader) and is_perf_script(stream.peek()):
            tally = Tally(AddressSpaces({}, target, ignore_build_id), basic_events, None, on_chains)
            _read_text(ScriptReader(path, tally.spaces, pid, max_samples), stream, tally, progress)
            return finish_recording(path, tally, None)
        with open_perf_file(path, stream) as file:
            spaces = AddressSpaces(file.build_ids, target, ignore_build_id)
            tally = Tally(spaces, basic_events, pid, on_chains)
            _read_records(file, tally, max_samples, progress)
    return finish_recording(path, tally, file)


def _read_text(text: ScriptReader, stream: BinaryIO, tally: Tally, progress: Progress) -> None:
    size = os.fstat(stream.fileno()).st_size
    for samples in text.batches(stream):
        tally.samples += samples.count(samples.depths >= 0)
        tally.add(samples)
        progress(size if stream.closed else stream.tell() if size else tally.samples, size)


def _read_records(file: PerfFile, tally: Tally, limit: int | None, progress: Progress) -> None:
    for chunk in _chunks_after_their_mappings(file, tally.spaces, progress):
        offsets = chunk.samples
        if limit is not None:
            offsets = offsets[: max(0, limit - tally.samples)]
        tally.samples += len(offsets)
        for samples in decode_samples(chunk, offsets, file.events):
            tally.add(samples)
        if limit is not None and tally.samples >= limit:
            break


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
