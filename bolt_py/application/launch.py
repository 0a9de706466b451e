"""Running a command to its end, without a shell."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from bolt_py.errors import TrainingError

GRACE_SECONDS = 2
Stream = IO[bytes] | None


class Ending(NamedTuple):
    status: int  # Negative for a signal.
    cpu_seconds: float  # With that of the children that it waited for.

    def __str__(self) -> str:
        if self.status >= 0:
            return f"exited with status {self.status}"
        return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"


@dataclass(frozen=True)
class Launch:
    words: Sequence[str]
    executable: str | None = None
    environment: Mapping[str, str] | None = None
    prepare: Callable[[], None] | None = None  # Called in the child.
    warnings: tuple[str, ...] = ()

    def run(self, stdin: Stream = None, stdout: Stream = None, stderr: Stream = None) -> Ending:
        try:
            process = subprocess.Popen(
                self.words,
                executable=self.executable,
                env=self.environment,
                preexec_fn=self.prepare,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                close_fds=False,  # Those of make's job server, for one.
            )
        except (OSError, subprocess.SubprocessError) as error:
            reason = error.strerror if isinstance(error, OSError) else "a private mount failed"
            raise TrainingError(f"cannot run {shlex.quote(self.words[0])}: {reason}") from error
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except BaseException:
            _stop(process)
            raise
        process.returncode = os.waitstatus_to_exitcode(status)
        return Ending(process.returncode, usage.ru_utime + usage.ru_stime)


def check_command(command: Sequence[str]) -> None:
    if isinstance(command, str) or not command:
        raise TrainingError('the command must be a list of words, such as ["{}", "input"]')


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    try:
        process.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
