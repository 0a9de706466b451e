"""Putting the output together: the old image, the new segments, and the sections not loaded."""

import hashlib
import struct
from collections.abc import Callable
from dataclasses import replace

from bolt_py.elf import constants as c
from bolt_py.elf.binary import NOTE_HEADER, Binary
from bolt_py.elf.file_layout import Chunks, lay_out_segments
from bolt_py.elf.header_room import (
    MOVABLE_SEGMENTS,
    MOVABLE_TAGS,
    UNIT_ALIGNMENT,
    HeaderPlan,
    Unit,
    Where,
)
from bolt_py.elf.headers import FILE_HEADER, SECTION_HEADER, Section, Segment, raw
from bolt_py.elf.segment_builder import SegmentBuilder

OLD_PREFIX = ".bolt.org"
BUILD_ID_SIZE = 20
MAX_FILE_ALIGNMENT = 64


def count_added_headers(binary: Binary, segments: int) -> int:
    return segments + (not binary.segment(c.PT_GNU_EH_FRAME)) + (not binary.build_id)


class Writer:
    """Call `make_room` first, `add_segment` for each new segment, and `finish` last."""

    def __init__(self, binary: Binary, plan: HeaderPlan) -> None:
        self._binary, self._plan = binary, plan
        loaded = max(s.offset + s.file_size for s in binary.segments if s.file_size)
        self.image = bytearray(memoryview(binary.data)[:loaded])
        self.sections = list(binary.sections)
        self._segments = list(binary.segments)
        self._contents: dict[int, bytes] = {}  # Of changed sections that are not loaded.
        self._new: list[SegmentBuilder] = []
        self._moves: list[tuple[Unit, int]] = []  # With the new address.
        self._table_address = 0
        self._build_id_address = 0

    def make_room(self, read_only: SegmentBuilder) -> None:
        """Move what is in the way of the program headers. The image must have its patches."""
        plan, image, origin = self._plan, self.image, self._binary.loads[0].address
        for unit in plan.evicted:
            skip = bytes(unit.start % UNIT_ALIGNMENT)
            address = read_only.append(skip + image[unit.start : unit.end], UNIT_ALIGNMENT)
            self._moves.append((unit, address + len(skip)))
        if plan.kept:
            content = image[plan.kept.start : plan.kept.end]
            image[plan.kept_at : plan.kept_at + len(content)] = content
            self._moves.append((plan.kept, origin + plan.kept_at))
        for tag, value, offset in self._binary.dynamic_entries:
            if tag in MOVABLE_TAGS:
                struct.pack_into("<Q", image, offset, self.moved(value))
        if plan.where is Where.IN_NEW_SEGMENT:
            self._table_address = read_only.add(".bolt.headers", bytes(plan.size), 8)
        if not self._binary.build_id:
            note = NOTE_HEADER.pack(4, BUILD_ID_SIZE, c.NT_GNU_BUILD_ID) + b"GNU\0"
            address = read_only.add(
                ".note.gnu.build-id", note + bytes(BUILD_ID_SIZE), 4, c.SHT_NOTE
            )
            self._build_id_address = address + len(note)
            size = len(note) + BUILD_ID_SIZE
            self._segments.append(Segment(c.PT_NOTE, c.PF_R, 0, address, address, size, size, 4))

    def moved(self, address: int) -> int:
        """Where `make_room` has put what was at an address."""
        offset = address - self._binary.loads[0].address
        moves = (new + offset - u.start for u, new in self._moves if u.start <= offset < u.end)
        return next(moves, address)

    def add_segment(self, segment: SegmentBuilder) -> None:
        self._new.append(segment)
        for section in segment.sections:
            if (index := self.index_of(section.name)) is not None:
                self.sections[index] = replace(self.sections[index], name=OLD_PREFIX + section.name)
            self.sections.append(section)

    def index_of(self, name: str) -> int | None:
        return next((i for i, section in enumerate(self.sections) if section.name == name), None)

    def set_section(self, name: str, content: bytes, **changes: int) -> int:
        """Replace or add a section that is not loaded. Returns its index."""
        if (index := self.index_of(name)) is None:
            index = len(self.sections)
            self.sections.append(Section(name, c.SHT_PROGBITS))
        self.replace_section(index, content, **changes)
        return index

    def replace_section(self, index: int, content: bytes, **changes: int) -> None:
        self._contents[index] = content
        self.sections[index] = replace(self.sections[index], size=len(content), **changes)  # type: ignore[arg-type]

    def finish(self, max_padding: int) -> bytes:
        binary, file = self._binary, Chunks()
        if self._plan.where is Where.IN_FRONT:
            file.append(bytearray(c.PAGE_SIZE), 1)
        old = self._shift_old_segments(file.size)
        loads = lay_out_segments(
            file, self.image, old, self._new, binary.code_areas[0], max_padding
        )

        def offset_of(address: int) -> int:
            load = next((load for load in reversed(loads) if load.address <= address), loads[0])
            return address - load.address + load.offset

        table, table_offset = self._program_headers(loads, offset_of)
        header = binary.header._replace(segment_table=table_offset, segment_count=len(table))
        if binary.sections:
            section_table = self._append_sections(file, offset_of)
            header = header._replace(section_table=section_table, section_count=len(self.sections))
        file.append(self._trailer(), 1)
        file.overwrite(0, FILE_HEADER.pack(*header))
        file.overwrite(table_offset, b"".join(segment.pack() for segment in table))
        self._stamp_build_id(file, offset_of)
        return b"".join(file.chunks)

    def _shift_old_segments(self, shift: int) -> list[Segment]:
        loads = list(self._binary.loads)
        if shift:
            loads = [replace(s, offset=s.offset + shift, alignment=c.PAGE_SIZE) for s in loads]
            first = loads[0]
            address, sizes = (
                first.address - shift,
                (first.file_size + shift, first.memory_size + shift),
            )
            loads[0] = Segment(c.PT_LOAD, first.flags, 0, address, address, *sizes, c.PAGE_SIZE)
            if self._binary.sections:  # Code may refer to the old header, so strip must keep it.
                size = self._binary.areas[0].address - first.address
                name = f"{OLD_PREFIX}.headers"
                self.sections.append(
                    Section(name, c.SHT_PROGBITS, c.SHF_ALLOC, first.address, 0, size)
                )
        return loads

    def _program_headers(
        self, loads: list[Segment], offset_of: Callable[[int], int]
    ) -> tuple[list[Segment], int]:
        def placed(segment: Segment, address: int, size: int) -> Segment:
            place = offset_of(address), address, address
            return Segment(segment.type, segment.flags, *place, size, size, segment.alignment)

        table_address = self._table_address or loads[0].address + FILE_HEADER.size
        search_table = next(s for s in self.sections if s.name == ".eh_frame_hdr")
        others = list(self._segments)
        if not self._binary.segment(c.PT_GNU_EH_FRAME):
            others.append(Segment(c.PT_GNU_EH_FRAME, c.PF_R, 0, 0, 0, 0, 0, 4))
        table: list[Segment] = []
        for segment in others:
            if segment.type == c.PT_LOAD:
                table += loads
                loads = []
            elif segment.type == c.PT_PHDR:
                table.append(placed(segment, table_address, self._plan.size))
            elif segment.type == c.PT_GNU_EH_FRAME:
                table.append(placed(segment, search_table.address, search_table.size))
            elif segment.type in MOVABLE_SEGMENTS and segment.address and segment.memory_size:
                table.append(placed(segment, self.moved(segment.address), segment.file_size))
            elif segment.memory_size and segment.address:
                table.append(replace(segment, offset=self._shifted(segment, offset_of)))
            else:
                table.append(segment)
        return table, offset_of(table_address)

    def _shifted(self, old: Segment | Section, offset_of: Callable[[int], int]) -> int:
        """The new offset of what lies in an old segment, whether the file holds it or not."""
        loads = self._binary.loads
        load = next((load for load in reversed(loads) if load.address <= old.address), loads[0])
        return old.offset + offset_of(load.address) - load.offset

    def _append_sections(self, file: Chunks, offset_of: Callable[[int], int]) -> int:
        """Returns the offset of the section header table."""
        old, names_index = self._binary.sections, self._binary.header.names_index
        shared = any(s.type == c.SHT_SYMTAB and s.link == names_index for s in self.sections)
        names = bytearray(self._content(names_index) if shared else b"\0")
        name_offsets = []
        for section in self.sections:
            name_offsets.append(len(names) if section.name else 0)
            names += raw(section.name) + b"\0" * bool(section.name)
        self.replace_section(names_index, bytes(names))
        table = []
        for index, section in enumerate(self.sections):
            if section.flags & c.SHF_ALLOC and index < len(old) and not section.is_loaded:
                section = replace(section, offset=self._shifted(section, offset_of))
            elif section.flags & c.SHF_ALLOC:
                address = self.moved(section.address)
                section = replace(section, address=address, offset=offset_of(address))
            elif section.type != c.SHT_NULL:
                alignment = min(max(1, section.alignment), MAX_FILE_ALIGNMENT)
                section = replace(section, offset=file.append(self._content(index), alignment))
            table.append(section.pack(name_offsets[index]))
        return file.append(b"".join(table), 8)

    def _content(self, index: int) -> bytes | memoryview:
        if index in self._contents:
            return self._contents[index]
        section = self.sections[index]
        return memoryview(self._binary.data)[section.offset : section.offset + section.file_size]

    def _trailer(self) -> bytes:
        """What follows all that the headers describe, such as an appended archive."""
        binary = self._binary
        ends = [len(self.image), *(s.offset + s.file_size for s in binary.sections if s.file_size)]
        ends.append(binary.header.section_table + len(binary.sections) * SECTION_HEADER.size)
        return binary.data[max(ends) :]

    def _stamp_build_id(self, file: Chunks, offset_of: Callable[[int], int]) -> None:
        binary, digest = self._binary, hashlib.shake_128()
        for chunk in file.chunks:
            digest.update(hashlib.sha1(chunk).digest())
        address, size = self._build_id_address, BUILD_ID_SIZE
        if not address and (note := binary.build_id_note):
            size = len(note.description)
            for load in binary.loads:
                if load.offset <= note.offset < load.offset + load.file_size:
                    address = self.moved(note.offset - load.offset + load.address)
        if address:
            file.overwrite(offset_of(address), digest.digest(size))
