"""Timer samples of a command and all that it starts, through perf_event_open(2).

The events are opened on ourselves, switched off. Children inherit them, and the kernel switches
them on at `exec`. An inherited event can have a buffer only if it is bound to one processor, so
there is one for each, and their records are put back in order by time.
"""

import ctypes
import errno
import mmap
import os
import re
import struct
import time
from bisect import bisect_left, bisect_right
from collections import Counter
from contextlib import ExitStack
from operator import itemgetter
from typing import NamedTuple

SYS_PERF_EVENT_OPEN, FD_CLOEXEC = 298, 8
TYPE_SOFTWARE, CPU_CLOCK = 1, 0
SAMPLE_IP, SAMPLE_TID, SAMPLE_TIME = 1, 2, 4
# The bits disabled, inherit, exclude_hv, mmap, comm, enable_on_exec, task, sample_id_all, mmap2,
# comm_exec and use_clockid.
FLAGS = sum(1 << bit for bit in (0, 1, 6, 8, 9, 12, 13, 18, 23, 24, 25))
EXCLUDE_KERNEL = 1 << 5
ATTRIBUTES = struct.Struct("<IIQQQQQ44xi")  # Up to the flags, and the clock.
LOST, COMM, EXIT, FORK, SAMPLE, MMAP2 = 2, 3, 4, 7, 9, 10
MODE_MASK, MODE_USER, COMM_EXEC = 7, 2, 1 << 13
HEADER, WORD = struct.Struct("<IHH"), struct.Struct("<Q")
SAMPLE_BODY, TASK_BODY, MMAP2_BODY = map(struct.Struct, ("<8xQI", "<8xII", "<8xI4xQQQ8xQ16x"))
HEAD_INDEX, TAIL_INDEX = 128, 129  # In the buffer's first page, as 64-bit words.
BUFFER_BYTES = 64 * mmap.PAGESIZE  # Half of what a user may lock for each processor.
PERIOD_NANOSECONDS = 250_000
SETTLING_NANOSECONDS = 10_000_000  # After this long, no earlier record is still being written.
KERNEL_CODE = re.compile(r"\[(vdso|vsyscall)\]")
MADE_AT_RUN_TIME = re.compile(r"//anon|\[|/memfd:|/dev/zero|/SYSV|/anon_hugepage")

_libc = ctypes.CDLL(None, use_errno=True)


class Mapped(NamedTuple):
    path: str  # As the process saw it.
    inode: int


class _Mapping(NamedTuple):
    start: int
    end: int
    shift: int  # From an address to a file offset.
    samples: Counter[int]


class Sampler:
    """Raises OSError if the kernel refuses."""

    def __init__(self, resources: ExitStack) -> None:
        self.files: dict[Mapped, Counter[int]] = {}  # All that were mapped: samples by offset.
        self.kernel, self.jit, self.unknown = Counter[int](), Counter[int](), Counter[int]()
        self.lost = 0
        self._spaces: dict[int, list[_Mapping]] = {}
        self._threads = Counter[int]()
        self._pending: list[tuple[int, bytes]] = []
        try:
            self._buffers, self.sees_kernel = _open_buffers(FLAGS, resources), True
        except PermissionError:
            self._buffers = _open_buffers(FLAGS | EXCLUDE_KERNEL, resources)
            self.sees_kernel = False

    def collect(self, is_last: bool = False) -> None:
        settled = time.monotonic_ns() - SETTLING_NANOSECONDS
        for buffer in self._buffers:
            data, at = _drain(buffer), 0
            while at < len(data):
                end = at + HEADER.unpack_from(data, at)[2]
                self._pending.append((WORD.unpack_from(data, end - 8)[0], data[at:end]))
                at = end
        self._pending.sort(key=itemgetter(0))
        ready = len(self._pending) if is_last else bisect_left(self._pending, (settled,))
        for _, record in self._pending[:ready]:
            self._apply(record)
        del self._pending[:ready]

    def _apply(self, record: bytes) -> None:
        kind, misc, _ = HEADER.unpack_from(record)
        if kind == SAMPLE and misc & MODE_MASK != MODE_USER:
            self.kernel[0] += 1
        elif kind == SAMPLE:
            self._count(*SAMPLE_BODY.unpack_from(record))
        elif kind == MMAP2:
            pid, start, size, offset, inode = MMAP2_BODY.unpack_from(record)
            name = os.fsdecode(record[MMAP2_BODY.size :].partition(b"\0")[0])
            mapping = _Mapping(start, start + size, offset - start, self._samples_of(name, inode))
            _insert(self._spaces.setdefault(pid, []), mapping)
        elif kind == LOST:
            self.lost += WORD.unpack_from(record, 16)[0]
        elif kind in (COMM, FORK, EXIT):
            self._follow_task(kind, misc, *TASK_BODY.unpack_from(record))

    def _follow_task(self, kind: int, misc: int, pid: int, parent: int) -> None:
        if kind == COMM and misc & COMM_EXEC:
            self._spaces[pid], self._threads[pid] = [], 1
        elif kind == FORK and pid != parent:
            self._spaces[pid], self._threads[pid] = list(self._spaces.get(parent, ())), 1
        elif kind != COMM:
            self._threads[pid] += 1 if kind == FORK else -1
            if self._threads[pid] <= 0 and not self.lost:
                del self._threads[pid]
                self._spaces.pop(pid, None)

    def _count(self, address: int, pid: int) -> None:
        space = self._spaces.get(pid, [])
        index = bisect_right(space, address, key=itemgetter(0)) - 1
        if index >= 0 and address < space[index].end:
            space[index].samples[address + space[index].shift] += 1
        else:
            self.unknown[0] += 1

    def _samples_of(self, name: str, inode: int) -> Counter[int]:
        if KERNEL_CODE.match(name):
            return self.kernel
        if MADE_AT_RUN_TIME.match(name):
            return self.jit
        return self.files.setdefault(Mapped(name, inode), Counter())


def _insert(space: list[_Mapping], new: _Mapping) -> None:
    """Keep the mappings sorted and disjoint. The new one replaces what it overlaps."""
    low = bisect_right(space, new.start, key=itemgetter(1))
    high = bisect_left(space, new.end, key=itemgetter(0))
    overlapped = space[low:high]
    before = [old._replace(end=new.start) for old in overlapped if old.start < new.start]
    after = [old._replace(start=new.end) for old in overlapped if old.end > new.end]
    space[low:high] = [*before, new, *after]


def _open_buffers(flags: int, resources: ExitStack) -> list[mmap.mmap]:
    event = TYPE_SOFTWARE, ATTRIBUTES.size, CPU_CLOCK, PERIOD_NANOSECONDS
    fields = SAMPLE_IP | SAMPLE_TID | SAMPLE_TIME
    attributes = ATTRIBUTES.pack(*event, fields, 0, flags, time.CLOCK_MONOTONIC)
    buffers = []
    for processor in range(os.sysconf("SC_NPROCESSORS_CONF")):
        number, *arguments = map(ctypes.c_long, (SYS_PERF_EVENT_OPEN, 0, processor, -1, FD_CLOEXEC))
        descriptor = _libc.syscall(number, ctypes.create_string_buffer(attributes), *arguments)
        if descriptor >= 0:
            try:  # The mapping keeps the event open.
                buffer = mmap.mmap(descriptor, mmap.PAGESIZE + BUFFER_BYTES)
            finally:
                os.close(descriptor)
            buffers.append(resources.enter_context(buffer))
        elif ctypes.get_errno() != errno.ENODEV or processor in os.sched_getaffinity(0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return buffers


def _drain(buffer: mmap.mmap) -> bytes:
    with memoryview(buffer) as view, view.cast("Q") as words:
        head, tail = words[HEAD_INDEX], words[TAIL_INDEX]
        start = mmap.PAGESIZE + tail % BUFFER_BYTES
        data = buffer[start : start + head - tail]
        data += buffer[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]
        words[TAIL_INDEX] = head
    return data
