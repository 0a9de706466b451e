"""The link-time addresses that the lines of a crash log hold."""

import re
from collections.abc import Callable

import numpy as np

from bolt_py.arrays import align_up, find, ints
from bolt_py.elf import constants as c
from bolt_py.lift.regions import Regions
from bolt_py.origin.new_code import NewCode

_HEX = "[0-9a-fA-F]{1,16}"
_FILE = r"(?<![^\s/(])(?P<file>[^\s/()\[\]]{1,255})"
# backtrace_symbols writes `app(+0x12)[0x5512]`, or with an exported name `app(main+0x2) [0x5512]`.
GLIBC = re.compile(
    rf"{_FILE}\((?P<name>[^\s()+]*)\+(?:0x)?(?P<offset>{_HEX})\) ?\[0x(?P<running>{_HEX})\]"
)
# The sanitizers and systemd-coredump write `(app+0x12)` and `(app + 0x12)`.
IN_FILE = re.compile(rf"{_FILE} ?\+ ?0x(?P<offset>{_HEX})\)")
# The kernel writes the mapping. Newer ones put the offset in the file before it.
KERNEL = re.compile(
    rf"\bip[ :](?P<running>{_HEX}) .*? in {_FILE}"
    rf"\[(?:{_HEX},)?(?P<start>{_HEX})\+(?P<size>{_HEX})\]"
)
NUMBER = re.compile(rf"\b0x({_HEX})\b")


class LogReader:
    def __init__(self, code: NewCode, regions: Regions) -> None:
        self._code = code
        self._regions = regions
        self._forms: list[tuple[re.Pattern[str], Callable[[re.Match[str]], list[int]]]] = [
            (GLIBC, self._from_glibc),
            (IN_FILE, lambda match: [int(match["offset"], 16)]),
            (KERNEL, self._from_kernel),
        ]

    def addresses_in(self, line: str) -> list[int]:
        """Some may be no addresses of this file's code."""
        for pattern, read in self._forms:
            if match := pattern.search(line):
                return read(match) if self._may_be_ours(match["file"]) else []
        return [int(digits, 16) for digits in NUMBER.findall(line)]

    def _may_be_ours(self, name: str) -> bool:
        """A program is often installed under another name. A library keeps what is before `.so`."""
        own = self._code.output.path.name
        if ".so" in name:
            return own.startswith(name.partition(".so")[0] + ".")
        return ".so" not in own

    def _from_glibc(self, match: re.Match[str]) -> list[int]:
        running, offset = int(match["running"], 16), int(match["offset"], 16)
        if not self._code.output.is_position_independent:
            return [running]
        if not match["name"]:
            return [offset]
        code, entry = self._code, self._regions.address_of(match["name"])
        if entry is None or offset > code.end:
            return []
        # The name stands for the old body and for each part of the copy. Loading keeps the
        # address's place in its page, which tells them apart.
        first = code.start + (running - code.start) % c.PAGE_SIZE
        copies = np.arange(first, code.end, c.PAGE_SIZE)
        copies = copies[find(code.starts, copies - offset) >= 0]
        homes = self._regions.locate(code.old_addresses(copies - offset))
        is_own = homes == self._regions.locate(ints([entry]))
        found: list[int] = copies[is_own].tolist()
        if (entry + offset - running) % c.PAGE_SIZE == 0:
            found.append(entry + offset)
        return found or copies.tolist() * (len(copies) == 1)

    def _from_kernel(self, match: re.Match[str]) -> list[int]:
        """The mapping's size tells the old code from the new, unless both have as many pages."""
        running, start, size = (int(match[name], 16) for name in ("running", "start", "size"))
        if not self._code.output.is_position_independent:
            return [running]
        return [
            first + running - start
            for load in self._code.output.loads
            if load.flags & c.PF_X
            and align_up(load.address + load.file_size, c.PAGE_SIZE) - size
            == (first := load.address & -c.PAGE_SIZE)
        ]
