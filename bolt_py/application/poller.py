"""What can be learnt about a running command where the kernel allows no samples.

/proc shows each process's time and libraries, but only while it lives. A process can be too short
for that, so inotify also tells which of an application's own files were opened.
"""

import ctypes
import os
import struct
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from bolt_py.application.keeper import descendants, read_status
from bolt_py.application.sampler import MADE_AT_RUN_TIME

IN_OPEN, IN_ONESHOT = 0x20, 0x80000000
EVENT = struct.Struct("<i12x")
USER_TICKS, START_TIME, MAPPED_BYTES = 11, 19, 20  # Among the fields of `read_status`.

_libc = ctypes.CDLL(None)


class Poller:
    def __init__(self, watched: Iterable[Path], resources: ExitStack) -> None:
        self.files: set[str] = set()
        self.ticks = Counter[str]()  # The user time of each program, with its libraries.
        self._seen: dict[tuple[int, bytes], tuple[int, ...]] = {}
        self._watches: dict[int, str] = {}
        self._events = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._events >= 0:
            resources.callback(os.close, self._events)
        mask = ctypes.c_uint32(IN_OPEN | IN_ONESHOT)
        for path in watched:
            self._watches[_libc.inotify_add_watch(self._events, bytes(path), mask)] = str(path)

    def look(self, keeper: int) -> None:
        unstarted = _command_line(keeper)
        for pid in descendants(keeper):
            with suppress(OSError):  # It has ended, or is another user's.
                if _command_line(pid) != unstarted:
                    self._look_at(pid)
        self.collect()

    def collect(self) -> None:
        with suppress(OSError):
            while events := os.read(self._events, 1 << 16):
                watches = {watch for (watch,) in EVENT.iter_unpack(events) if watch > 0}
                self.files.update(self._watches[watch] for watch in watches)

    def _look_at(self, pid: int) -> None:
        if not (status := read_status(pid)):
            return
        process = pid, status[START_TIME]
        now = int(status[USER_TICKS]), int(status[MAPPED_BYTES])
        if now == (before := self._seen.get(process, (0, 0))):
            return
        self.ticks[os.readlink(f"/proc/{pid}/exe")] += now[0] - before[0]
        self._seen[process] = now
        for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
            _, permissions, _, _, _, *name = map(os.fsdecode, line.split(maxsplit=5))
            if "x" in permissions and name and not MADE_AT_RUN_TIME.match(name[0]):
                self.files.add(name[0])


def _command_line(pid: int) -> bytes:
    return Path(f"/proc/{pid}/cmdline").read_bytes()
