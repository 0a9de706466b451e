"""fdata, the text profile that LLVM BOLT also reads and writes. See docs/formats.md."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from bolt_py.errors import BadInputError
from bolt_py.files import open_input
from bolt_py.profile.formats.lines import numbered_lines, quoted
from bolt_py.profile.model import Profile

MAX_OFFSET = 2**63 - 1
MAX_DIGITS = 20

_NAME = r"(?=[^ \t\n])([^ \t\n\\]*(?:\\.[^ \t\n\\]*)*)"
_OFFSET = r"([0-9a-fA-F]{1,16})"
_COUNT = rf"([0-9]{{1,{MAX_DIGITS}}})"
_CODE = ("([012])", _NAME, _OFFSET)
_DATA = ("([345])", _NAME, _OFFSET)


def _line_pattern(*fields: str) -> re.Pattern[str]:
    """Matches a whole line of `fields`, with any spaces and tabs around them."""
    return re.compile(r"[ \t]*" + r"[ \t]+".join(fields) + r"[ \t]*\n?")


_BRANCH = _line_pattern(*_CODE, *_CODE, _COUNT, _COUNT)
_SAMPLE = _line_pattern(*_CODE, _COUNT)
_MEMORY = _line_pattern(*_DATA, *_DATA, _COUNT)
# A record without a count, and outside the binary: every reader passes over it.
_BUILD = re.compile(r"[ \t]*0[ \t]+\[build:([0-9a-f]{32})\][ \t]")
_ESCAPE = re.compile(r"\\([ \t\\])")
# The format cannot hold a line break, so such a name is spelled in a way that matches no symbol.
_ESCAPES = str.maketrans({" ": "\\ ", "\t": "\\\t", "\\": "\\\\", "\n": "\\n", "\r": "\\r"})


class UnfinishedError(BadInputError):
    """A profile is empty, or ends too soon, as when its writer was killed."""


class Fdata(NamedTuple):
    profile: Profile
    builds: set[str]  # Those that the file says it was recorded on; LLVM's files name none.


def parse_fdata(path: Path, into: Profile | None = None) -> Fdata:
    """Read a file, adding it to `into` if given.

    An UnfinishedError leaves `into` as it was. After another error it may hold a part of the file.
    """
    is_whole = into is not None and _ends_with_newline(path)
    parser = _Parser(into if into is not None and is_whole else Profile())
    for number, line in numbered_lines(path):
        try:
            parser.add_line(line)
        except BadInputError as error:
            kind = BadInputError if line.endswith("\n") else UnfinishedError
            raise kind(f"{path}:{number}: {error}") from None
    if not parser.has_records:
        raise UnfinishedError(f"{path}: the profile is empty")
    if into is not None and not is_whole:
        into.merge(parser.profile, str(path))
    return Fdata(parser.profile if into is None else into, parser.builds)


def _ends_with_newline(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_input(path) as file:
        file.seek(max(0, file.seek(0, io.SEEK_END) - 1))
        return file.read(1) == b"\n"


def write_fdata(profile: Profile, file: BinaryIO, builds: Iterable[str] = ()) -> None:
    """Write the records sorted by name and offset, so that equal profiles give equal bytes."""
    lines = _format_lines(profile, sorted(builds))
    file.writelines(line.encode("utf-8", "surrogateescape") for line in lines)


class _Parser:
    """Adds the lines of one file to a profile."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.header = Profile()
        self.has_records = False
        self.builds: set[str] = set()
        # The values of the fields that have passed a pattern. Equal names share one string.
        self._names: dict[str, str] = {}
        self._offsets: dict[str, int] = {}

    def add_line(self, line: str) -> None:
        if not self.header.no_lbr and self._add_familiar_branch(line):
            return
        if match := _BUILD.match(line):
            self.builds.add(match[1])
            return
        if self.header.no_lbr:
            if match := _SAMPLE.fullmatch(line):
                kind, name, offset, count = match.groups()
                self._begin_record().add_sample(self._place(kind, name, offset), int(count))
                return
        elif match := _BRANCH.fullmatch(line):
            kind, name, offset, to_kind, to_name, to_offset, mispredicted, count = match.groups()
            key = self._place(kind, name, offset) + self._place(to_kind, to_name, to_offset)
            self._begin_record().add_branch(key, int(count), int(mispredicted))
            return
        if match := _MEMORY.fullmatch(line):
            kind, name, offset, to_kind, to_name, to_offset, count = match.groups()
            key = self._place(kind, name, offset) + self._place(to_kind, to_name, to_offset)
            self._begin_record().add_memory(key, int(count))
        elif words := line.split():
            self._add_header(words, line)

    def _add_familiar_branch(self, line: str) -> bool:
        """A shortcut for the usual line: single spaces, and names and offsets seen before."""
        names, offsets = self._names, self._offsets
        try:
            kind, name, offset, to_kind, to_name, to_offset, missed, count = line[:-1].split(" ")
            key = names[name], offsets[offset], names[to_name], offsets[to_offset]
        except (ValueError, KeyError):
            return False
        digits = missed + count
        if not (kind == to_kind == "1" and line[-1] == "\n" and missed and count):
            return False
        if not (len(digits) <= MAX_DIGITS and digits.isascii() and digits.isdigit()):
            return False
        self.profile.add_branch(key, int(count), int(missed))
        return True

    def _place(self, kind: str, name: str, offset: str) -> tuple[str, int]:
        if kind == "0":
            return "", 0
        value = int(offset, 16)
        if kind == "3":
            return "", value
        if value > MAX_OFFSET:
            raise BadInputError(f"the offset {offset} is past the limit of 2^63 - 1")
        self._offsets[offset] = value
        if name not in self._names:
            self._names[name] = _ESCAPE.sub(r"\1", name)
        return self._names[name], value

    def _begin_record(self) -> Profile:
        if not self.has_records:
            self.has_records = True
            self.profile.take_header(self.header)
        return self.profile

    def _add_header(self, words: list[str], line: str) -> None:
        if words == ["boltedcollection"]:
            self.header.bolted = True
        elif words[0] == "no_lbr":
            self.header.no_lbr = True
            self.header.events = list(dict.fromkeys(self.header.events + words[1:]))
        else:
            raise BadInputError(self._explain(words, line))
        if self.has_records:  # Files that were joined with `cat` repeat their headers.
            self.profile.take_header(self.header)

    def _explain(self, words: list[str], line: str) -> str:
        if not self.has_records and words[0] in ("---", "header:", "%YAML"):
            return "this is a YAML profile, which is not supported; write it as fdata instead"
        if not self.has_records and line.startswith("PERFILE2"):
            return "this is a perf.data file, not fdata; convert it with perf2bolt"
        if self.header.no_lbr:
            form = "KIND NAME HEX-OFFSET COUNT after no_lbr"
        elif _SAMPLE.fullmatch(line):
            return f"the sample {quoted(line)} needs a no_lbr line at the top of the file"
        else:
            form = "KIND NAME HEX-OFFSET KIND NAME HEX-OFFSET MISPREDICTED COUNT"
        return f"expected {form}, found {quoted(line)}"


def _format_lines(profile: Profile, builds: list[str]) -> Iterator[str]:
    @cache
    def code(name: str) -> str:
        return f"1 {name.translate(_ESCAPES)}" if name else "0 [unknown]"

    def data(name: str) -> str:
        return f"4 {name.translate(_ESCAPES)}" if name else "3 [unknown]"

    if profile.bolted:
        yield "boltedcollection\n"
    if profile.no_lbr:
        yield " ".join(["no_lbr", *profile.events]) + "\n"
        yield from (f"0 [build:{build}] 0 0\n" for build in builds)
        for (name, offset), count in sorted(profile.samples.items()):
            yield f"{code(name)} {offset:x} {count}\n"
    else:
        yield from (f"0 [build:{build}] 0 0 [unknown] 0 0 0\n" for build in builds)
        for key in sorted(profile.branches):
            name, offset, to_name, to_offset = key
            count, missed = profile.branches[key]
            yield f"{code(name)} {offset:x} {code(to_name)} {to_offset:x} {missed} {count}\n"
    # LLVM drops whatever follows the memory lines.
    for (name, offset, to_name, to_offset), count in sorted(profile.memory.items()):
        yield f"{data(name)} {offset:x} {data(to_name)} {to_offset:x} {count}\n"
