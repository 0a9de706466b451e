"""Recovering every edge's count from the counters off a spanning tree.

What flows into a block flows out of it, so a block with one unknown edge gives that edge's
count, and a tree always has such a block. A block that can also be entered or left some other
way (a call, a return, an exception) is open: it gives no equation, and belongs to the root.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bolt_py.arrays import Ints, distinct, ints, joined, spread
from bolt_py.errors import BadInputError
from bolt_py.profile.model import EXTERNAL

ENTERED, LEFT = 1, 2
NONE = -1  # In place of a block or a counter.
NO_TARGET = -(1 << 31)
HEADER_WORDS, EDGE_WORDS, OPEN_WORDS, CALL_WORDS = 6, 5, 4, 3
WORDS_AT_ONCE = 1 << 20


class _Graphs(NamedTuple):
    """Many functions as one graph. Tables are columns; block and counter numbers are global."""

    block_count: int
    edges: Ints  # Source, target, counter, the source's last instruction, the destination.
    open_blocks: Ints  # Block, passages, counter, the function's address if it starts here, else 0.
    calls: Ints  # Block, site, target.


def read_counts(
    where: str, chunks: Iterable[bytes], origin: int, counters: Ints
) -> tuple[Ints, Ints, Ints]:
    """Rows of from, to and count; of each entered function and its count; and all functions."""
    ran = np.append(0, np.cumsum(counters != 0)).data
    solved, tables, first = [], bytearray(), 0
    headers: list[int] = []
    starts = []

    def flush() -> None:
        words = np.frombuffer(bytes(tables), "<i4").astype(np.int64)
        graphs = _join(where, ints(headers).reshape(-1, HEADER_WORDS + 1), words, origin)
        solved.append(_solve(graphs, np.append(counters, 0)))
        del tables[:], headers[:]

    for header, table in _split_graphs(where, chunks, origin):
        own = header[1]
        starts.append(header[0])
        if first + own > len(counters):
            raise _cut(where, origin + header[0])
        if ran[first + own] > ran[first]:
            headers += (*header, first)
            tables += table
            if len(tables) > 4 * WORDS_AT_ONCE:
                flush()
        first += own
    if first != len(counters):
        raise BadInputError(f"{where}: the counter file's graphs do not fit its counters")
    flush()
    rows, entries = (np.concatenate(parts) for parts in zip(*solved))
    return rows, entries, origin + ints(starts)


def _split_graphs(
    where: str, chunks: Iterable[bytes], origin: int
) -> Iterator[tuple[list[int], memoryview]]:
    """Each function's header, and the words that follow it."""
    for chunk in chunks:
        words, at = memoryview(chunk)[: len(chunk) & -4].cast("i"), 0
        while at < len(words):
            header = words[at : at + HEADER_WORDS].tolist()
            if len(header) < HEADER_WORDS or min(header) < 0:
                raise BadInputError(f"{where}: a function's graph has a bad header")
            start, _, blocks, edges, open_blocks, calls = header
            at += HEADER_WORDS
            end = at + edges * EDGE_WORDS + open_blocks * OPEN_WORDS + calls * CALL_WORDS
            if end > len(words) or blocks > edges + open_blocks:
                raise _cut(where, origin + start)
            yield header, words[at:end]
            at = end


def _cut(where: str, address: int) -> BadInputError:
    return BadInputError(f"{where}: the graph of the function at {address:#x} is cut")


def _join(where: str, headers: Ints, words: Ints, origin: int) -> _Graphs:
    starts, owns, blocks, *lengths, first_counters = headers.T
    starts, first_blocks = starts + origin, np.cumsum(blocks) - blocks
    widths = EDGE_WORDS, OPEN_WORDS, CALL_WORDS
    sizes = np.column_stack(lengths) * widths
    offsets = (np.cumsum(sizes) - sizes.ravel()).reshape(-1, 3)

    def table(index: int, block_columns: tuple[int, ...], counted: bool) -> tuple[Ints, Ints]:
        columns = words[spread(offsets[:, index], sizes[:, index])].reshape(-1, widths[index]).T
        owners = np.repeat(np.arange(len(starts)), lengths[index])
        local = [(column, blocks, first_blocks) for column in block_columns]
        for column, limits, firsts in local + [(2, owns, first_counters)] * counted:
            numbers = columns[column]
            if (bad := (numbers < NONE) | (numbers >= limits[owners])).any():
                place = f"the function at {starts[owners[bad.argmax()]]:#x}"
                raise BadInputError(f"{where}: the graph of {place} refers outside itself")
            numbers += firsts[owners] * (numbers != NONE)
        return columns.copy(), starts[owners]

    edges, bases = table(0, (0, 1), True)
    edges[3:] += bases
    open_blocks, bases = table(1, (0,), True)
    open_blocks[3] = bases * (open_blocks[3] == 0)
    calls, bases = table(2, (0,), False)
    calls[1:] = calls[1] + bases, np.where(calls[2] == NO_TARGET, EXTERNAL, calls[2] + bases)
    return _Graphs(int(blocks.sum()), edges, open_blocks, calls)


def _solve(graphs: _Graphs, values: Ints) -> tuple[Ints, Ints]:
    """The last element of `values`, and of each array over blocks, stands for NONE."""
    sources, targets, counters, lasts, destinations = graphs.edges
    open_blocks, passages, open_counters, addresses = graphs.open_blocks
    counts = values[counters]

    def total(blocks: Ints, amounts: Ints | int) -> Ints:
        sums = np.zeros(graphs.block_count + 1, np.int64)
        np.add.at(sums, blocks, amounts)
        return sums

    surplus = total(targets, counts) - total(sources, counts)
    unknown = np.flatnonzero(counters == NONE)
    ends = joined([sources[unknown], targets[unknown]])
    degree, named = total(ends, 1), total(ends, np.tile(unknown, 2))  # The sum of their indices.
    degree[open_blocks] = degree[NONE] = -1
    leaves = np.flatnonzero(degree == 1)
    while len(leaves):
        edges, once = np.unique(named[leaves], return_index=True)
        leaves = leaves[once]
        outward = sources[edges] == leaves
        others = np.where(outward, targets[edges], sources[edges])
        counts[edges] = np.where(outward, surplus[leaves], -surplus[leaves])
        degree[leaves] = 0
        for column, change in ((surplus, surplus[leaves]), (named, -edges), (degree, -1)):
            np.add.at(column, others, change)
        leaves = distinct(others[degree[others] == 1])

    counts = np.maximum(counts, 0)  # A run that was killed inside a block leaves an error of one.
    inflow, outflow = total(targets, counts), total(sources, counts)
    entered = passages & ENTERED != 0
    inflow[open_blocks[entered]] = np.where(
        open_counters == NONE, outflow[open_blocks], values[open_counters]
    )[entered]
    blocks, sites, callees = graphs.calls
    rows = np.concatenate([[lasts, destinations, counts], [sites, callees, inflow[blocks]]], 1).T
    entries = np.column_stack([addresses, inflow[open_blocks]])[entered & (addresses > 0)]
    return rows[rows[:, 2] > 0], entries[entries[:, 1] > 0]
