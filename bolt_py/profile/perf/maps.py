"""Where the binary was loaded in each process at each time.

perf writes one CPU's buffer after another, so a sample can come before the mapping that it needs.
Process records are therefore queued and replayed by time, and each process keeps its history.
"""

import heapq
import os
import struct
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bolt_py.arrays import Ints, ints
from bolt_py.elf.constants import PAGE_SIZE
from bolt_py.errors import BadInputError
from bolt_py.profile.model import Target
from bolt_py.profile.perf.events import Events
from bolt_py.profile.perf.file import BUILD_ID_SIZE, normal_build_id
from bolt_py.profile.perf.records import (
    PROCESS_RECORDS,
    RECORD_COMM,
    RECORD_FORK,
    RECORD_MMAP2,
    Chunk,
    Record,
)
from bolt_py.profile.perf.samples import USER_SPACE_END, Words

MAX_QUEUED_RECORDS = 1 << 23
MAX_WINDOWS = 64  # Per process. Unmapping is not recorded, so the oldest ones give way.

MISC_CPU_MODE = 7
KERNEL_MODES = (1, 4)  # Host and guest.
MISC_MMAP_DATA = MISC_COMM_EXEC = MISC_FORK_EXEC = 1 << 13
MISC_MMAP_BUILD_ID = 1 << 14
PROT_EXEC = 4

_MMAP = struct.Struct("<I4xQQQ")  # pid, start, length, file offset
_FORK = struct.Struct("<II")  # pid, parent's pid
_DELETED = b" (deleted)"
# Programs that move their own text onto huge pages map such memory over it.
_ANONYMOUS = (b"//anon", b"/anon_hugepage")


class Window(NamedTuple):
    """Run-time addresses that hold code of one segment of the binary."""

    start: int
    end: int
    bias: int  # Run-time address minus link-time address.
    segment: int


View = tuple[Window, ...]  # Disjoint. Empty in a process that does not run the binary.


class Mapping(NamedTuple):
    start: int
    end: int
    file_offset: int
    path: bytes
    build_id: bytes


@dataclass(slots=True)
class _History:
    times: list[int] = field(default_factory=list)
    views: list[int] = field(default_factory=lambda: [0])  # One more: the view before any change.


class AddressSpaces:
    """`build_ids` has the ids that the recording lists for each path, and may still grow."""

    def __init__(
        self, build_ids: dict[bytes, set[bytes]], target: Target, ignore_build_id: bool
    ) -> None:
        self.target = target
        self.ignore_build_id = ignore_build_id
        self.views: list[View] = [()]
        self.found = False  # Some process had the binary mapped.
        self.unchecked = False  # It was accepted by its name alone.
        self.misfit = False  # A mapping of it covered none of its code.
        self.other_builds: set[bytes] = set()  # Ids of files that have only its name.
        self.other_names: dict[bytes, None] = {}  # Of the other mapped files, in order.
        self._build_ids = build_ids
        self._name = os.fsencode(target.name)
        self._build_id = normal_build_id(target.build_id)
        self._names = {self._name}
        self._paths_seen = 0
        self._numbers: dict[View, int] = {(): 0}
        self._histories: dict[int, _History] = {}
        # time, position, pid, and a mapping, the parent's pid for a fork, or None for an exec.
        self._queue: list[tuple[int, int, int, Mapping | int | None]] = []

    def queue_records(self, chunk: Chunk, events: Events) -> None:
        for record in chunk.records(PROCESS_RECORDS):
            body = record.body
            time = events.time_of(body) if events.timed else record.position
            change: Mapping | int | None = None
            if record.kind == RECORD_COMM:
                pid = body.integer(4, "the process id")
                if not record.misc & MISC_COMM_EXEC:
                    continue
            elif record.kind == RECORD_FORK:
                pid, change = body.unpack(_FORK, "the process ids")
                # A new thread, or a process that was already running and lists its own mappings.
                if pid == change or record.misc & MISC_FORK_EXEC:
                    continue
            else:
                pid, change = read_mapping(record)
                if change is None:
                    continue
            self.queue(chunk.where, time, record.position, pid, change)

    def queue(
        self, where: str, time: int, position: int, pid: int, change: Mapping | int | None
    ) -> None:
        if len(self._queue) >= MAX_QUEUED_RECORDS:
            raise BadInputError(
                f"{where}: more than {MAX_QUEUED_RECORDS} mappings, forks and execs"
            )
        heapq.heappush(self._queue, (time, position, pid, change))

    def views_of(self, pids: Ints, times: Words) -> Ints:
        """For each sample, the index into `views` of its process at its time."""
        self.replay(int(times.max()))
        result = np.zeros(len(pids), np.int64)
        order = np.argsort(pids, kind="stable")
        distinct, firsts = np.unique(pids[order], return_index=True)
        bounds = [*firsts.tolist(), len(pids)]
        for pid, first, last in zip(distinct.tolist(), bounds, bounds[1:]):
            if history := self._histories.get(pid):
                own = order[first:last]
                own_times = times[own]
                low = bisect_right(history.times, int(own_times.min()))
                high = bisect_right(history.times, int(own_times.max()))
                changes = np.array(history.times[low:high], np.uint64)
                steps = np.searchsorted(changes, own_times, side="right")
                result[own] = ints(history.views[low : high + 1])[steps]
        return result

    def replay(self, until: int) -> None:
        """Apply the queued records up to a time."""
        self._learn_names()
        while self._queue and self._queue[0][0] <= until:
            time, _, pid, change = heapq.heappop(self._queue)
            if change is None:
                view: View = ()
            elif isinstance(change, int):
                view = self._latest_view(change)
            else:
                view = self._after_mapping(self._latest_view(pid), change)
            if view != self._latest_view(pid):
                self._record(pid, time, view)

    def _learn_names(self) -> None:
        """The binary also goes by the names under which the recording lists its build id."""
        build_ids = self._build_ids
        if len(build_ids) > self._paths_seen:
            self._paths_seen = len(build_ids)
            self._names.update(
                base_name(path) for path, ids in build_ids.items() if self._build_id in ids
            )

    def _latest_view(self, pid: int) -> View:
        history = self._histories.get(pid)
        return self.views[history.views[-1]] if history else ()

    def _record(self, pid: int, time: int, view: View) -> None:
        number = self._numbers.setdefault(view, len(self.views))
        if number == len(self.views):
            self.views.append(view)
        history = self._histories.setdefault(pid, _History())
        # From a pipe, a record can arrive after later ones have been applied.
        history.times.append(max([time, *history.times[-1:]]))
        history.views.append(number)

    def _after_mapping(self, view: View, mapping: Mapping) -> View:
        if not self.is_target(mapping):
            if mapping.path.startswith(_ANONYMOUS):
                return view
            self.other_names[base_name(mapping.path)] = None
            return _without(view, mapping.start, mapping.end)
        windows = self._windows(mapping)
        self.found |= bool(windows)
        self.misfit |= not windows
        for window in windows:
            view = (*_without(view, window.start, window.end), window)
        return view[-MAX_WINDOWS:]

    def is_target(self, mapping: Mapping) -> bool:
        listed = self._build_ids
        ids = (
            {mapping.build_id}
            if mapping.build_id
            else listed.get(mapping.path) or listed.get(mapping.path.removesuffix(_DELETED), set())
        )
        if self._build_id in ids:
            return True
        name = base_name(mapping.path)
        if ids and self._build_id:
            if name != self._name or ids & self.target.relatives:
                return False
            self.other_builds |= ids
            return self.ignore_build_id
        self.unchecked |= name in self._names
        return name in self._names

    def _windows(self, mapping: Mapping) -> list[Window]:
        segments = self.target.segments
        if not self.target.is_position_independent:
            return [
                Window(address, address + size, 0, index)
                for index, (_, address, size) in enumerate(segments)
            ]
        # The loader maps a segment from the start of its first page, which it can share with the
        # segment before it. The mapping belongs to the one whose pages it fits best.
        first, last = mapping.file_offset, mapping.file_offset + mapping.end - mapping.start
        fits = [
            (abs(offset - offset % PAGE_SIZE - first), abs(offset + size - last), index)
            for index, (offset, _, size) in enumerate(segments)
            if offset < last and first < offset + size
        ]
        if not fits:
            return []
        index = min(fits)[-1]
        offset, address, size = segments[index]
        bias = mapping.start - first + offset - address
        start, end = max(mapping.start, address + bias), min(mapping.end, address + size + bias)
        return [Window(start, end, bias, index)]


def read_mapping(record: Record) -> tuple[int, Mapping | None]:
    """The pid, and the mapping if it is one of user-space code."""
    body = record.body
    pid, start, length, file_offset = body.unpack(_MMAP, "the mapping")
    build_id, protection = b"", 0
    if record.kind == RECORD_MMAP2:
        identity = body.take(4 + BUILD_ID_SIZE, "the mapped file's identity")
        if record.misc & MISC_MMAP_BUILD_ID:
            build_id = normal_build_id(identity[4 : 4 + identity[0]])
        protection = body.integer(8, "the protection and flags") & 0xFFFFFFFF
    if (
        record.misc & MISC_MMAP_DATA
        or (protection and not protection & PROT_EXEC)
        or record.misc & MISC_CPU_MODE in KERNEL_MODES
        or not start < start + length <= USER_SPACE_END
    ):
        return pid, None
    path = body.take(body.left, "the mapped file's path").partition(b"\0")[0]
    return pid, Mapping(start, start + length, file_offset, path, build_id)


def base_name(path: bytes) -> bytes:
    return path.removesuffix(_DELETED).rpartition(b"/")[2]


def _without(view: View, start: int, end: int) -> View:
    """What is left of a view when something else is mapped from `start` to `end`."""
    left = []
    for window in view:
        if window.start < start:
            left.append(window._replace(end=min(window.end, start)))
        if window.end > end:
            left.append(window._replace(start=max(window.start, end)))
    return tuple(left[-MAX_WINDOWS:])
