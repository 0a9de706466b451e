"""Recovering every edge's count from the counters off a spanning tree.

What flows into a block flows out of it, so a block with one unknown edge gives that edge's
count, and a tree always has such a block. A block that can also be entered or left some other
way (a call, a return, an exception) is a gate: it gives no equation, and belongs to the root.
"""

from collections.abc import Sequence

from bolt_py.arrays import Ints
from bolt_py.errors import BadInputError
from bolt_py.profile.model import EXTERNAL

ENTERED, LEFT = 1, 2
NONE = -1  # In place of a block or a counter.
NO_TARGET = -(1 << 31)
HEADER_WORDS, EDGE_WORDS, GATE_WORDS, CALL_WORDS = 6, 5, 4, 3


def read_function_counts(
    where: str,
    words: Sequence[int],
    origin: int,
    counters: Ints,
    first: int,
    rows: list[int],
    entries: list[int],
) -> int:
    """Solve the graphs in `words`, whose counters start at `first`; returns where they end.

    Adds from, to and count to `rows`, and the address and count of entered blocks to `entries`.
    """
    at = 0
    while at < len(words):
        header = words[at : at + HEADER_WORDS]
        if len(header) < HEADER_WORDS or min(header) < 0:
            raise BadInputError(f"{where}: a function's graph has a bad header")
        start, own, blocks, edges, gates, calls = header
        at += HEADER_WORDS
        sizes = edges * EDGE_WORDS, gates * GATE_WORDS, calls * CALL_WORDS
        if at + sum(sizes) > len(words) or first + own > len(counters) or blocks > edges + gates:
            raise BadInputError(f"{where}: the graph of the function at {origin + start:#x} is cut")
        values = counters[first : first + own]
        if values.any():
            tables = []
            for size, width in zip(sizes, (EDGE_WORDS, GATE_WORDS, CALL_WORDS)):
                tables.append(list(zip(*[iter(words[at : at + size])] * width)))
                at += size
            try:
                _solve(origin + start, blocks, values.tolist(), tables, rows, entries)
            except IndexError as error:
                place = f"the graph of the function at {origin + start:#x}"
                raise BadInputError(f"{where}: {place} refers outside itself") from error
        else:
            at += sum(sizes)
        first += own
    return first


def _solve(
    start: int,
    block_count: int,
    values: list[int],
    tables: list[list[tuple[int, ...]]],
    rows: list[int],
    entries: list[int],
) -> None:
    edges, gates, calls = tables
    counts = [0 if edge[2] == NONE else values[edge[2]] for edge in edges]
    surplus = [0] * (block_count + 1)  # Inflow less outflow. The last stands for NONE.
    unknown: list[set[int]] = [set() for _ in surplus]
    for index, (source, target, counter, _, _) in enumerate(edges):
        if counter == NONE:
            unknown[source].add(index)
            unknown[target].add(index)
        surplus[source] -= counts[index]
        surplus[target] += counts[index]
    roots = {NONE, *(gate[0] for gate in gates)}
    pending = [block for block in range(block_count) if len(unknown[block]) == 1]
    while pending:
        block = pending.pop()
        if block in roots or len(unknown[block]) != 1:
            continue
        index = unknown[block].pop()
        source, target = edges[index][:2]
        counts[index] = count = surplus[block] if block == source else -surplus[block]
        surplus[source] -= count
        surplus[target] += count
        other = target if block == source else source
        unknown[other].discard(index)
        pending.append(other)

    inflow, outflow = [0] * (block_count + 1), [0] * (block_count + 1)
    for (source, target, _, last, destination), count in zip(edges, counts):
        if count > 0:  # A run that was killed inside a block leaves an error of one.
            outflow[source] += count
            inflow[target] += count
            rows += (start + last, start + destination, count)
    for block, ways, counter, offset in gates:
        if ways & ENTERED:
            inflow[block] = outflow[block] if counter == NONE else values[counter]
            if inflow[block] and offset == 0:
                entries += (start, inflow[block])
    for block, site, target in calls:
        if inflow[block]:
            rows += (
                start + site,
                EXTERNAL if target == NO_TARGET else start + target,
                inflow[block],
            )
