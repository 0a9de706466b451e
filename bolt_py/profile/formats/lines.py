"""Reading the lines of a text profile, whatever their endings, and quoting a bad one."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from bolt_py.errors import BadInputError
from bolt_py.files import open_input

MAX_LINE_LENGTH = 1 << 20
QUOTED_LENGTH = 60


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a text profile, with any line ending turned into a newline."""
    with open_input(path) as file:
        yield from lines_in(file, path)


def lines_in(file: BinaryIO, path: Path) -> Iterator[tuple[int, str]]:
    """The same for a file that is already open."""
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise BadInputError(
                    f"{path}:{number}: the line is longer than {MAX_LINE_LENGTH} characters"
                )
            yield number, line


def quoted(line: str) -> str:
    """The start of a bad line, safe to print."""
    line = line.strip(" \t\n")
    return ascii(line[:QUOTED_LENGTH]) + ("..." if len(line) > QUOTED_LENGTH else "")
