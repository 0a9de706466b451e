"""Choosing the edges to count: those off a spanning tree of the edges likely to be hottest."""

from dataclasses import dataclass, field
from operator import attrgetter

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import between
from bolt_py.ir.function import Function
from bolt_py.lift.program import Program
from bolt_py.profile.formats.spanning import ENTERED, LEFT, NONE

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
    passages: list[int]  # For each block: whether it is ENTERED or LEFT other than by an edge.
    arrivals: list[int]  # How many edges lead to each block.
    block_counters: dict[int, int] = field(default_factory=dict)
    count: int = 0

    def new_counters(self, count: int = 1) -> int:
        self.count += count
        return self.count - count


def place_counters(program: Program, function: Function) -> Counting:
    counting = _build_graph(program, function)
    passages, root = counting.passages, len(function.blocks)
    leader = [root if passage else number for number, passage in enumerate(passages)] + [root]
    candidates = [edge for edges in counting.edges for edge in edges]
    candidates.sort(key=attrgetter("weight"), reverse=True)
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
    for number, passage in enumerate(passages):
        if passage == ENTERED | LEFT:
            counting.block_counters[number] = counting.new_counters()
    return counting


def _build_graph(program: Program, function: Function) -> Counting:
    blocks, block_at = function.blocks, function.block_at
    passages, arrivals = [0] * len(blocks), [0] * len(blocks)
    if function.calls:
        numbers = function.block_numbers
        for row in function.calls:
            passages[numbers[row]] = LEFT
    entered = [function.start, *function.landing_pads]
    for part in function.parts:
        entered += between(program.side_entrances, part.start, part.end)
    for address in entered:
        if address in block_at:
            passages[block_at[address]] |= ENTERED
    heads = {
        block.target for block in blocks if block.exit == x86.JCC and block.target <= block.start
    }
    frequency = [1.0] + [0.001] * (len(blocks) - 1)
    table: list[list[Edge]] = []
    for number, block in enumerate(blocks):
        here = frequency[number]
        if block.start in heads:
            here = min(here * LOOP_TRIPS, MAX_FREQUENCY)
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
            passages[number] |= LEFT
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
    return Counting(table, passages, arrivals)
