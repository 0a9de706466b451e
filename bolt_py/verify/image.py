"""The old image, byte by byte: it differs only at patches and where the headers grew."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from bolt_py.arrays import Ints, align_up, find_range, ints
from bolt_py.elf import constants as c
from bolt_py.elf.address_map import PATCH_SIZES
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import FILE_HEADER, SEGMENT_HEADER
from bolt_py.elf.trailer import read_trailer
from bolt_py.verify.exports import check_exports
from bolt_py.verify.headers import MOVABLE, find_unmapped, is_first_format, table_address
from bolt_py.verify.holes import check_holes
from bolt_py.verify.subject import Subject

CHUNK_SIZE = 1 << 20
MAX_TABLE_ALIGNMENT = 8
SIZE_TAGS = {c.DT_STRTAB: c.DT_STRSZ, c.DT_RELA: c.DT_RELASZ, c.DT_JMPREL: c.DT_PLTRELSZ}
SIZE_TAGS |= {c.DT_RELR: c.DT_RELRSZ}
TABLE_TAGS = {c.DT_HASH, c.DT_GNU_HASH, c.DT_SYMTAB, c.DT_VERSYM, c.DT_VERDEF, c.DT_VERNEED}
TABLE_TAGS |= SIZE_TAGS.keys()


class Move(NamedTuple):
    old: int
    size: int
    new: int


@dataclass(frozen=True)
class Evictions:
    """The tables that made room for the program headers, or that have grown."""

    moves: list[Move]

    def translate(self, addresses: Ints) -> Ints:
        """Where the output keeps what the input had at each address."""
        found = addresses.copy()
        for old, size, new in self.moves:
            inside = (addresses >= old) & (addresses < old + size)
            found[inside] = addresses[inside] + new - old
        return found


def check_image(subject: Subject) -> Evictions:
    original = subject.original
    kinds, starts, _ = subject.map.patches.T
    sizes = ints(PATCH_SIZES)[kinds]
    ends = starts + sizes
    subject.require(ends[:-1] <= starts[1:], starts[1:], "two patches overlap")
    loaded = (original.offsets_of(starts) >= 0) & (original.offsets_of(ends - 1) >= 0)
    subject.require(loaded, starts, "the patch lies outside the input")

    moves, excused = _find_moves(subject)
    holes, changed = find_unmapped(subject), check_exports(subject)
    check_holes(subject, holes, [(move.old, move.old + move.size) for move in moves])
    for move in moves:
        _compare(subject, move, starts, ends, changed, [])
    excused += _vacated(original, moves)
    for load in original.loads:
        inside = [hole for hole in holes if 0 <= hole[0] - load.address < load.file_size]
        edges = [load.address, *chain(*inside), load.address + load.file_size]
        for low, high in zip(edges[::2], edges[1::2]):
            _compare(subject, Move(low, high - low, low), starts, ends, changed, excused)
    _check_trailer(subject)
    return Evictions(moves)


def _find_moves(subject: Subject) -> tuple[list[Move], list[tuple[int, int]]]:
    """What the headers now find elsewhere, and the dynamic entries that say so."""
    original, output = subject.original, subject.output
    moves, entries = [], []
    for kind in MOVABLE:
        for old, new in zip(
            *([s for s in f.segments if s.type == kind] for f in (original, output))
        ):
            if old.address != new.address:
                moves.append(Move(old.address, old.file_size, new.address))
    if dynamic := original.segment(c.PT_DYNAMIC):
        for (tag, before, offset), (_, after, _) in zip(
            original.dynamic_entries, output.dynamic_entries
        ):
            if tag in TABLE_TAGS and before != after:
                moves.append(Move(before, _table_size(original, tag, before), after))
                place = dynamic.address + offset - dynamic.offset
                entries.append((place, place + 8))
    for move in moves:
        if None in (original.offset_of(move.old, move.size), output.offset_of(move.new, move.size)):
            raise subject.error(f"the table at {move.old:#x} has no copy at {move.new:#x}")
    return moves, entries


def _table_size(binary: Binary, tag: int, address: int) -> int:
    """Without a size or a section, a table reaches to the next thing that a header names."""
    if tag in SIZE_TAGS:
        return binary.dynamic.get(SIZE_TAGS[tag], 0)
    for section in binary.sections:
        if section.is_loaded and section.address == address:
            return section.size
    marks = [binary.dynamic.get(other, 0) for other in TABLE_TAGS]
    marks += [s.address + size for s in binary.segments for size in (0, s.file_size)]
    return min((mark for mark in marks if mark > address), default=address) - address


def _vacated(original: Binary, moves: list[Move]) -> list[tuple[int, int]]:
    """The old headers, notes and evicted tables, each with the unused bytes after it."""
    spans = [(move.old, move.size) for move in moves]
    spans += [(s.address, s.file_size) for s in original.segments if s.type == c.PT_NOTE]
    spans += [(load.address, FILE_HEADER.size) for load in original.loads if load.offset == 0]
    if (table := table_address(original)) is not None:
        spans.append((table, len(original.segments) * SEGMENT_HEADER.size))
    ranges = []
    if original.sections and (first := original.loads[0]).offset == 0:  # Editors leave stale bytes.
        kept = (a for a in original.areas if not any(0 <= a.address - at < n for at, n in spans))
        ranges.append((first.address, next((area.address for area in kept), first.address)))
    for start, size in spans:
        end = start + size
        limit = align_up(end, MAX_TABLE_ALIGNMENT)
        if original.sections:
            limit = min((area.address for area in original.areas if area.end > end), default=end)
        gap = original.read(end, min(limit - end, c.PAGE_SIZE)) if limit > end else b""
        ranges.append((start, end + len(gap) - len(gap.lstrip(b"\0"))))
    return ranges


def _check_trailer(subject: Subject) -> None:
    trailer, data = read_trailer(subject.original), subject.output.data
    is_at_its_offset = data.startswith(trailer, len(subject.original.data) - len(trailer))
    if trailer and not (data.endswith(trailer) and (is_at_its_offset or is_first_format(subject))):
        raise subject.error("the data appended to the input is not where the program may look")


def _compare(
    subject: Subject,
    move: Move,
    starts: Ints,
    ends: Ints,
    changed: Ints,
    excused: list[tuple[int, int]],
) -> None:
    for done in range(0, move.size, CHUNK_SIZE):
        size = min(CHUNK_SIZE, move.size - done)
        old = subject.original.read(move.old + done, size)
        new = subject.output.read(move.new + done, size)
        if old == new:
            continue
        differs = np.frombuffer(old, np.uint8) != np.frombuffer(new, np.uint8)
        places = move.old + done + np.flatnonzero(differs)
        places = places[find_range(starts, ends, places) < 0]
        places = np.setdiff1d(places, changed)
        for low, high in excused:
            places = places[(places < low) | (places >= high)]
        if len(places):
            raise subject.error_at(int(places[0]), "the old image has changed outside any patch")
