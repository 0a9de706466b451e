"""From a perf.data file to the counts of one binary. See docs/formats.md."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.errors import BadInputError
from bolt_py.profile.model import Recording, Target, sum_rows
from bolt_py.profile.perf.counts import NO_TRACE, BranchCounter, CodeSpace, KeyCounter, encode
from bolt_py.profile.perf.events import BRANCH_CALL_STACK, Event
from bolt_py.profile.perf.file import PerfFile, is_perf_data, open_perf_file
from bolt_py.profile.perf.maps import USER_SPACE_END, AddressSpaces
from bolt_py.profile.perf.records import Chunk
from bolt_py.profile.perf.samples import Samples, Words, decode_samples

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
        spaces = AddressSpaces(file, target, ignore_build_id)
        tally = _Tally(target, spaces, basic_events, pid)
        for chunk in _chunks_after_their_mappings(file, spaces, progress or (lambda *_: None)):
            offsets = chunk.samples
            if max_samples is not None:
                offsets = offsets[: max(0, max_samples - tally.samples)]
            tally.samples += len(offsets)
            for samples in decode_samples(chunk, offsets, file.events):
                tally.add(samples)
            if max_samples is not None and tally.samples >= max_samples:
                break
    spaces.replay(until=2**64)
    recording = tally.recording()
    inside = recording.branches if recording.has_branches else recording.ips[:, 0] >= 0
    if not inside.any():
        raise BadInputError(f"{path}: {_why_no_samples(target, spaces, tally, ignore_build_id)}")
    notes = [*_build_id_notes(file, target, spaces, ignore_build_id), *_sample_notes(tally)]
    recording.warnings = file.warnings + [f"{path}: {note}" for note in notes]
    return recording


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
            spaces.queue_records(chunk)
            progress(file.offset, 2 * file.size)
        for chunk in file.chunks():
            yield chunk
            progress(file.size + file.offset, 2 * file.size)
        progress(2 * file.size, 2 * file.size)
        return
    waiting: deque[Chunk] = deque()
    for chunk in file.chunks():
        spaces.queue_records(chunk)
        waiting.append(chunk)
        while chunk.position - waiting[0].position > PIPE_LOOKAHEAD:
            yield waiting.popleft()
        progress(file.offset, 0)
    yield from waiting


class _Tally:
    """The counts so far. Addresses are counted too until a branch entry turns up."""

    def __init__(
        self, target: Target, spaces: AddressSpaces, basic_events: bool, pid: int | None
    ) -> None:
        self.pid = pid
        self.pid_seen = False
        self.samples = 0
        self.decoded = 0
        self.ignored = 0
        self.stacks = 0  # Samples of the binary's processes that should have a branch stack.
        self.empty_stacks = 0
        self.entries = 0
        self.events: dict[Event, None] = {}  # Those with samples in the binary's processes.
        self._spaces = spaces
        self._basic_events = basic_events
        self._codes = CodeSpace(target)
        self._ips = KeyCounter()
        self._branches = BranchCounter(self._codes)

    def add(self, samples: Samples) -> None:
        views = self._spaces.views_of(samples.pids, samples.times)
        chosen = views != 0
        if self.pid is not None:
            wanted = samples.pids == self.pid
            self.pid_seen |= bool(wanted.any())
            chosen &= wanted
        self.decoded += len(chosen)
        self.ignored += len(chosen) - int(chosen.sum())
        if not chosen.any():
            return
        self.events[samples.event] = None
        distinct, columns = np.unique(views[chosen], return_inverse=True)
        windows = self._codes.window_table([self._spaces.views[view] for view in distinct.tolist()])
        if not self.entries:
            self._ips.add(encode(samples.ips[chosen], windows[:, :, columns]))
        if samples.event.records_branches and not self._basic_events:
            depths = samples.depths[chosen]
            self.stacks += len(depths)
            self.empty_stacks += int((depths == 0).sum())
            self._add_stacks(samples.event, samples.entries(chosen), depths, windows, columns)

    def _add_stacks(
        self, event: Event, entries: list[Words], depths: Ints, windows: Words, columns: Ints
    ) -> None:
        sources, targets, flags = entries
        in_kernel = np.flatnonzero((sources | targets) >= USER_SPACE_END)
        if len(in_kernel):
            owners = np.searchsorted(depths.cumsum(), in_kernel, side="right")
            depths = depths - np.bincount(owners, minlength=len(depths))
            sources, targets, flags = (np.delete(x, in_kernel) for x in (sources, targets, flags))
        if not len(sources):
            return
        self.entries += len(sources)
        if windows.shape[2] > 1:
            windows = np.repeat(windows[:, :, columns], depths, axis=2)
        source_codes = encode(sources, windows)
        # A stack lists the newest entry first, so a trace ends at the source of the entry before.
        ends = np.append(NO_TRACE, source_codes[:-1])
        newest = (depths.cumsum() - depths)[depths > 0]
        ends[slice(None) if event.filters_branches else newest] = NO_TRACE
        self._branches.add(source_codes, encode(targets, windows), ends, flags.view(np.int64) & 1)

    def recording(self) -> Recording:
        recording = Recording(samples=self.samples, ignored=self.ignored, entries=self.entries)
        events = list(self.events)
        if self.entries:
            recording.has_branches = True
            recording.empty_stacks = self.empty_stacks
            recording.branches, recording.traces = self._branches.result()
            events = [event for event in events if event.records_branches]
        else:
            codes, counts = self._ips.result()
            recording.ips = sum_rows([np.column_stack([self._codes.addresses(codes), counts])], 1)
        recording.events = list(dict.fromkeys(f"{event.name}:" for event in events))
        return recording


def _why_no_samples(
    target: Target, spaces: AddressSpaces, tally: _Tally, ignore_build_id: bool
) -> str:
    if not tally.samples:
        return "the recording has no samples"
    if tally.pid is not None and not tally.pid_seen:
        return f"the recording has no samples of pid {tally.pid}"
    if spaces.other_builds and not ignore_build_id and tally.ignored == tally.decoded:
        return (
            f"recorded on another build of {target.name}: {_compare_builds(target, spaces)}; "
            "pass -ignore-build-id to use it anyway"
        )
    if spaces.found:
        of_pid = "" if tally.pid is None else f" of pid {tally.pid}"
        return f"{target.name} was loaded, but no sample{of_pid} fell in its code"
    if spaces.misfit:
        return (
            f"the recorded mappings of {target.name} do not fit its segments; is it another build?"
        )
    return (
        f"no recorded process had {target.name} loaded, by that name or by its build id; "
        "this is a profile of another program"
    )


def _compare_builds(target: Target, spaces: AddressSpaces) -> str:
    return f"build id {min(spaces.other_builds).hex()}, not {target.build_id.hex()}"


def _build_id_notes(
    file: PerfFile, target: Target, spaces: AddressSpaces, ignore_build_id: bool
) -> Iterator[str]:
    if spaces.other_builds:
        yield (
            f"samples of another build of {target.name} ({_compare_builds(target, spaces)}) "
            f"are {'used' if ignore_build_id else 'ignored'}"
        )
    if spaces.unchecked and not file.lost_build_ids and not ignore_build_id:
        reason = "the recording has none for it" if target.build_id else "it has none"
        yield f"{target.name} was matched by name; the build id could not be checked, as {reason}"


def _sample_notes(tally: _Tally) -> Iterator[str]:
    if unknown := tally.samples - tally.decoded:
        yield f"{unknown} samples of events that the recording does not describe were skipped"
    if not tally.entries:
        if tally.stacks:
            yield (
                f"none of the {tally.stacks} branch stacks has an entry in user space; "
                "the sampled addresses are used instead"
            )
        elif any(event.branch_type & BRANCH_CALL_STACK for event in tally.events):
            yield "--call-graph lbr records open calls, not branches; record with -j any,u"
        return
    if tally.empty_stacks:
        yield (
            f"{tally.empty_stacks} of {tally.stacks} samples "
            f"({tally.empty_stacks / tally.stacks:.1%}) have no branch entries and were skipped"
        )
    if plain := tally.decoded - tally.ignored - tally.stacks:
        yield f"{plain} samples of events without branch stacks were skipped"
    if any(event.records_branches and event.filters_branches for event in tally.events):
        yield "only some kinds of branch were recorded, so fall-throughs are unknown; use -j any,u"
