"""The process that stands between us and a command, and outlives neither.

It adopts the command's orphans, daemons among them, so it can add up their CPU time and end them.
The kernel tells it when we die, so even SIGKILL leaves nothing running.
"""

import os
import pickle
import select
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple, NoReturn

from bolt_py.errors import TrainingError
from bolt_py.workers import prctl, signal_at_parents_death

PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
LINGER_SECONDS = 2  # For a server that was told to stop just before the command ended.
GRACE_SECONDS = 3  # Between SIGTERM and SIGKILL.
FIRST_TICK_SECONDS, TICK_SECONDS = 0.001, 0.02

Start = Callable[[Iterable[int]], int]
"""Starts the command with these signals blocked, and returns its process id."""
Tick = Callable[[int], None]
"""Called often while the command runs, with the keeper's process id."""


class Ending(NamedTuple):
    status: int  # Negative for a signal.
    user_seconds: float  # Of every process that the command started.
    kernel_seconds: float
    stopped: int  # The processes that it left running.

    @property
    def cpu_seconds(self) -> float:
        return self.user_seconds + self.kernel_seconds

    @property
    def warnings(self) -> tuple[str, ...]:
        text = f"the command left processes running, and they were stopped: {self.stopped}"
        return (text,) if self.stopped else ()

    def __str__(self) -> str:
        if self.status >= 0:
            return f"exited with status {self.status}"
        return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"


def run_kept(start: Start, tick: Tick | None = None) -> Ending:
    """However this returns, none of the command's processes is left."""
    parent, keeper = os.getpid(), 0
    reading, writing = os.pipe()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        try:
            keeper = os.fork()
            if not keeper:
                _keep(start, blocked, parent, writing)
        finally:
            os.close(writing)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        waiting = select.poll()
        waiting.register(reading, select.POLLIN)
        pause = FIRST_TICK_SECONDS  # A short command must be seen too.
        while tick and not waiting.poll(1000 * pause):
            tick(keeper)
            pause = min(1.05 * pause, TICK_SECONDS)
        report = os.read(reading, 1 << 16)
    finally:
        os.close(reading)
        if keeper:
            with suppress(ProcessLookupError, ChildProcessError):  # If SIGCHLD is ignored.
                os.kill(keeper, signal.SIGTERM)
                os.waitpid(keeper, 0)
    outcome = pickle.loads(report) if report else "the process that ran the command was killed"
    if not isinstance(outcome, Ending):
        raise TrainingError(outcome)
    return outcome


def read_status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none if the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if status := read_status(pid):
            children[int(status[1])].append(pid)
    found = [ancestor]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def _keep(start: Start, blocked: Iterable[int], parent: int, report: int) -> NoReturn:
    """All signals stay blocked here. SIGCHLD and SIGTERM are waited for."""
    try:
        signal_at_parents_death(signal.SIGTERM, parent)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        prctl(PR_SET_NAME, b"keeper")  # So that `killall bolt` leaves it to do its work.
        try:
            family = _Family(start(blocked))
            os.setpgid(0, 0)  # The command keeps the terminal. A kill of its group spares us.
            os.write(report, pickle.dumps(family.see_out()))
        except TrainingError as error:
            os.write(report, pickle.dumps(str(error)))
    finally:
        os._exit(0)


class _Family:
    def __init__(self, command: int) -> None:
        self._command = command
        self._status: int | None = None
        self._user_seconds = self._kernel_seconds = 0.0

    def see_out(self) -> Ending:
        while self._reap() and self._status is None:
            if signal.sigwait({signal.SIGCHLD, signal.SIGTERM}) == signal.SIGTERM:
                break
        else:
            self._wait(LINGER_SECONDS)
        stopped = self._send(signal.SIGTERM)
        self._wait(GRACE_SECONDS)
        deadline = monotonic() + GRACE_SECONDS
        while self._send(signal.SIGKILL) and monotonic() < deadline:  # They may still fork.
            self._wait(TICK_SECONDS)
        status = -signal.SIGKILL if self._status is None else self._status
        return Ending(status, self._user_seconds, self._kernel_seconds, stopped)

    def _reap(self) -> bool:
        """Whether any process is left."""
        with suppress(ChildProcessError):
            while True:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if not pid:
                    return True
                self._user_seconds += usage.ru_utime
                self._kernel_seconds += usage.ru_stime
                if pid == self._command and self._status is None:
                    self._status = os.waitstatus_to_exitcode(status)
        return False

    def _wait(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        while self._reap() and (left := deadline - monotonic()) > 0:
            signal.sigtimedwait({signal.SIGCHLD}, left)

    def _send(self, number: int) -> int:
        living = descendants(os.getpid()) if self._reap() else []
        for pid in living:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return len(living)
