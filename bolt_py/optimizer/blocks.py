"""Which of a function's blocks are copied, and in which order."""

from dataclasses import dataclass

import networkx as nx

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.encode import JUMP_SIZE
from bolt_py.layout.ext_tsp import order_blocks
from bolt_py.lift.function import Block, Function
from bolt_py.options import OptimizeOptions
from bolt_py.profile.counts import Counts

LONG_RUNNING = 64  # Runs of a block for each call, from which its loop must not be left behind.
SMALL_COLD_SIZE = 16
MAX_HOPS = 8
# With estimated counts, a fall-through of the compiler's counts this much more, plus this share of
# its block. So it is given up only on clear evidence.
FALL_THROUGH_FACTOR, FALL_THROUGH_BONUS = 1.5, 0.3


@dataclass(frozen=True)
class Arrangement:
    hot: list[int]
    cold: list[int]  # Copied too, but far from the hot code. All other blocks stay behind.
    counts: Counts  # With jumps to jumps shortened.
    shortcuts: dict[int, int]  # From a block that only jumps or pads, to where it leads.


def arrange_blocks(
    function: Function,
    counts: Counts,
    options: OptimizeOptions,
    sampled: bool,
    is_whole: bool,
    patch_site: int,
) -> Arrangement:
    blocks, block_at = function.blocks, function.block_at
    shortcuts = _find_shortcuts(function)
    counts = _take_shortcuts(function, counts, shortcuts)
    is_hot = [count > 0 for count in counts.blocks]
    is_hot[0] = True
    reached = _reachable(function, shortcuts, is_hot)
    # Only its callers were counted, as for a function that LLVM could not instrument.
    is_uncounted = not counts.edges and blocks[0].exit == x86.JCC and not sampled
    for number in reached:
        block = blocks[number]
        is_hot[number] |= (
            is_uncounted
            or not options.split_functions
            or (not options.split_eh and block.start in function.landing_pads)
            or (not options.split_all_cold and block.end - block.start <= SMALL_COLD_SIZE)
        )
    hot = [number for number, chosen in enumerate(is_hot) if chosen]
    cold = [number for number in reached if not is_hot[number]]
    if not is_whole:
        needed = _before_long_loops(function, counts)
        overwritten = range(patch_site, patch_site + JUMP_SIZE)  # There is no going back to these.
        cold = [
            number for number in cold if number in needed or blocks[number].start in overwritten
        ]
    if options.reorder_blocks == "ext-tsp" and len(hot) > 2 and not is_uncounted:
        index = {number: position for position, number in enumerate(hot)}
        edges = []
        for number in hot:
            block = blocks[number]
            if block.exit != x86.INDIRECT_JMP:  # Its targets cannot be fall-throughs.
                for address in {shortcuts.get(a, a) for a in function.destinations(block)}:
                    if (target := block_at.get(address, -1)) in index:
                        count = counts.edges.get((number, address), 0)
                        if sampled and address == block.end and block.falls_through:
                            bonus = FALL_THROUGH_BONUS * counts.blocks[number]
                            count = int(FALL_THROUGH_FACTOR * count + bonus)
                        edges.append((index[number], index[target], count))
        sizes = [_size(blocks[number]) for number in hot]
        order = order_blocks(sizes, [counts.blocks[number] for number in hot], edges)
        hot = [hot[position] for position in order]
    if sampled:  # A block without samples may well run, and must not be far away then.
        main = range(function.start, function.parts[0].end)  # Not the compiler's own cold parts.
        hot += [number for number in cold if blocks[number].start in main]
        cold = [number for number in cold if blocks[number].start not in main]
    return Arrangement(hot, cold, counts, shortcuts)


def _size(block: Block) -> int:
    return block.body_end - block.start + 3 * (block.exit == x86.JCC)


def _find_shortcuts(function: Function) -> dict[int, int]:
    hops = {
        block.start: block.target if block.exit == x86.JMP else block.end
        for block in function.blocks[1:]
        if block.body_end == block.start and block.exit in (x86.JMP, x86.PLAIN)
    }
    shortcuts = {}
    for start, target in hops.items():
        for _ in range(MAX_HOPS):
            target = hops.get(target, target)
        if target not in hops:
            shortcuts[start] = target
    return shortcuts


def _take_shortcuts(function: Function, counts: Counts, shortcuts: dict[int, int]) -> Counts:
    """A block that is passed over keeps only what reaches it by a table or the unwinder."""
    if not shortcuts:
        return counts
    blocks, block_at = function.blocks, function.block_at
    result = Counts(list(counts.blocks), {}, counts.calls, counts.entries)
    for start in shortcuts:
        if start not in function.landing_pads:
            result.blocks[block_at[start]] = 0
    for (number, address), count in counts.edges.items():
        if blocks[number].start in shortcuts:
            continue
        if blocks[number].exit != x86.INDIRECT_JMP:
            address = shortcuts.get(address, address)
        elif address in shortcuts:
            result.blocks[block_at[address]] += count
        result.edges[number, address] = result.edges.get((number, address), 0) + count
    for start, target in shortcuts.items():
        if count := result.blocks[block_at[start]]:
            result.edges[block_at[start], target] = count
    return result


def _reachable(function: Function, shortcuts: dict[int, int], is_hot: list[bool]) -> list[int]:
    blocks, block_at = function.blocks, function.block_at
    found = {number for number, hot in enumerate(is_hot) if hot}
    found.update(block_at[pad] for pad in function.landing_pads)
    pending = list(found)
    while pending:
        block = blocks[pending.pop()]
        for address in function.destinations(block):
            if block.exit != x86.INDIRECT_JMP:
                address = shortcuts.get(address, address)
            if (number := block_at.get(address)) is not None and number not in found:
                found.add(number)
                pending.append(number)
    return sorted(found)


def _before_long_loops(function: Function, counts: Counts) -> set[int]:
    """Execution that enters the old body stays there, so blocks that lead to a long loop move."""
    threshold = LONG_RUNNING * max(1, counts.entries)
    heavy = [number for number, count in enumerate(counts.blocks) if count >= threshold]
    if not heavy or all(counts.blocks):
        return set()
    graph = function.graph()
    graph.add_edges_from((number, -1) for number in heavy)
    return nx.ancestors(graph, -1)
