"""Running a command to its end, without a shell."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

from bolt_py.application.keeper import Ending, Tick, run_kept
from bolt_py.errors import TrainingError
from bolt_py.files import PathLike

Command = Sequence[PathLike]
Stream = IO[bytes] | None


@dataclass(frozen=True)
class Launch:
    words: Sequence[str]
    executable: str | None = None
    environment: Mapping[str, str] | None = None
    prepare: Callable[[], None] | None = None  # Called in the child.
    warnings: tuple[str, ...] = ()
    originals: Mapping[str, str] = field(default_factory=dict)  # By the path of their stand-in.
    streams: tuple[Stream, Stream, Stream] = (None, None, None)  # None is inherited.

    def run(self, tick: Tick | None = None) -> Ending:
        stdin, stdout, stderr = self.streams
        started = []  # A Popen that is dropped would reap its process.

        def start(blocked: Iterable[int]) -> int:
            def prepare() -> None:
                if self.prepare:
                    self.prepare()
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

            try:
                process = subprocess.Popen(
                    self.words,
                    executable=self.executable,
                    env=self.environment,
                    preexec_fn=prepare,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    close_fds=False,  # Those of make's job server, for one.
                )
            except (OSError, subprocess.SubprocessError) as error:
                reason = error.strerror if isinstance(error, OSError) else "a private mount failed"
                raise TrainingError(f"cannot run {shlex.quote(self.words[0])}: {reason}") from error
            started.append(process)
            return process.pid

        return run_kept(start, tick)


def as_words(command: Command) -> list[str]:
    is_list = isinstance(command, Sequence) and not isinstance(command, str) and len(command) > 0
    if not is_list or not all(isinstance(word, str | os.PathLike) for word in command):
        raise TrainingError('the command must be a list of words, such as ["{}", "input"]')
    return list(map(os.fsdecode, command))
