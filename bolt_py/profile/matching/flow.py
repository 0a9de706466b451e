"""Counts for every edge of the changed functions, from what is known of their matched blocks.

Flow runs forward from the matched blocks, and splits at each branch by its shares. A matched block
that gets too much or too little then pushes back on the branches before it, through any unmatched
blocks. This is iterative proportional fitting, done for all functions at once.

Say A branches to B and C. A and B are matched, with 100 and 30, and C is new. Whatever the branch's
shares were thought to be, they end at 30 to 70, and C's successors get the 70.
"""

from dataclasses import dataclass

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Ints, find, joined
from bolt_py.profile.matching.graph import Graph
from bolt_py.profile.matching.tables import Floats, run_starts, total

UNSEEN_JUMP = 0.01  # The share of an indirect jump's runs that is expected to go somewhere new.
ROUNDS, SWEEPS = 10, 6  # A sweep takes flow, or push, one block further.
DAMPING = 0.5  # A power: the part of a misfit that one round corrects.
MAX_PUSH = 30
SLACK = 0.3  # Makes a ratio of two tiny counts harmless.
MIN_SHARE = 1e-4  # Lets a branch that was never taken open up, if a later block asks for it.
PASSED_ON = 0.4  # Of the excess that arrives at a block whose count is not trusted at all.


@dataclass(frozen=True)
class Evidence:
    """What is known of each block of the new build's graph."""

    graph: Graph
    runs: Ints  # NONE if unknown.
    confidence: Floats
    taken_shares: Floats
    is_entry: Bools
    is_exit: Bools  # Though it has a successor: it calls something that did not return.
    jumps: Ints  # Indirect ones, as sorted rows of source, target and count.

    def infer(self, regions: Ints) -> tuple[Ints, Ints]:
        """For the sorted `regions`: each block's runs, and rows of source, target and count."""
        graph, size = self.graph, self.graph.size + 1  # The last block is all that lies outside.
        inside = find(regions, graph.blocks.region) >= 0
        sources, targets, shares = self._list_edges(inside)
        is_known = np.append(inside & (self.runs >= 0), False)
        known, trust = (np.append(column, 0) * is_known for column in (self.runs, self.confidence))
        is_root = np.append(self.is_entry, False)
        is_root[run_starts(graph.blocks.region)] = True
        passed_on = np.where(is_known, PASSED_ON * (1 - trust) * ~is_root, 1)
        runs, push = known.astype(np.float64), np.ones(size)
        for _ in range(ROUNDS):
            for _ in range(SWEEPS):
                inflow = np.bincount(targets, runs[sources] * shares, size)
                runs = known + passed_on * np.maximum(inflow - known, 0)
            misfit = np.clip((known + SLACK) / (inflow + SLACK), 1 / MAX_PUSH, MAX_PUSH)
            misfit = np.where(is_root & (misfit > 1), 1, misfit ** (DAMPING * trust))
            for _ in range(SWEEPS):
                later = 1 + np.bincount(sources, shares * (push[targets] - 1), size)
                push = np.where(is_known, misfit, later)
            shares = _normalized(sources, shares * push[targets])
        flows = np.rint(runs[sources] * shares).astype(np.int64)
        rows = np.column_stack([sources, targets, flows])[(flows > 0) & (targets < graph.size)]
        return np.rint(runs[:-1]).astype(np.int64), rows

    def _list_edges(self, inside: Bools) -> tuple[Ints, Ints, Floats]:
        """Sources, targets and shares."""
        graph, exits = self.graph, self.graph.blocks.exit
        is_branch = exits == x86.JCC
        share = self.taken_shares.clip(MIN_SHARE, 1 - MIN_SHARE)
        jumping = np.flatnonzero(inside & (is_branch | (exits == x86.JMP)))
        falling = np.flatnonzero(inside & (is_branch | ((exits == x86.PLAIN) & ~self.is_exit)))
        feeders, orphans, expected = self._list_unseen_jumps(inside)
        sources = joined([jumping, falling, self.jumps[:, 0], feeders])
        targets = joined(
            [graph.taken[jumping], graph.following[falling], self.jumps[:, 1], orphans]
        )
        shares = np.concatenate([share[jumping], 1 - share[falling], self.jumps[:, 2], expected])
        return sources, targets % (graph.size + 1), _normalized(sources, shares.astype(float))

    def _list_unseen_jumps(self, inside: Bools) -> tuple[Ints, Ints, Floats]:
        """A block that nothing leads to is left to its function's busiest indirect jump."""
        graph, regions = self.graph, self.graph.blocks.region
        is_padding = graph.is_empty & (graph.taken < 0)
        is_reached = np.append(self.is_entry, False)
        is_reached[joined([graph.taken, self.jumps[:, 1], run_starts(regions)])] = True
        is_reached[graph.following[~is_padding]] = True
        is_reached[graph.following[is_padding & is_reached[:-1]]] = True
        orphans = np.flatnonzero(inside & ~is_reached[:-1] & ~is_padding & (self.runs != 0))
        jumps = np.flatnonzero(inside & (graph.blocks.exit == x86.INDIRECT_JMP))
        jumps = jumps[np.lexsort((-self.runs[jumps], regions[jumps]))]
        busiest = jumps[run_starts(regions[jumps])]
        index = find(regions[busiest], regions[orphans])
        orphans, feeders = orphans[index >= 0], busiest[index[index >= 0]]
        seen = total(self.jumps[:, 0], self.jumps[:, 2], graph.size)
        rest = np.maximum(self.runs - seen, UNSEEN_JUMP * seen + MIN_SHARE)
        return feeders, orphans, rest[feeders] / np.bincount(feeders)[feeders]


def _normalized(sources: Ints, shares: Floats) -> Floats:
    return np.asarray(shares / np.bincount(sources, shares)[sources])
