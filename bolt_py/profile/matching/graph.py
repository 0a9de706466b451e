"""The blocks of many functions as one graph, and a profile's counts on it."""

from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, find, find_range
from bolt_py.profile.matching.code import Code, bit_of
from bolt_py.profile.matching.tables import NONE, look_up, mix, total

MAX_EMPTY_CHAIN = 3


class Graph:
    def __init__(self, code: Code, ids: Ints) -> None:
        """`ids` has the identity of each matched region. Callees' become part of the hashes."""
        self.code, self.blocks = code, code.blocks
        blocks, references = code.blocks, code.references
        self.size = len(blocks.start)
        self.group = ids[blocks.region]
        callees = look_up(ids, references.callee)
        callers, hashes = self.locate(references.site[callees >= 0]), mix(callees[callees >= 0])
        called = total(callers, hashes, self.size)
        self.tight, self.loose = blocks.tight + called, blocks.loose + called
        self.bits = np.column_stack([blocks.tight_bits, blocks.loose_bits])
        np.bitwise_or.at(self.bits, callers, bit_of(hashes)[:, None])

        is_direct = (blocks.exit == x86.JCC) | (blocks.exit == x86.JMP)
        runs_on = (blocks.exit == x86.JCC) | (blocks.exit == x86.PLAIN)
        self.taken = self._inside(np.where(is_direct, find(blocks.start, blocks.target), NONE))
        self.following = self._inside(np.where(runs_on, find(blocks.start, blocks.end), NONE))
        self.is_empty = (self.tight == 0) & (blocks.exit != x86.JCC)
        self.is_empty &= np.maximum(self.taken, self.following) >= 0
        self.successors = self._order_successors()
        sources = np.flatnonzero(~self.is_empty)
        self.predecessor = np.full(self.size + 1, NONE)  # Any one of them.
        for column in self.successors.T:
            self.predecessor[column[sources]] = sources
        self.predecessor = self.predecessor[:-1]

    def locate(self, addresses: Ints) -> Ints:
        return find_range(self.blocks.start, self.blocks.end, addresses)

    def skip_empty(self, blocks: Ints) -> Ints:
        """Where control goes from blocks that only pad or jump."""
        onward = np.where(
            self.is_empty, np.maximum(self.taken, self.following), np.arange(self.size)
        )
        for _ in range(MAX_EMPTY_CHAIN):
            blocks = look_up(onward, blocks)
        return blocks

    @property
    def first_is_taken(self) -> Ints:
        """Of a condition and its opposite, the even one leads to the first successor."""
        return np.asarray(~self.blocks.condition & 1)

    def _inside(self, targets: Ints) -> Ints:
        return np.where(look_up(self.blocks.region, targets) == self.blocks.region, targets, NONE)

    def _order_successors(self) -> Ints:
        """Two for each block, in an order that inverting a branch does not change."""
        taken, following = self.skip_empty(self.taken), self.skip_empty(self.following)
        is_branch = self.blocks.exit == x86.JCC
        keeps = np.where(is_branch, self.first_is_taken > 0, taken >= 0)
        return np.column_stack(
            [np.where(keeps, taken, following), np.where(keeps, following, taken)]
        )


class Counts(NamedTuple):
    """For each block of a graph."""

    runs: Ints
    taken: Ints
    left: Ints  # By an edge. The rest ended in a call, or returned.
    entered: Ints  # From another function, or by a call.


def count_blocks(graph: Graph, branches: Ints) -> Counts:
    blocks, steps = graph.blocks, graph.code.steps
    sources, targets, counts = branches[:, :3].T
    source, target = graph.locate(sources), find(blocks.start, targets)
    step = find(steps.address, sources)
    kind = look_up(steps.kind, step)
    runs_on = (sources == look_up(blocks.last, source)) & (targets == look_up(blocks.end, source))
    is_call = ((kind == x86.CALL) | (kind == x86.INDIRECT_CALL)) & ~runs_on
    is_edge = (sources == look_up(blocks.last, source)) & (source >= 0) & ~is_call
    is_inner = is_edge & (look_up(blocks.region, source) == look_up(blocks.region, target))
    is_inner &= kind != x86.RET
    left = total(source[is_edge], counts[is_edge], graph.size)
    taken = total(source[is_edge & ~runs_on], counts[is_edge & ~runs_on], graph.size)
    arrived = total(target, counts, graph.size)
    runs = np.maximum(left, arrived)
    per_call = total(step[is_call], counts[is_call], len(steps.address))
    np.maximum.at(runs, source[is_call], per_call[step[is_call]])
    entered = total(target[~is_inner], counts[~is_inner], graph.size)
    return Counts(runs, taken, left, entered)
