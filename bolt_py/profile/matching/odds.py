"""How often a branch is taken: as its partner was or, without one, as branches like it were."""

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, find
from bolt_py.profile.matching.graph import Counts, Graph
from bolt_py.profile.matching.tables import Floats, look_up, mix

DOUBT = 0.5  # So many branches that go either way are added to each kind's record.
VOICE = 0.4  # What each kind counts for, since the kinds tell much the same.
FORWARD_ODDS = -0.5  # A logarithm. Compilers put what they think likely next.
MIN_SHARE = 0.02


class Predictor:
    """Learns from the profile how each kind of edge fares, in the program at hand."""

    def __init__(self, graph: Graph, counts: Counts) -> None:
        ran = np.flatnonzero((graph.blocks.exit == x86.JCC) & (counts.left > 0))
        taken = counts.taken[ran] / counts.left[ran]
        self._tables = []
        for kinds in _kinds_of_edges(graph, ran):
            keys, index = np.unique(np.concatenate(kinds), return_inverse=True)
            used = np.bincount(index, np.concatenate([taken, 1 - taken]), len(keys))
            unused = np.bincount(index, minlength=len(keys)) - used
            self._tables.append((keys, np.append(np.log((used + DOUBT) / (unused + DOUBT)), 0)))

    def predict(self, graph: Graph) -> Floats:
        """For each block, the share of its runs that take its conditional jump."""
        branches = np.flatnonzero(graph.blocks.exit == x86.JCC)
        odds = np.where(graph.blocks.target < graph.blocks.end, 0, FORWARD_ODDS)
        for (keys, table), (taken, other) in zip(self._tables, _kinds_of_edges(graph, branches)):
            odds[branches] += VOICE * (table[find(keys, taken)] - table[find(keys, other)])
        return np.asarray(np.clip(1 / (1 + np.exp(-odds)), MIN_SHARE, 1 - MIN_SHARE))


def _kinds_of_edges(graph: Graph, branches: Ints) -> list[tuple[Ints, Ints]]:
    """In several ways, a hash for the edge that is taken and one for the other."""
    blocks, slot = graph.blocks, graph.first_is_taken[branches]
    targets = [graph.skip_empty(side[branches]) for side in (graph.taken, graph.following)]
    tight, loose = ([look_up(h, t, 0) for t in targets] for h in (graph.tight, graph.loose))
    own, distance = graph.tight[branches], (blocks.target - blocks.end)[branches]
    layout = mix(np.sign(distance) * (np.frexp(distance)[1] // 2 + 1), targets[0] < 0)
    return [
        (mix(own, slot, tight[0]), mix(own, 1 - slot, tight[1])),
        (mix(own, slot), mix(own, 1 - slot)),
        (loose[0], loose[1]),
        (mix(layout, 0), mix(layout, 1)),
    ]


def matched_shares(old: Graph, new: Graph, counts: Counts, partners: Ints) -> tuple[Ints, Floats]:
    """The new branches whose partners ran and tell which way, and the share that each takes."""
    olds = np.flatnonzero((partners >= 0) & (old.blocks.exit == x86.JCC) & (counts.left > 0))
    olds = olds[new.blocks.exit[partners[olds]] == x86.JCC]
    news = partners[olds]
    before = [
        look_up(partners, old.skip_empty(side[olds]), -2) for side in (old.taken, old.following)
    ]
    after = [
        look_up(np.arange(new.size), new.skip_empty(side[news]), -3)
        for side in (new.taken, new.following)
    ]
    straight, crossed = (
        2 * (before[0] == after[slot]) + 2 * (before[1] == after[1 - slot]) for slot in (0, 1)
    )
    conditions = old.blocks.condition[olds] ^ new.blocks.condition[news]
    votes = straight - crossed + (conditions == 0) - (conditions == 1)
    taken = counts.taken[olds] / counts.left[olds]
    return news[votes != 0], np.where(votes > 0, taken, 1 - taken)[votes != 0]
