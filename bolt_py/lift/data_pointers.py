"""Addresses of code that are stored in data."""

from dataclasses import dataclass, fields

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, ints, joined, windows
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary, within
from bolt_py.elf.headers import Section
from bolt_py.elf.relocations import DynamicRelocations, StaticRelocations
from bolt_py.elf.symbols import SymbolTable

# Sections that hold no pointer which the program itself would follow.
METADATA = (".eh_frame", ".gcc_except_table", ".sframe", ".interp", ".stapsdt")
# What compilers fill with ordinary variables. Any other section may be a table of code sites.
ORDINARY = (".rodata", ".lrodata", ".data", ".ldata", ".tdata", ".got", ".ctors", ".dtors")
ARRAY_TYPES = (c.SHT_INIT_ARRAY, c.SHT_FINI_ARRAY, c.SHT_PREINIT_ARRAY)
ADDRESS_MASK = (1 << 48) - 1  # Programs keep tags in the bits above.


@dataclass(frozen=True)
class Words:
    """64-bit words that hold, or happen to equal, an address in code. Sorted by target."""

    place: Ints
    target: Ints
    offset: Ints  # Where the file keeps the value; -1 if it comes from a symbol.
    proven: Ints  # 1 if a relocation says that it is an address.

    def __getitem__(self, index: Bools | Ints | slice) -> "Words":
        return Words(*(getattr(self, column.name)[index] for column in fields(self)))

    def between(self, start: int, end: int) -> "Words":
        return self[slice(*np.searchsorted(self.target, (start, end)))]


@dataclass(frozen=True)
class DataPointers:
    words: Words
    to_data: tuple[Ints, Ints]  # The places and targets of the words that point at data.
    held: Ints  # Targets that the program very likely does hold, sorted.
    section_ends: Ints  # The ends of code sections that a word holds.
    limit_places: Ints  # Of the words that hold `etext` or `end`.
    data_end_places: Ints  # Of those that hold `edata` or `__bss_start`.
    tagged: Ints  # What words hold below a tag in their high bits.


def find_data_pointers(
    binary: Binary, symbols: SymbolTable, dynamic: DynamicRelocations, static: StaticRelocations
) -> DataPointers:
    areas = data_areas(binary)
    parts = [_relocated_words(symbols, dynamic)]
    if not binary.is_position_independent:
        parts += [_matching_words(binary, area, static) for area in areas]
    words = Words(*(joined([getattr(p, column.name) for p in parts]) for column in fields(Words)))
    code = binary.code_areas
    ends = np.intersect1d(words.target, ints([area.end for area in code]))
    limits = words.place[is_limit(binary, words.target)]
    data_ends = words.place[np.isin(words.target, binary.data_ends)]
    tagged = words.target[words.target & ~ADDRESS_MASK != 0] & ADDRESS_MASK
    is_likely = (words.proven == 1) | ((words.place % 8 == 0) & (not static.present))
    to_data = words[is_likely & within(areas, words.target)]
    words = words[within(code, words.target) | np.isin(words.target, ends)]
    words = words[np.argsort(words.target, kind="stable")]

    likely = words.proven == 1
    if not static.present:
        variable = [area for area in areas if area.flags & c.SHF_WRITE or is_special(area)]
        likely |= (words.place % 8 == 0) & within(variable, words.place)
    held = distinct(words.target[likely])
    links = to_data.place, to_data.target
    return DataPointers(words, links, held, ends, limits, data_ends, tagged)


def is_limit(binary: Binary, addresses: Ints) -> Bools:
    """Whether each is `etext` or `end`. All old code lies below them, and every copy beyond."""
    return np.isin(addresses, [binary.code_areas[-1].end, *binary.image_ends])


def data_areas(binary: Binary) -> list[Section]:
    return [
        area
        for area in binary.areas
        if not area.is_code
        and area.type in (c.SHT_PROGBITS, *ARRAY_TYPES)
        and not area.name.startswith(METADATA)
    ]


def is_special(area: Section) -> bool:
    return area.type == c.SHT_PROGBITS and not area.name.startswith(ORDINARY)


def _relocated_words(symbols: SymbolTable, rows: DynamicRelocations) -> Words:
    direct = np.isin(rows.types, (c.R_X86_64_RELATIVE, c.R_X86_64_IRELATIVE))
    named = np.flatnonzero(~direct & (rows.symbols < len(symbols.entries)))
    targets = np.where(direct, rows.addends, -1)
    index = rows.symbols[named]
    targets[named] = np.where(
        symbols.has_address[index], symbols.values[index] + rows.addends[named], -1
    )
    offsets = np.where(direct, rows.addend_offsets, -1)
    return Words(rows.places, targets, offsets, np.ones_like(targets))


def _matching_words(binary: Binary, area: Section, static: StaticRelocations) -> Words:
    """In a fixed-address program any eight bytes may be a pointer, aligned or not."""
    values = windows(binary.content(area), "<i8")
    code = binary.code_areas
    bare = values & ADDRESS_MASK
    matches = (bare >= code[0].address) & (bare <= code[-1].end)
    aligned = slice(-area.address % 8, None, 8)  # Only these are tried as pointers to data.
    lowest, last = binary.loads[0].address, binary.loads[-1]
    matches[aligned] |= (bare[aligned] >= lowest) & (bare[aligned] < last.address + last.file_size)
    matches[aligned] |= np.isin(values[aligned], joined([binary.image_ends, binary.data_ends]))
    at = np.flatnonzero(matches)
    proven = find(static.absolute, at + area.address) >= 0
    columns = (at + area.address, values[at], at + area.offset, proven)
    return Words(*(column.astype(np.int64) for column in columns))
