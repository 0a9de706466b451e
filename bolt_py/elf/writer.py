"""Putting the output together: the old image, the new segments, and the sections not loaded."""

import hashlib
import struct
from dataclasses import replace
from typing import Any, NamedTuple

from bolt_py.elf import constants as c
from bolt_py.elf.binary import NOTE_HEADER, Binary
from bolt_py.elf.file_layout import Chunks, Layout, Span, lay_out_segments
from bolt_py.elf.header_room import MOVABLE_TAGS, UNIT_ALIGNMENT, HeaderPlan, Where
from bolt_py.elf.headers import FILE_HEADER, Section, Segment
from bolt_py.elf.holes import cut_loads, find_unloaded_gaps
from bolt_py.elf.interpreters import stored_bss
from bolt_py.elf.program_headers import as_seen_from, make_table, pack_table
from bolt_py.elf.section_table import add_names, place_old_section
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.elf.trailer import end_file, start_file
from bolt_py.errors import UnsupportedError

OLD_PREFIX = ".bolt.org"
BUILD_ID_SIZE = 20
MAX_FILE_ALIGNMENT = 64
MAX_PADDING_FOR_TABLE = 1 << 26


class Move(NamedTuple):
    old: int
    size: int
    new: int


class Writer:
    """Call `move_table` first, then `make_room`, `add_segment` for each, and `finish` last."""

    def __init__(self, binary: Binary, plan: HeaderPlan, holes: list[Span]) -> None:
        self._binary, self._plan, self._holes = binary, plan, holes
        loaded = max(s.offset + s.file_size for s in binary.segments if s.file_size)
        self.image = bytearray(memoryview(binary.data)[: max(loaded, plan.end)])
        self.sections = list(binary.sections)
        self.warnings: list[str] = []
        self._contents: dict[int, bytes] = {}  # Of changed sections that are not loaded.
        self._new: list[SegmentBuilder] = []
        self._notes: list[Segment] = []
        self._moves: list[Move] = []
        self._table_address = 0  # Of program headers in the new segment.

    def move_table(self, section: Section, content: bytes, read_only: SegmentBuilder) -> None:
        """Give one of the loader's tables a new place and content."""
        address = read_only.append(content, UNIT_ALIGNMENT)
        self._moves.append(Move(section.address, section.size, address))
        self.sections[self.sections.index(section)] = replace(section, size=len(content))

    def make_room(self, read_only: SegmentBuilder) -> None:
        """Move what is in the way of the program headers. The image must have its patches."""
        plan, image, origin = self._plan, self.image, self._binary.loads[0].address
        for start, end in plan.evicted:
            if self.moved(origin + start) == origin + start:
                skip = bytes(start % UNIT_ALIGNMENT)
                address = read_only.append(skip + image[start:end], UNIT_ALIGNMENT)
                self._moves.append(Move(origin + start, end - start, address + len(skip)))
        if plan.kept:
            content = image[plan.kept.start : plan.kept.end]
            image[plan.kept_at : plan.kept_at + len(content)] = content
            self._moves.append(Move(origin + plan.kept.start, len(content), origin + plan.kept_at))
        for tag, value, offset in self._binary.dynamic_entries:
            if tag in MOVABLE_TAGS:
                struct.pack_into("<Q", image, offset, self.moved(value))
        if plan.where is not Where.IN_PLACE:
            self._table_address = read_only.add(".bolt.headers", bytes(plan.size), 8)
        if not self._binary.build_id:
            note = NOTE_HEADER.pack(4, BUILD_ID_SIZE, c.NT_GNU_BUILD_ID) + b"GNU\0"
            note += bytes(BUILD_ID_SIZE)
            address = read_only.add(".note.gnu.build-id", note, 4, c.SHT_NOTE)
            self._notes.append(Segment(c.PT_NOTE, c.PF_R, 0, address, 0, len(note), len(note), 4))

    def moved(self, address: int) -> int:
        """Where `move_table` or `make_room` has put what was at an address."""
        moves = (new + address - old for old, size, new in self._moves if 0 <= address - old < size)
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

    def replace_section(self, index: int, content: bytes, **changes: Any) -> None:
        self._contents[index] = content
        self.sections[index] = replace(self.sections[index], size=len(content), **changes)

    def remove_section(self, index: int) -> None:
        """Its header stays, inactive, because loaded symbols name sections by index."""
        self.sections[index] = Section("", c.SHT_NULL, alignment=0)

    def finish(self, max_padding: int, reads_own_header: bool = False) -> bytes:
        binary, file = self._binary, start_file(self._binary)
        trailer = file.pinned
        layout = self._lay_out(file, max_padding)
        in_new_segment = self._plan.where is Where.IN_NEW_SEGMENT
        address = (
            self._table_address if in_new_segment else layout.loads[0].address + FILE_HEADER.size
        )
        search_table = next(s for s in self.sections if s.name == ".eh_frame_hdr")
        table = make_table(binary.segments, self._notes, layout, address, search_table, self.moved)
        offset = layout.offset_of(address)
        header = binary.header._replace(segment_table=offset, segment_count=len(table))
        if in_new_segment:
            self._warn_of_far_table(address - offset, reads_own_header)
        if self._plan.where is Where.IN_FRONT:
            self._update_old_header(file, layout, table)
        if binary.sections:
            section_table = end_file(file, self._append_sections(file, layout), trailer)
            header = header._replace(section_table=section_table, section_count=len(self.sections))
        elif trailer:
            end_file(file, b"", trailer)
        file.overwrite(0, FILE_HEADER.pack(*header))
        file.overwrite(offset, pack_table(table))
        self._stamp_build_id(file, layout)
        return b"".join(file.chunks)

    def _lay_out(self, file: Chunks, max_padding: int) -> Layout:
        binary, where, wanted = self._binary, self._plan.where, {}
        first, *loads = cut_loads(binary.loads, self._holes)
        if self._plan.end > first.offset + first.file_size:
            first = replace(first, file_size=self._plan.end, memory_size=self._plan.end)
        loads.insert(0, first)
        if zeros := stored_bss(binary):
            self.image += bytes(zeros)
            loads[-1] = replace(loads[-1], file_size=loads[-1].memory_size)
        if where is Where.IN_FRONT:
            file.append(bytearray(c.PAGE_SIZE), 1)
        elif where is Where.IN_NEW_SEGMENT:  # Old kernels add e_phoff to the header's address.
            tables = self._new[1].address
            offset = tables - first.address + first.offset
            if offset - len(self.image) - len(self._new[0].data) <= MAX_PADDING_FOR_TABLE:
                wanted[tables] = offset
        front, text = file.size, binary.code_areas[0]
        unused = self._holes + find_unloaded_gaps(binary, self._plan.end)
        layout = lay_out_segments(
            file, self.image, loads, unused, self._new, wanted, text, max_padding
        )
        if layout.shifted(0) != front:
            raise UnsupportedError(
                f"{binary.path}: the data appended to it leaves no room for more program headers"
            )
        if front:
            address = first.address - front
            sizes = first.file_size + front, first.memory_size + front
            layout.loads[0] = Segment(c.PT_LOAD, first.flags, 0, address, address, *sizes, front)
        return layout

    def _warn_of_far_table(self, base: int, reads_own_header: bool) -> None:
        """`base` is where the ELF header would have to be for e_phoff to lead to the table."""
        binary, problem = self._binary, "the program headers had no room to grow"
        needs = ""
        if base != binary.loads[0].address - binary.loads[0].offset:
            if reads_own_header:
                raise UnsupportedError(f"{binary.path}: {problem}, and the program reads them")
            needs = "needs Linux 5.18 or later, and "
        self.warnings.append(f"{problem}: the output {needs}must not be stripped")

    def _update_old_header(self, file: Chunks, layout: Layout, table: list[Segment]) -> None:
        """`__ehdr_start` still names the old ELF header, so that gets a true table of its own."""
        binary, address = self._binary, self._table_address
        first = binary.loads[0]
        seen = as_seen_from(table, first.address, address)
        header = binary.header._replace(
            segment_table=address - first.address, segment_count=len(seen)
        )
        file.overwrite(layout.offset_of(first.address), FILE_HEADER.pack(*header))
        file.overwrite(layout.offset_of(address), pack_table(seen))
        if binary.sections:  # Strip keeps only what is in a section.
            size = min(binary.areas[0].address - first.address, first.file_size)
            place = first.address, 0, size
            self.sections.append(
                Section(f"{OLD_PREFIX}.headers", c.SHT_PROGBITS, c.SHF_ALLOC, *place)
            )

    def _append_sections(self, file: Chunks, layout: Layout) -> bytes:
        """Returns the section header table."""
        names_index = self._binary.header.names_index
        shared = any(s.type == c.SHT_SYMTAB and s.link == names_index for s in self.sections)
        names = bytearray(self._content(names_index) if shared else b"\0")
        name_offsets = add_names(names, self.sections)
        self.replace_section(names_index, bytes(names))
        return b"".join(
            self._place_section(index, file, layout).pack(name_offset)
            for index, name_offset in enumerate(name_offsets)
        )

    def _place_section(self, index: int, file: Chunks, layout: Layout) -> Section:
        binary, section = self._binary, self.sections[index]
        old = binary.sections[index] if index < len(binary.sections) else None
        if section.type == c.SHT_NULL:
            return section
        is_outside = old in binary.strays and section.offset + section.size > len(self.image)
        if is_outside or not section.flags & c.SHF_ALLOC:
            alignment = min(max(1, section.alignment), MAX_FILE_ALIGNMENT)
            return replace(section, offset=file.append(self._content(index), alignment))
        address = self.moved(section.address) if section.is_loaded else section.address
        if old and (address == old.address or old in binary.strays):
            return place_old_section(binary, old, section, layout, self._holes)
        return replace(section, address=address, offset=layout.offset_of(address))

    def _content(self, index: int) -> bytes | memoryview:
        if index in self._contents:
            return self._contents[index]
        section = self.sections[index]
        return memoryview(self._binary.data)[section.offset : section.offset + section.file_size]

    def _stamp_build_id(self, file: Chunks, layout: Layout) -> None:
        binary, digest = self._binary, hashlib.shake_128()
        for chunk in file.chunks:
            digest.update(hashlib.sha1(chunk).digest())
        if self._notes:
            end = self._notes[0].address + self._notes[0].file_size
            file.overwrite(layout.offset_of(end - BUILD_ID_SIZE), digest.digest(BUILD_ID_SIZE))
        elif note := binary.build_id_note:
            offset, units = layout.shifted(note.offset), (*self._plan.evicted, self._plan.kept)
            if any(unit and unit.start <= note.offset < unit.end for unit in units):
                offset = layout.offset_of(self.moved(binary.loads[0].address + note.offset))
            if note.offset < len(self.image):
                file.overwrite(offset, digest.digest(len(note.description)))
