"""The output's program header table."""

from collections.abc import Callable
from dataclasses import replace

from bolt_py.elf import constants as c
from bolt_py.elf.file_layout import Layout
from bolt_py.elf.header_room import MOVABLE_SEGMENTS
from bolt_py.elf.headers import SEGMENT_HEADER, Section, Segment


def make_table(
    old: list[Segment],
    added: list[Segment],
    layout: Layout,
    address: int,
    search_table: Section,
    moved: Callable[[int], int],
) -> list[Segment]:
    """The `old` headers brought up to date, and then the `added` ones, for a table at `address`."""

    def placed(segment: Segment, address: int, size: int) -> Segment:
        place = layout.offset_of(address), address, address
        return Segment(segment.type, segment.flags, *place, size, size, segment.alignment)

    table, loads = list[Segment](), layout.loads
    for segment in old:
        is_movable = segment.type in MOVABLE_SEGMENTS and segment.file_size
        if segment.type == c.PT_LOAD:
            table += loads
            loads = []
        elif is_movable and segment.address and moved(segment.address) != segment.address:
            table.append(placed(segment, moved(segment.address), segment.file_size))
        elif segment.memory_size or segment.file_size:
            is_placed = segment.address or segment.file_size  # PT_GNU_STACK has only a size.
            table.append(replace(segment, offset=layout.shifted(segment.offset) * bool(is_placed)))
        else:
            table.append(segment)
    table += [placed(segment, segment.address, segment.file_size) for segment in added]
    if not any(segment.type == c.PT_GNU_EH_FRAME for segment in table):
        table.append(Segment(c.PT_GNU_EH_FRAME, c.PF_R, 0, 0, 0, 0, 0, 4))
    places = {
        c.PT_PHDR: (address, len(table) * SEGMENT_HEADER.size),
        c.PT_GNU_EH_FRAME: (search_table.address, search_table.size),
    }
    return [placed(s, *places[s.type]) if s.type in places else s for s in table]


def as_seen_from(table: list[Segment], header_address: int, address: int) -> list[Segment]:
    """The table, at `address`, for a program that takes its old ELF header for the file's start."""
    seen = []
    for segment in table:
        if segment.type == c.PT_PHDR:
            segment = replace(segment, address=address, physical_address=address)
        elif segment.type == c.PT_LOAD and (skip := header_address - segment.address) > 0:
            sizes = segment.file_size - skip, segment.memory_size - skip
            place = 0, header_address, header_address
            segment = Segment(c.PT_LOAD, segment.flags, *place, *sizes, c.PAGE_SIZE)
        seen.append(replace(segment, offset=max(0, segment.address - header_address)))
    return seen


def pack_table(table: list[Segment]) -> bytes:
    return b"".join(segment.pack() for segment in table)
