"""Finding room for more program headers.

`strip` and `objcopy` put the table right after the ELF header whatever the file says, so it has
to grow where it is. What follows it is moved to the new segment if only the loader refers to it.
A first segment that is too short grows into its padding. Failing that,
a fixed-address program gets a page in front of its first segment.
"""

from dataclasses import dataclass
from enum import Enum, auto

from bolt_py.arrays import Ints, align_up, between
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.file_layout import Span
from bolt_py.elf.headers import FILE_HEADER, SEGMENT_HEADER

MOVABLE_SEGMENTS = (c.PT_INTERP, c.PT_NOTE, c.PT_GNU_PROPERTY)
MOVABLE_TAGS = [c.DT_HASH, c.DT_GNU_HASH, c.DT_SYMTAB, c.DT_STRTAB, c.DT_VERSYM, c.DT_VERDEF]
MOVABLE_TAGS += [c.DT_VERNEED, c.DT_RELA, c.DT_JMPREL]
UNIT_ALIGNMENT = 8
LOWEST_ADDRESS = 0x10000  # The usual vm.mmap_min_addr.


class Where(Enum):
    IN_PLACE = auto()
    IN_FRONT = auto()
    IN_NEW_SEGMENT = auto()  # Does not survive strip.


@dataclass(frozen=True)
class HeaderPlan:
    where: Where
    size: int  # Of the new table.
    evicted: tuple[Span, ...] = ()  # Units: bytes that move together.
    kept: Span | None = None  # The unit with the build id, if it fits right after the table.
    kept_at: int = 0

    @property
    def end(self) -> int:
        """The offset up to which the start of the old image is overwritten."""
        if self.kept:
            return self.kept_at + self.kept.end - self.kept.start
        return FILE_HEADER.size + self.size * (self.where is Where.IN_PLACE)


def plan_headers(binary: Binary, added: int, referenced: Ints) -> HeaderPlan:
    """`referenced` holds the addresses that the program itself uses, sorted."""
    size, first = (len(binary.segments) + added) * SEGMENT_HEADER.size, binary.loads[0]
    if first.offset == 0 and (binary.sections or binary.header.segment_table == FILE_HEADER.size):
        units = [
            unit
            for unit in _movable_units(binary)
            if not between(referenced, first.address + unit.start, first.address + unit.end)
        ]
        end = FILE_HEADER.size + size
        if (evicted := _evict(binary, units, end)) is not None:
            return _keep_build_id(binary, units, evicted, size)
    fits = FILE_HEADER.size + size <= c.PAGE_SIZE and first.address >= LOWEST_ADDRESS + c.PAGE_SIZE
    if fits and first.offset == 0 and not binary.is_position_independent:
        return HeaderPlan(Where.IN_FRONT, size)
    return HeaderPlan(Where.IN_NEW_SEGMENT, size)


def _movable_units(binary: Binary) -> list[Span]:
    spans = [(s.offset, s.file_size) for s in binary.segments if s.type in MOVABLE_SEGMENTS]
    sizes = {c.DT_RELA: c.DT_RELASZ, c.DT_JMPREL: c.DT_PLTRELSZ}
    for area in binary.areas if binary.sections else ():
        for tag in MOVABLE_TAGS:
            whole = tag not in sizes or binary.dynamic.get(sizes[tag]) == area.size
            if binary.dynamic.get(tag) == area.address and whole:
                spans.append((area.offset, area.size))
    units: list[Span] = []
    for start, size in sorted(spans):
        if units and start < units[-1].end:
            units[-1] = Span(units[-1].start, max(units[-1].end, start + size))
        elif size:
            units.append(Span(start, start + size))
    return [unit for unit in units if unit.end <= binary.loads[0].file_size]


def _evict(binary: Binary, units: list[Span], end: int) -> tuple[Span, ...] | None:
    """The units that lie before `end`, or None if anything else does."""
    evicted = tuple(unit for unit in units if unit.start < end)
    reached = FILE_HEADER.size + len(binary.segments) * SEGMENT_HEADER.size
    if end > _room_in_first_segment(binary):
        return None
    if binary.sections:
        if any(stray.offset < end for stray in binary.strays):
            return None
        for area in binary.areas:
            inside = any(u.start <= area.offset <= u.end - area.size for u in evicted)
            if area.offset < max([end, *(unit.end for unit in evicted)]) and not inside:
                return None
        return evicted
    for unit in evicted:  # Without sections, only gaps for alignment are known to be free.
        if not 0 <= unit.start - reached < UNIT_ALIGNMENT:
            return None
        reached = unit.end
    return evicted if reached >= min(end, binary.loads[0].file_size) else None


def _room_in_first_segment(binary: Binary) -> int:
    """Its size, or that of its pages if nothing else uses them."""
    first, *others = binary.loads
    size = align_up(first.file_size, c.PAGE_SIZE)
    is_alone = all(s.offset >= size and s.address >= first.address + size for s in others)
    padding = binary.data[first.file_size : size]
    is_free = first.file_size == first.memory_size and not any(padding)
    return size if others and is_alone and is_free else first.file_size


def _keep_build_id(
    binary: Binary, units: list[Span], evicted: tuple[Span, ...], size: int
) -> HeaderPlan:
    """Core dumps hold only a file's first page, so the note stays there if that is cheap."""
    note = binary.build_id_note
    unit = next((u for u in evicted if note and u.start <= note.offset < u.end), None)
    if unit:
        start = align_up(FILE_HEADER.size + size, UNIT_ALIGNMENT) + unit.start % UNIT_ALIGNMENT
        more = _evict(binary, units, start + unit.end - unit.start)
        cheap = max(1 << 14, len(binary.data) // 500)
        if more and more[-1].end - evicted[-1].end <= cheap:
            others = tuple(other for other in more if other != unit)
            return HeaderPlan(Where.IN_PLACE, size, others, unit, start)
    return HeaderPlan(Where.IN_PLACE, size, evicted)
