"""What trees and wheels have in common: named ELF files, and a way to write a changed copy."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from bolt_py.application.launch import Launch
from bolt_py.application.usage import Usage
from bolt_py.elf import constants as c

HEAD_SIZE = 18  # The identification and the type.
DEBUG_SUFFIX = ".debug"  # Of the separate debug file that an output may have beside it.
Replace = Callable[[str, Path], None]
"""Gives the file of that name, in the copy, the content of another."""


class Substitute(NamedTuple):
    file: Path
    places: Sequence[Path]  # The paths by which the command reaches the file that it stands for.


class Package(ABC):
    path: Path
    files: dict[str, Path]  # The programs and libraries, by their names within the package.
    warnings: list[str]

    @abstractmethod
    def observe(self, launch: Launch) -> Usage:
        """Run a command as it is."""

    @abstractmethod
    def locate(self, used: Iterable[str]) -> dict[str, list[Path]]:
        """For each file that is among the `used` paths, all the paths that lead to it."""

    @abstractmethod
    def imitate(
        self, directory: Path, substitutes: Mapping[str, Substitute], words: Sequence[str]
    ) -> Launch:
        """Make a changed copy in `directory`, and point the command at it without any mount."""

    @abstractmethod
    def check_output(self, output: Path, others: list[Path], inputs: list[Path]) -> Path:
        """Refuse outputs that cannot be written. Returns where the copy will be."""

    @abstractmethod
    def write_copy(self, output: Path) -> AbstractContextManager[Replace]:
        """The copy appears when the block ends, unless that is by an exception."""

    def counted_file(self, name: str, places: Sequence[Path]) -> Path:
        """The file to instrument."""
        return self.files[name]


def is_loadable(name: str, head: bytes) -> bool:
    """Whether a file that starts so is a program or a shared library."""
    if name.endswith(DEBUG_SUFFIX):
        return False
    kind = int.from_bytes(head[HEAD_SIZE - 2 : HEAD_SIZE], "little")
    return head.startswith(b"\x7fELF") and kind in (c.ET_EXEC, c.ET_DYN)


def search_first(environment: Mapping[str, str], name: str, places: Iterable[Path]) -> str:
    """The value of a variable such as PATH, with these directories in front."""
    entries = [*dict.fromkeys(map(str, places)), environment.get(name, "")]
    return os.pathsep.join(filter(None, entries))
