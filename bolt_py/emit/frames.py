"""The call frame program and the call sites of a fragment: each piece keeps its origin's."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from bolt_py.elf import cfi
from bolt_py.elf.address_map import COPY, COUNTER
from bolt_py.elf.lsda import CallSite
from bolt_py.emit.fragment import Frame
from bolt_py.ir.function import Function, Unwind

SITES_PER_FRAME = 4
EVERYWHERE = [CallSite(0, 1 << 62, 0, ())]  # Exceptions pass through code that has no LSDA.
# Kind, size, origin, offset, detail, and the function with its context.
Placed = tuple[int, int, int, int, Any, tuple[Function, int]]


def describe_fragment(
    pieces: list[Placed], pad_at: Callable[[int], int], is_often_unwound: bool
) -> list[Frame]:
    """Unwinders read an FDE and an LSDA from their start, so where that is hot they are short."""
    if not is_often_unwound:
        return [_describe(pieces, pad_at)] if pieces else []
    marks = [site.start for site in _call_sites(pieces)[::SITES_PER_FRAME]][1:]
    offsets = [piece[3] for piece in pieces]
    cuts = sorted({0, len(pieces), *(bisect_left(offsets, mark) for mark in marks)})
    frames = []
    for first, end in pairwise(cuts):
        start = offsets[first]
        stretch = [(*piece[:3], piece[3] - start, *piece[4:]) for piece in pieces[first:end]]
        frames.append(_describe(stretch, pad_at)._replace(offset=start))
    return frames


def _unwind_of(function: Function) -> Unwind:
    assert function.unwind, "only functions with unwind data share a fragment with one"
    return function.unwind


def _describe(pieces: list[Placed], pad_at: Callable[[int], int]) -> Frame:
    size = pieces[-1][3] + pieces[-1][1]
    unwinds = [_unwind_of(f) for f in {id(p[5][0]): p[5][0] for p in pieces}.values()]
    leading = max(
        unwinds, key=lambda u: (bool(u.types.types or u.types.specifications), bool(u.sites))
    )
    frame = Frame(0, size, encode_rows(_rows(pieces)), leading.personality)
    if not leading.sites or (sites := _call_sites(pieces)) == [CallSite(0, size, 0, ())]:
        return frame
    sites = [
        CallSite(*site[:2], site.landing_pad and pad_at(site.landing_pad), site.filters)
        for site in sites
    ]
    return frame._replace(sites=sites, types=leading.types)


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


def _rows(pieces: list[Placed]) -> Iterator[tuple[int, cfi.Row]]:
    current, index, low, high = None, 0, 0, 0  # The row shown holds from `low` up to `high`.
    for kind, size, origin, offset, detail, (function, _) in pieces:
        if not size:
            continue
        if function is not current:
            current, unwind, high = function, _unwind_of(function), 0
            starts, rows = unwind.starts, unwind.rows
        if kind >= COUNTER and detail[0].depths != ((0, 0),):
            for step, depth in detail[0].depths:
                yield offset + step, deepened(unwind.row_at(origin), depth)
            high = 0
            continue
        if not low <= origin < high:
            index = bisect_right(starts, origin)
            low, high = starts[index - 1], starts[index] if index < len(starts) else 1 << 64
            yield offset, rows[index - 1]
        while kind == COPY and high < origin + size:
            yield offset + high - origin, rows[index]
            index += 1
            low, high = high, starts[index] if index < len(starts) else 1 << 64


def _call_sites(pieces: list[Placed]) -> list[CallSite]:
    sites: list[CallSite] = []
    for kind, size, origin, offset, _, (function, _) in pieces:
        unwind = _unwind_of(function)
        old, index = unwind.sites or EVERYWHERE, bisect_right(unwind.site_ends, origin)
        reach = origin + (size if kind == COPY else 1)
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
