"""The call frame program and the call sites of a fragment: each piece keeps its origin's."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from bolt_py.elf import cfi
from bolt_py.elf.address_map import BRANCH, COPY, JUMP, PADDING
from bolt_py.elf.lsda import CallSite
from bolt_py.emit.fragment import Frame
from bolt_py.lift.function import Unwind

SITES_PER_FRAME = 4
Piece = tuple[int, int, int, int, Any]  # Kind, size, origin, offset, detail.


def describe_fragment(unwind: Unwind, pieces: list[Piece], is_unwound: bool) -> list[Frame]:
    """Unwinders read an FDE and an LSDA from their start, so where that is hot they are short."""
    if not is_unwound:
        return [_describe(unwind, pieces)] if pieces else []
    marks = [site.start for site in _call_sites(unwind.sites, pieces)[::SITES_PER_FRAME]][1:]
    offsets = [piece[3] for piece in pieces]
    cuts = sorted({0, len(pieces), *(bisect_left(offsets, mark) for mark in marks)})
    frames = []
    for first, end in pairwise(cuts):
        start = offsets[first]
        stretch = [(*piece[:3], piece[3] - start, piece[4]) for piece in pieces[first:end]]
        frames.append(_describe(unwind, stretch)._replace(offset=start))
    return frames


def _describe(unwind: Unwind, pieces: list[Piece]) -> Frame:
    size = pieces[-1][3] + pieces[-1][1]
    frame = Frame(0, size, encode_rows(_rows(unwind, pieces)), unwind.personality)
    if not unwind.sites:
        return frame
    sites = _call_sites(unwind.sites, pieces)
    passes_through = sites == [CallSite(0, size, 0, ())]
    return frame if passes_through else frame._replace(sites=sites, types=unwind.types)


def encode_rows(rows: Iterable[tuple[int, cfi.Row]]) -> bytes:
    program, reached, current = [], 0, cfi.ENTRY_ROW
    for offset, row in rows:
        if row is not current and (change := cfi.transition(current, row)):
            program += [cfi.advance(offset - reached), change]
            reached = offset
        current = row
    return b"".join(program)


@lru_cache(maxsize=1 << 14)
def deepened(row: cfi.Row, depth: int) -> cfi.Row:
    """The row after %rsp has been lowered by `depth`."""
    if not depth or row.cfa_register != cfi.RSP:
        return row
    return cfi.Row(cfi.RSP, row.cfa_offset + depth, *row[2:])


def _rows(unwind: Unwind, pieces: list[Piece]) -> Iterator[tuple[int, cfi.Row]]:
    starts, rows = [*unwind.starts, 1 << 64], unwind.rows
    index, shown = 0, -1
    for kind, size, origin, offset, detail in pieces:
        if not size:
            continue
        if not starts[index] <= origin < starts[index + 1]:
            index = bisect_right(starts, origin) - 1
        if kind not in (COPY, BRANCH, JUMP, PADDING) and detail[0].depths != ((0, 0),):
            for step, depth in detail[0].depths:
                yield offset + step, deepened(rows[index], depth)
            shown = -1
            continue
        if index != shown:
            yield offset, rows[index]
        while kind == COPY and starts[index + 1] < origin + size:
            index += 1
            yield offset + starts[index] - origin, rows[index]
        shown = index


def _call_sites(old: list[CallSite], pieces: list[Piece]) -> list[CallSite]:
    ends = [site.end for site in old]
    order = sorted(range(len(old)), key=ends.__getitem__)
    old, ends = [old[i] for i in order], [ends[i] for i in order]
    sites: list[CallSite] = []
    for kind, size, origin, offset, _ in pieces:
        index, reach = bisect_right(ends, origin), origin + (size if kind == COPY else 1)
        while size and index < len(old) and old[index].start < reach:
            site, start, end = old[index], offset, offset + size
            if kind == COPY:
                start += max(0, site.start - origin)
                end -= max(0, reach - site.end)
            if sites and sites[-1].end == start and sites[-1][2:] == site[2:]:
                start = sites.pop().start
            sites.append(CallSite(start, end, *site[2:]))
            index += 1
    return sites
