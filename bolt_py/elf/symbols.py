"""Symbol tables, viewed through NumPy because large programs have millions of entries."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bolt_py.arrays import Bools, Ints
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import text
from bolt_py.elf.loader import count_dynamic_symbols
from bolt_py.errors import BadInputError

SYMBOL = np.dtype(
    [
        ("name", "<u4"),
        ("info", "u1"),
        ("other", "u1"),
        ("section", "<u2"),
        ("value", "<i8"),
        ("size", "<i8"),
    ]
)
MAX_NAME_LENGTH = 1 << 16
MAX_NAME_SHARING, SPARE_NAME_BYTES = 16, 64 << 20  # All names, against the size of the file.


@dataclass(frozen=True)
class SymbolTable:
    entries: NDArray[Any]
    strings: bytes
    offset: int = 0  # Of the entries, in the file.

    @cached_property
    def values(self) -> Ints:
        return self.entries["value"].astype(np.int64)

    @cached_property
    def types(self) -> Ints:
        return np.asarray(self.entries["info"] & 15, np.int64)

    @cached_property
    def is_local(self) -> Bools:
        return np.asarray(self.entries["info"] >> 4 == c.STB_LOCAL)

    @cached_property
    def has_address(self) -> Bools:
        """Which symbols name a place in this file's image."""
        section = self.entries["section"]
        named = ~np.isin(self.types, (c.STT_SECTION, c.STT_FILE, c.STT_TLS))
        return np.asarray((section != 0) & (section < c.SHN_LORESERVE) & named)

    @cached_property
    def is_function(self) -> Bools:
        return self.has_address & np.isin(self.types, (c.STT_FUNC, c.STT_GNU_IFUNC))

    def name(self, index: int) -> str:
        start = int(self.entries["name"][index])
        end = self.strings.find(b"\0", start, start + MAX_NAME_LENGTH + 1)
        return text(self.strings[start:end]) if end >= 0 else ""

    def find(self, name: bytes) -> Ints:
        """The indices of the symbols with this name."""
        starts = [match.start() for match in re.finditer(re.escape(name) + b"[@\0]", self.strings)]
        return np.flatnonzero(np.isin(self.entries["name"], starts))


def read_symbols(binary: Binary, kind: int) -> SymbolTable:
    """The table of type SHT_SYMTAB or SHT_DYNSYM; an empty one if the file has none."""
    for section in binary.sections:
        if section.type == kind:
            if not 0 < section.link < len(binary.sections):
                raise BadInputError(f"{binary.path}: {section.name} has no string table")
            count, strings = section.size // SYMBOL.itemsize, binary.sections[section.link]
            return _table(binary, section.offset, count, binary.content(strings))
    if kind == c.SHT_DYNSYM and c.DT_SYMTAB in binary.dynamic:
        count = count_dynamic_symbols(binary)
        offset = binary.offset_of(binary.dynamic[c.DT_SYMTAB], count * SYMBOL.itemsize)
        if offset is None:
            raise BadInputError(f"{binary.path}: the dynamic symbols lie outside the file")
        place = binary.dynamic.get(c.DT_STRTAB, 0), binary.dynamic.get(c.DT_STRSZ, 0)
        return _table(binary, offset, count, binary.read(*place))
    return SymbolTable(np.zeros(0, SYMBOL), b"")


def _table(binary: Binary, offset: int, count: int, strings: bytes) -> SymbolTable:
    entries = np.frombuffer(binary.data, SYMBOL, count, offset) if count else np.zeros(0, SYMBOL)
    ends = np.flatnonzero(np.frombuffer(strings + b"\0", np.uint8) == 0)
    starts = np.minimum(np.sort(entries["name"]).astype(np.int64), len(strings))
    lengths = ends[np.searchsorted(ends, starts)] - starts
    if (longest := int(lengths.max(initial=0))) > MAX_NAME_LENGTH:
        raise BadInputError(
            f"{binary.path}: a symbol's name has {longest:,} bytes; "
            f"the limit is {MAX_NAME_LENGTH >> 10} KiB"
        )
    total = int(lengths.sum())
    if total > MAX_NAME_SHARING * len(binary.data) + SPARE_NAME_BYTES:
        raise BadInputError(f"{binary.path}: its symbols' names add up to {total} bytes")
    return SymbolTable(entries, strings, offset)
