"""An input file: its bytes, its headers, and the way from an address to a file offset."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bolt_py.arrays import Bools, Ints, align_up, distinct, find_range, ints
from bolt_py.elf import constants as c
from bolt_py.elf.headers import (
    DATA_TYPES,
    FileHeader,
    Section,
    Segment,
    read_file_header,
    read_sections,
    read_segments,
)
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError
from bolt_py.files import open_input

MAX_FILE_SIZE = 16 << 30
NOTE_HEADER = struct.Struct("<III")
DYNAMIC_ENTRY = struct.Struct("<qQ")


class Note(NamedTuple):
    owner: bytes
    type: int
    offset: int  # Of the description, in the file.
    description: bytes


@dataclass(frozen=True)
class Binary:
    path: Path
    data: bytes
    header: FileHeader
    segments: list[Segment]
    sections: list[Section]

    @property
    def is_position_independent(self) -> bool:
        """Whether it is loaded at an address that the system chooses."""
        return self.header.type == c.ET_DYN

    @cached_property
    def loads(self) -> list[Segment]:
        loads = (s for s in self.segments if s.type == c.PT_LOAD and s.memory_size)
        return sorted(loads, key=lambda load: load.address)

    @cached_property
    def image_ends(self) -> Ints:
        """What the symbol `end` may be, sorted. Linkers can round it up to a word."""
        ends = ints([load.address + load.memory_size for load in self._last_loads])
        return distinct(*(ends + extra for extra in range(8)))

    @cached_property
    def data_ends(self) -> Ints:
        """What `edata` and `__bss_start` may be, sorted."""
        starts = [section.address for section in self.sections if section.name == ".bss"]
        return distinct(ints([*starts, *(s.address + s.file_size for s in self._last_loads)]))

    @property
    def _last_loads(self) -> list[Segment]:
        """Those that the linker may have put last. Editors such as patchelf add more after .bss."""
        return [s for s in self.loads[:-1] if s.memory_size > s.file_size] + self.loads[-1:]

    @cached_property
    def mapped(self) -> list[Segment]:
        """The loads, joined where one continues another: patchelf lays tables across two."""
        joined = self.loads[:1]
        for load in self.loads[1:]:
            last = joined[-1]
            if load.address - last.address == load.offset - last.offset == last.file_size:
                joined[-1] = replace(last, file_size=last.file_size + load.file_size)
            else:
                joined.append(load)
        return joined

    @cached_property
    def strays(self) -> frozenset[Section]:
        """Notes and loader's tables that claim to be loaded where they are not.

        Editors of ELF files leave them behind, and the program runs, as no loader reads sections.
        """
        return frozenset(
            section
            for section in self.sections
            if section.is_loaded
            and not section.is_code
            and (
                section.type not in (*DATA_TYPES, c.SHT_X86_64_UNWIND) or section.name == ".interp"
            )
            and self.offset_of(section.address, section.size) != section.offset
        )

    @cached_property
    def areas(self) -> list[Section]:
        """The loaded sections by address or, in a file without sections, one for each segment."""
        if self.sections:
            loaded = (s for s in self.sections if s.is_loaded and s not in self.strays)
            return sorted(loaded, key=lambda section: section.address)
        kinds = {0: (".rodata", 0), c.PF_W: (".data", c.SHF_WRITE)}
        areas = []
        for load in self.loads:
            name, flags = kinds.get(load.flags & ~c.PF_R, (".text", c.SHF_EXECINSTR))
            place = (load.address, load.offset, load.file_size)
            areas.append(Section(name, c.SHT_PROGBITS, flags | c.SHF_ALLOC, *place))
        return [area for area in areas if area.size]

    @cached_property
    def code_areas(self) -> list[Section]:
        return [area for area in self.areas if area.is_code]

    def segment(self, kind: int) -> Segment | None:
        return next((segment for segment in self.segments if segment.type == kind), None)

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def content(self, section: Section) -> bytes:
        return self.data[section.offset : section.offset + section.file_size]

    def aligned_words(self, section: Section) -> Ints:
        skip = min(-section.address % 8, section.size)
        return np.frombuffer(self.data, "<i8", (section.size - skip) // 8, section.offset + skip)

    def offset_of(self, address: int, size: int = 1) -> int | None:
        for load in self.mapped:
            if load.address <= address <= load.address + load.file_size - size:
                return address - load.address + load.offset
        return None

    def offsets_of(self, addresses: Ints, size: int = 1) -> Ints:
        """The file offset of each address, or -1 where the file holds no such bytes."""
        starts = ints([load.address for load in self.mapped])
        ends = starts + ints([load.file_size for load in self.mapped]) - (size - 1)
        shifts = ints([load.offset for load in self.mapped]) - starts
        index = find_range(starts, ends, addresses)
        return np.where(index >= 0, addresses + shifts[index], -1)

    def read(self, address: int, size: int) -> bytes:
        """The bytes at an address, or none if the file does not hold them all."""
        offset = self.offset_of(address, size)
        return b"" if offset is None else self.data[offset : offset + size]

    def reader(self, address: int, what: str) -> Reader:
        """A reader from `address` to the end of the section that holds it."""
        for area in self.areas:
            if area.address <= address < area.end:
                if area not in self._contents:
                    self._contents[area] = self.content(area)
                data, where = self._contents[area], f"{self.path}: {area.name}"
                return Reader(where, data, address - area.address, area.size, area.address)
        raise BadInputError(f"{self.path}: {what} at {address:#x} lies outside the file's sections")

    @cached_property
    def _contents(self) -> dict[Section, bytes]:
        return {}

    @cached_property
    def dynamic_entries(self) -> list[tuple[int, int, int]]:
        """The tag, the value and the value's file offset, for each entry of PT_DYNAMIC."""
        entries = []
        if segment := self.segment(c.PT_DYNAMIC):
            table = self._file_reader(segment.offset, segment.file_size)
            while table.left >= DYNAMIC_ENTRY.size:
                tag, value = table.unpack(DYNAMIC_ENTRY, "a dynamic entry")
                if not tag:
                    break
                entries.append((tag, value, table.offset - 8))
        return entries

    @cached_property
    def dynamic(self) -> dict[int, int]:
        return {tag: value for tag, value, _ in self.dynamic_entries}

    @cached_property
    def notes(self) -> list[Note]:
        """A table ends at a note that is cut short, as postject and patchelf leave them."""
        places = [(s.offset, s.size, s.alignment) for s in self.sections if s.type == c.SHT_NOTE]
        if not self.sections:
            segments = [s for s in self.segments if s.type == c.PT_NOTE]
            places = [(s.offset, s.file_size, 4) for s in segments]  # mold mixes alignments.
        notes: list[Note] = []
        for offset, size, alignment in places:
            with suppress(BadInputError):
                notes += _read_notes(self._file_reader(offset, size), 8 if alignment == 8 else 4)
        return notes

    @cached_property
    def build_id_note(self) -> Note | None:
        wanted = (b"GNU", c.NT_GNU_BUILD_ID)
        return next((note for note in self.notes if (note.owner, note.type) == wanted), None)

    @property
    def build_id(self) -> bytes:
        return self.build_id_note.description if self.build_id_note else b""

    def _file_reader(self, offset: int, size: int) -> Reader:
        return Reader(str(self.path), self.data, offset, offset + size)


def within(areas: list[Section], addresses: Ints) -> Bools:
    """Which addresses lie in one of the areas."""
    areas = sorted(areas, key=lambda area: area.address)
    starts, ends = ints([area.address for area in areas]), ints([area.end for area in areas])
    return find_range(starts, ends, addresses) >= 0


def _read_notes(reader: Reader, step: int) -> Iterator[Note]:
    offset = reader.offset
    while reader.left >= NOTE_HEADER.size:
        owner_size, description_size, kind = reader.unpack(NOTE_HEADER, "a note")
        owner = reader.take(owner_size, "a note's owner").rstrip(b"\0")
        reader.skip(min(reader.left, (offset - reader.offset) % step), "padding")
        start = reader.offset
        yield Note(owner, kind, start, reader.take(description_size, "a note"))
        reader.offset = min(reader.end, offset + align_up(reader.offset - offset, step))


def read_binary(path: Path) -> Binary:
    with open_input(path) as file:
        read_file_header(Reader.over(str(path), file.read(c.PAGE_SIZE)))
        if file.seek(0, io.SEEK_END) > MAX_FILE_SIZE:
            raise BadInputError(f"{path}: larger than the limit of {MAX_FILE_SIZE >> 30} GiB")
        file.seek(0)
        return parse_binary(path, file.read())


def parse_binary(path: Path, data: bytes) -> Binary:
    file = Reader.over(str(path), data)
    header = read_file_header(file)
    binary = Binary(path, data, header, read_segments(file, header), read_sections(file, header))
    reached = 0
    for area in binary.areas:
        if area.address < reached or binary.offset_of(area.address, area.size) != area.offset:
            place = f"section {area.name!r} at {area.address:#x}"
            raise BadInputError(f"{path}: {place} disagrees with the program headers")
        reached = area.end
    return binary
