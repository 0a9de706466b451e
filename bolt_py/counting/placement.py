"""Choosing the edges to count: those off a spanning tree of the edges likely to be hottest."""

from dataclasses import dataclass, field

import numpy as np

from bolt_py.arrays import between, find
from bolt_py.lift.function import Function
from bolt_py.lift.program import Program
from bolt_py.profile.spanning import ENTERED, LEFT, NONE
from bolt_py.x86 import decode as x86
from bolt_py.x86 import flags

FALL_SHARE, LOOP_SHARE, LOOP_TRIPS, MAX_FREQUENCY = 0.65, 0.75, 4.0, 1e6
DETOUR_COST = 2.0  # A counter on a taken branch needs a jump of its own.


@dataclass(slots=True)
class Edge:
    source: int
    target: int  # A block, or NONE.
    address: int
    is_taken: bool  # Of a conditional jump.
    weight: float = 0.0
    counter: int = NONE


@dataclass
class Counting:
    edges: list[list[Edge]]  # The direct ones, by source.
    ways: list[int]  # ENTERED and LEFT, for each block.
    arrivals: list[int]  # How many edges lead to each block.
    block_counters: dict[int, int] = field(default_factory=dict)
    count: int = 0

    def new_counters(self, count: int = 1) -> int:
        self.count += count
        return self.count - count


def place_counters(program: Program, function: Function) -> Counting:
    counting = _build_graph(program, function)
    ways, root = counting.ways, len(function.blocks)
    leader = [root if way else number for number, way in enumerate(ways)] + [root]
    candidates = [edge for edges in counting.edges for edge in edges]
    candidates.sort(key=lambda edge: -edge.weight)
    for edge in candidates:  # Kruskal's algorithm. NONE indexes the root.
        one, other = leader[edge.source], leader[edge.target]
        while one != leader[one]:
            leader[one] = leader[leader[one]]
            one = leader[one]
        while other != leader[other]:
            leader[other] = leader[leader[other]]
            other = leader[other]
        if one == other:
            edge.counter = counting.new_counters()
        else:
            leader[min(one, other)] = max(one, other)
    for number, way in enumerate(ways):
        if way == ENTERED | LEFT:
            counting.block_counters[number] = counting.new_counters()
    return counting


def _build_graph(program: Program, function: Function) -> Counting:
    blocks, block_at = function.blocks, function.block_at
    ways, arrivals = [0] * len(blocks), [0] * len(blocks)
    if function.calls:
        numbers = function.block_numbers()
        for row in function.calls:
            ways[numbers[row]] = LEFT
    entered = [function.start, *function.landing_pads]
    for part in function.parts:
        entered += between(program.side_entrances, part.start, part.end)
    for address in entered:
        if address in block_at:
            ways[block_at[address]] |= ENTERED
    heads = {
        block.target for block in blocks if block.exit == x86.JCC and block.target <= block.start
    }
    frequency = [1.0] + [0.001] * (len(blocks) - 1)
    table: list[list[Edge]] = []
    for number, block in enumerate(blocks):
        here = min(frequency[number] * (LOOP_TRIPS if block.start in heads else 1), MAX_FREQUENCY)
        if block.exit == x86.JCC:
            taken = LOOP_SHARE if block.target <= block.start else 1 - FALL_SHARE
            edges = [
                Edge(number, block_at.get(block.target, NONE), block.target, True, here * taken),
                Edge(number, block_at.get(block.end, NONE), block.end, False, here * (1 - taken)),
            ]
        elif block.exit in (x86.JMP, x86.PLAIN):
            address = block.target if block.exit == x86.JMP else block.end
            edges = [Edge(number, block_at.get(address, NONE), address, False, here)]
        else:
            ways[number] |= LEFT
            edges = []
            for address in function.destinations(block):
                arrivals[block_at[address]] += 2
                frequency[block_at[address]] += here / 8
        for edge in edges:
            if edge.target != NONE:
                arrivals[edge.target] += 1
                frequency[edge.target] += edge.weight
        table.append(edges)
    for edges in table:
        if len(edges) == 2 and arrivals[edges[0].target] > 1:
            edges[0].weight *= DETOUR_COST
    return Counting(table, ways, arrivals)


class Liveness:
    """Whether the flags may be read before they are written. Errs towards yes."""

    def __init__(self, program: Program, function: Function) -> None:
        self._program, self._function = program, function
        code, passers = function.code, program.survey.flag_passers
        effects = flags.flag_effects(code.id)
        if len(passers):
            effects[(code.kind == x86.CALL) & (find(passers, code.target) >= 0)] = flags.READS
        self._returns_flags = bool(between(passers, function.start, function.start + 1))
        firsts = np.array([block.first_index for block in function.blocks])
        stops = np.append(firsts[1:], len(effects))
        self._effects = flags.next_effects(effects, firsts, stops).tolist()

    def at(self, address: int) -> bool:
        function, effects = self._function, self._effects
        pending, seen = [address], {address}
        while pending:
            here = pending.pop()
            if (number := function.block_at.get(here)) is None:
                live = self._live_outside(here)
            elif effects[number] != flags.KEEPS:
                live = effects[number] == flags.READS
            else:
                block = function.blocks[number]
                live = block.exit == x86.RET and self._returns_flags
                live |= block.exit == x86.INDIRECT_JMP and function.jumps[block.last].unresolved
                following = [each for each in function.destinations(block) if each not in seen]
                seen.update(following)
                pending += following
            if live:
                return True
        for here in seen:  # Later questions end here.
            if (number := function.block_at.get(here)) is not None:
                effects[number] = flags.WRITES
        return False

    def _live_outside(self, address: int) -> bool:
        region = self._program.regions.at(address)
        if region is None:
            return not self._ends_with_call(address)
        passes = between(self._program.survey.flag_passers, address, address + 1)
        return region.start != address or bool(passes) or self._returns_flags

    def _ends_with_call(self, address: int) -> bool:
        function = self._function
        ends = (block for block in function.blocks[::-1] if block.end == address)
        block = next(ends, None)
        return block is not None and function.kinds[block.end_index - 1] == x86.CALL
