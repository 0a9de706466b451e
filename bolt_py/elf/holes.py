"""Cutting dead sections out of the old segments. Their addresses are left unmapped."""

import re
from dataclasses import replace
from itertools import groupby

from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.file_layout import Span, file_alignment
from bolt_py.elf.header_room import MOVABLE_SEGMENTS
from bolt_py.elf.headers import Section, Segment

MIN_SAVING = 1 << 14  # Less is not worth a program header and a mapping.
NEEDS_GLIBC_2_31 = re.compile(rb"\0GLIBC_2\.(3[1-9]|[4-9]\d)")


def find_holes(binary: Binary, dead: list[Section], kept_until: int) -> list[Span]:
    """Runs of dead sections, with the gaps around them, in segments that are only read."""
    least = MIN_SAVING + file_alignment(binary.loads)
    holes, kept_until = [], max(kept_until, _end_of_fixed_strings(binary))
    for load in binary.loads:
        if load.flags & c.PF_W or load.file_size != load.memory_size:
            continue
        end = load.offset + load.file_size
        areas = [area for area in binary.areas if 0 <= area.address - load.address < load.file_size]
        groups = [list(group) for _, group in groupby(areas, key=dead.__contains__)]
        for index, group in enumerate(groups):
            before = groups[index - 1][-1] if index else None
            start = before.offset + before.size if before else group[0].offset
            stop = groups[index + 1][0].offset if index + 1 < len(groups) else end
            hole = Span(max(start, kept_until), stop)
            is_large = hole.end - hole.start >= least
            if group[0] in dead and is_large and not _is_claimed(binary, load, hole, group):
                holes.append(hole)
    return holes


def find_unloaded_gaps(binary: Binary, kept_until: int) -> list[Span]:
    """Editors add segments behind the sections that are not loaded, which get a new place."""
    claims = [(s.offset, s.offset + s.file_size) for s in binary.segments if s.file_size]
    claims += [(stray.offset, stray.offset + stray.size) for stray in binary.strays]
    unloaded = [s.offset for s in binary.sections if s.file_size and not s.flags & c.SHF_ALLOC]
    gaps = []
    for load in binary.loads:
        reached = max([kept_until, *(end for start, end in claims if start < load.offset)])
        inside = [offset for offset in unloaded if reached <= offset < load.offset]
        if inside and load.file_size:
            gaps.append(Span(min(inside), load.offset))
    return gaps


def cut_loads(loads: list[Segment], holes: list[Span]) -> list[Segment]:
    """The parts of the segments that lie outside the holes, at their old offsets."""
    parts = []
    for load in loads:
        for start, end in sorted(holes):
            if load.offset <= start < load.offset + load.file_size:
                size, skip = start - load.offset, end - load.offset
                parts.append(replace(load, file_size=size, memory_size=size))
                rest = load.file_size - skip
                place = end, load.address + skip, load.physical_address + skip
                load = Segment(load.type, load.flags, *place, rest, rest, load.alignment)
        parts.append(load)
    return [part for part in parts if part.memory_size]


def is_cut(section: Section, holes: list[Span]) -> bool:
    return any(start < section.offset + section.size <= end for start, end in holes)


def _end_of_fixed_strings(binary: Binary) -> int:
    """Before glibc 2.31, ldconfig reads a library's name as if it were in the first segment."""
    address, size = (binary.dynamic.get(tag, 0) for tag in (c.DT_STRTAB, c.DT_STRSZ))
    if c.DT_SONAME not in binary.dynamic or NEEDS_GLIBC_2_31.search(binary.read(address, size)):
        return 0
    return binary.offset_of(address + size - 1) or 0


def _is_claimed(binary: Binary, load: Segment, hole: Span, dead: list[Section]) -> bool:
    """Whether another header describes bytes in the hole, and will go on doing so."""
    dead_offsets = {section.offset for section in dead}
    spans = [(section.offset, section.size) for section in binary.strays]
    for segment in binary.segments:
        has_moved = segment.type in MOVABLE_SEGMENTS and segment.offset in dead_offsets
        is_rewritten = segment.type in (c.PT_PHDR, c.PT_GNU_EH_FRAME)
        if segment is not load and not has_moved and not is_rewritten:
            spans.append((segment.offset, segment.file_size))
    return any(size and start < hole.end and hole.start < start + size for start, size in spans)
