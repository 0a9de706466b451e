"""Dynamic relocations, and the static ones that `--emit-relocs` leaves behind."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bolt_py.arrays import Ints, ints, joined, windows
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary, within
from bolt_py.elf.compact_relocations import read_crel
from bolt_py.elf.headers import Section
from bolt_py.elf.reader import Reader
from bolt_py.elf.symbols import SymbolTable
from bolt_py.errors import BadInputError

RELA = np.dtype([("place", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])


@dataclass(frozen=True)
class DynamicRelocations:
    """One row for each word that the loader writes, sorted by place."""

    places: Ints
    types: Ints
    symbols: Ints
    addends: Ints
    addend_offsets: Ints  # Where the file keeps each addend: in a RELA entry, or in place.

    def own_targets(self, symbols: SymbolTable) -> Ints:
        """The addresses in the file itself to which the words may point."""
        is_direct = np.isin(self.types, (c.R_X86_64_RELATIVE, c.R_X86_64_IRELATIVE))
        named = np.flatnonzero(~is_direct & (self.symbols < len(symbols.entries)))
        named = named[symbols.has_address[self.symbols[named]]]
        return joined(
            [self.addends[is_direct], symbols.values[self.symbols[named]] + self.addends[named]]
        )


@dataclass(frozen=True)
class StaticRelocations:
    present: bool
    absolute: Ints  # Sorted places that the linker filled with an address.
    narrow_targets: Ints  # Addresses that data holds in 32 bits.
    wrong: Ints  # Places and targets of relocations that cannot be right.


def read_dynamic_relocations(binary: Binary) -> DynamicRelocations:
    tables = [
        _dynamic_table(binary, address, size)
        for address, size in ((c.DT_RELA, c.DT_RELASZ), (c.DT_JMPREL, c.DT_PLTRELSZ))
    ]
    if not binary.dynamic:  # A static program applies its IRELATIVE entries itself.
        tables = [(s.offset, s.size) for s in binary.areas if s.type == c.SHT_RELA]
    columns = [_unpack_relr(binary)]
    for offset, size in tables:
        rows = _entries(binary, offset, size)
        addend_offsets = offset + 16 + RELA.itemsize * np.arange(len(rows))
        columns.append(
            [*(rows[name].astype(np.int64) for name in RELA.names or ()), addend_offsets]
        )
    merged = [joined(parts) for parts in zip(*columns)]
    order = np.argsort(merged[0], kind="stable")
    order = order[merged[1][order] != c.R_X86_64_NONE]
    return DynamicRelocations(*(column[order] for column in merged))


def _dynamic_table(binary: Binary, address_tag: int, size_tag: int) -> tuple[int, int]:
    size = binary.dynamic.get(size_tag, 0)
    if not size or address_tag not in binary.dynamic:
        return 0, 0
    address = binary.dynamic[address_tag]
    offset = binary.offset_of(address, size)
    if offset is None:
        raise BadInputError(f"{binary.path}: the relocations at {address:#x} lie outside the file")
    return offset, size


def _entries(binary: Binary, offset: int, size: int) -> NDArray[Any]:
    table = Reader.over(str(binary.path), binary.data)
    start = table.at(offset if size else 0, "a relocation table").skip(size, "a relocation table")
    return np.frombuffer(binary.data, RELA, size // RELA.itemsize, start)


def is_static_table(section: Section) -> bool:
    return section.type in (c.SHT_RELA, c.SHT_CREL) and not section.flags & c.SHF_ALLOC


def _static_entries(binary: Binary, section: Section) -> NDArray[Any]:
    if section.type == c.SHT_RELA:
        return _entries(binary, section.offset, section.size)
    rows = read_crel(Reader.over(f"{binary.path}: {section.name}", binary.content(section)))
    return np.array(rows, np.dtype("<u8, <u4, <u4, <u8")).view(RELA)


def _unpack_relr(binary: Binary) -> list[Ints]:
    """An even word is a place; an odd one is a bitmap of the next 63 words."""
    offset, size = _dynamic_table(binary, c.DT_RELR, c.DT_RELRSZ)
    found: list[int] = []
    base = 0
    for word in np.frombuffer(binary.data, "<u8", size // 8, offset).tolist():
        if word & 1:
            found += [base + 8 * bit for bit in range(63) if word >> bit + 1 & 1]
            base += 8 * 63
        else:
            found.append(word)
            base = word + 8
        if base >= 1 << 62 or len(found) > len(binary.data) // 8:
            raise BadInputError(f"{binary.path}: the packed relocation {word:#x} is out of range")
    places = ints(found)
    offsets = binary.offsets_of(places, 8)
    places, offsets = places[offsets >= 0], offsets[offsets >= 0]
    addends = windows(binary.data, "<i8")[offsets].astype(np.int64)
    kinds = np.full_like(places, c.R_X86_64_RELATIVE)
    return [places, kinds, np.zeros_like(places), addends, offsets]


def read_static_relocations(binary: Binary, symbols: SymbolTable) -> StaticRelocations:
    absolute, narrow, wrong = [], [], []
    for section in binary.sections:
        if not is_static_table(section) or not section.size:
            continue
        if not 0 < section.info < len(binary.sections) or len(symbols.entries) == 0:
            continue
        subject = binary.sections[section.info]
        if subject.is_loaded and subject.name != ".eh_frame":
            rows = _static_entries(binary, section)
            rows = rows[rows["type"] != c.R_X86_64_NONE]
            right, bad = _check_against_bytes(binary, symbols, subject, rows)
            absolute.append(right)
            wrong.append(bad)
            if not subject.is_code:
                rows = rows[np.isin(rows["type"], (c.R_X86_64_32, c.R_X86_64_32S))]
                rows = rows[rows["symbol"] < len(symbols.entries)]
                narrow.append(symbols.values[rows["symbol"]] + rows["addend"])
    return StaticRelocations(
        bool(absolute), np.sort(joined(absolute)), *map(joined, (narrow, wrong))
    )


def _check_against_bytes(
    binary: Binary, symbols: SymbolTable, subject: Section, rows: NDArray[Any]
) -> tuple[Ints, Ints]:
    """The places of true absolute relocations, and the addresses that false ones touch.

    Only references to code are judged: linkers merge strings and relax GOT and TLS accesses
    without bringing the relocations up to date.
    """
    places, kinds = rows["place"].astype(np.int64), rows["type"]
    known = rows["symbol"] < len(symbols.entries)
    index = np.where(known, rows["symbol"], 0)
    values = symbols.values[index] + rows["addend"]
    inside = known & (places >= subject.address) & (places < subject.end)
    offsets = np.where(inside, places - subject.address + subject.offset, 0)
    stored = windows(binary.data, "<i4")[np.minimum(offsets, len(binary.data) - 4)]
    relative = np.isin(kinds, (c.R_X86_64_PC32, c.R_X86_64_PLT32))
    absolute = np.isin(kinds, (c.R_X86_64_64, c.R_X86_64_32, c.R_X86_64_32S))
    found = np.where(relative, stored + places, stored)
    agrees = (found - values) & 0xFFFFFFFF == 0

    stubs = [area for area in binary.code_areas if "plt" in area.name]
    judged = (relative | absolute) & within(binary.code_areas, symbols.values[index])
    judged &= (symbols.entries["section"][index] != 0) & (symbols.types[index] != c.STT_GNU_IFUNC)
    judged &= ~within(stubs, found + 4 * relative)
    judged &= subject.is_code or not binary.is_position_independent
    bad = ~inside | (judged & ~agrees)
    touched = joined([places[bad], (values + 4 * relative)[bad & ~inside & known]])
    return places[inside & absolute & agrees], touched
