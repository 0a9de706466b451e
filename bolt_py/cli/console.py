"""What a command says, and where: results on stdout; progress, warnings and errors on stderr."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from bolt_py.cli.progress import Bar, Log


def printable(text: str) -> str:
    """Names come from input files, and must not be able to steer a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class Console:
    def __init__(self, program: str) -> None:
        self.program = program
        self.quiet = self.verbose = False
        self.results = sys.stdout
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._bar, self._log = Bar(), Log()

    def progress(self, phase: str, done: int, total: int) -> None:
        if self.quiet:
            return
        if self._is_terminal:
            self._bar.update(printable(phase), done, total)
        shows_lines = self.verbose or not self._is_terminal
        if shows_lines and (line := self._log.update(phase, done, total, self.verbose)):
            self._write(sys.stderr, f"{self.program}: {line}")

    def show(self, lines: Iterable[str]) -> None:
        """Print what a flag asked for."""
        for line in lines:
            self._write(self.results, line)

    def summarize(self, lines: Iterable[str]) -> None:
        if not self.quiet:
            self.show(lines)

    def note(self, text: str) -> None:
        if not self.quiet:
            self._label("note", "1", text)

    def warn(self, warnings: Iterable[str]) -> None:
        for text in warnings:
            self._label("warning", "1;33", text)

    def error(self, text: str) -> None:
        with suppress(OSError):  # There is nowhere left to say it.
            self._label("error", "1;31", text)

    def close(self) -> None:
        self._bar.close()

    def _label(self, label: str, colour: str, text: str) -> None:
        if self._is_terminal and not os.environ.get("NO_COLOR"):
            label = f"\x1b[{colour}m{label}\x1b[0m"
        self._write(sys.stderr, text, f"{self.program}: {label}: ")

    def _write(self, stream: TextIO, text: str, prefix: str = "") -> None:
        self._bar.close()
        line = printable(text).encode(stream.encoding, "backslashreplace").decode(stream.encoding)
        print(prefix + line, file=stream, flush=True)
