"""Matching the blocks of matched functions, for all functions at once.

Blocks whose hash is unique in both versions of a function are anchors. From these, matches spread
along edges to blocks that are alike, the most alike first. Hashes that were ambiguous may have
become unique by then, so the two steps take turns, with ever looser hashes and thresholds.
"""

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, joined
from bolt_py.profile.matching.graph import Graph
from bolt_py.profile.matching.tables import NONE, Floats, best_pairs, look_up, mix, run_starts

# What each matched neighbour adds to a pair's score, beside a likeness of 0 to 1.
SAME_EDGE, CROSSED_EDGE, ADJACENT = 0.3, 0.15, 0.1
MAX_STEPS = 40  # Of spreading at one threshold.
BLOCK_BITS = 31


def match_blocks(old: Graph, new: Graph, same_shape: Ints) -> Ints:
    """For each old block, its new one or NONE. The groups in `same_shape` need no search."""
    matcher = _Matcher(old, new, same_shape)
    matcher.anchor(_with_neighbours(old, old.tight), _with_neighbours(new, new.tight))
    matcher.spread(1.25)
    matcher.anchor(_with_neighbours(old, old.loose), _with_neighbours(new, new.loose))
    matcher.anchor(old.tight, new.tight, least_bits=4)
    matcher.pair_entries()
    matcher.spread(1.0)
    matcher.spread(0.8)
    matcher.anchor(old.tight, new.tight)
    matcher.spread(0.8)
    matcher.anchor(old.loose, new.loose, least_bits=4)
    matcher.spread(0.65)
    matcher.spread(0.5)
    return matcher.partners


def _with_neighbours(graph: Graph, hashes: Ints) -> Ints:
    sources = np.flatnonzero(~graph.is_empty)
    before = np.zeros(graph.size + 1, np.int64)
    for slot, column in enumerate(graph.successors.T):
        np.add.at(before, column[sources], mix(hashes[sources], slot))
    return mix(hashes, *look_up(hashes, graph.successors, 0).T, before[:-1])


class _Matcher:
    def __init__(self, old: Graph, new: Graph, same_shape: Ints) -> None:
        self._old, self._new = old, new
        self.partners = np.full(old.size, NONE)
        self._is_open = [
            (graph.group >= 0) & ~graph.is_empty & (find(same_shape, graph.group) < 0)
            for graph in (old, new)
        ]
        olds, news = (np.flatnonzero(find(same_shape, graph.group) >= 0) for graph in (old, new))
        self.partners[olds] = news[np.argsort(new.group[news], kind="stable")]
        self._real = [np.flatnonzero(is_open) for is_open in self._is_open]
        self._adjacent = [self._list_adjacent(g, real) for g, real in zip((old, new), self._real)]
        self._waiting = [np.zeros(0, np.int64)]  # Pairs next to matched ones.

    def anchor(self, old_hashes: Ints, new_hashes: Ints, least_bits: int = 0) -> None:
        found = []
        sides = zip((self._old, self._new), (old_hashes, new_hashes), self._is_open)
        for graph, hashes, is_open in sides:
            blocks = np.flatnonzero(is_open)
            blocks = blocks[np.bitwise_count(graph.bits[blocks, 0].view(np.uint64)) >= least_bits]
            keys, first, counts = np.unique(
                mix(hashes[blocks], graph.group[blocks]), return_index=True, return_counts=True
            )
            found.append((keys[counts == 1], blocks[first[counts == 1]]))
        (old_keys, olds), (new_keys, news) = found
        index = find(new_keys, old_keys)
        self._waiting.append(self._accept(olds[index >= 0], news[index[index >= 0]]))

    def pair_entries(self) -> None:
        olds, news = (
            real[run_starts(graph.group[real])]
            for graph, real in zip((self._old, self._new), self._real)
        )
        news = news[np.argsort(self._new.group[news])]
        news = look_up(news, find(self._new.group[news], self._old.group[olds]))
        is_open = self._are_open(olds, news)
        self._waiting.append(self._accept(olds[is_open], news[is_open]))

    def spread(self, threshold: float) -> None:
        pairs, self._waiting = joined(self._waiting), []
        for _ in range(MAX_STEPS):
            pairs = distinct(pairs)
            pairs = pairs[self._are_open(*_split(pairs))]
            scores = self._score(*_split(pairs))
            self._waiting.append(pairs[scores < threshold])
            pairs, scores = pairs[scores >= threshold], scores[scores >= threshold]
            if not len(pairs):
                break
            chosen = best_pairs(*_split(pairs), scores)
            pairs = joined([pairs[~chosen], self._accept(*_split(pairs[chosen]))])
        self._waiting.append(pairs)

    def _are_open(self, olds: Ints, news: Ints) -> Bools:
        return np.asarray(
            (olds >= 0) & (news >= 0) & self._is_open[0][olds] & self._is_open[1][news]
        )

    def _accept(self, olds: Ints, news: Ints) -> Ints:
        """Returns the pairs that these suggest."""
        self.partners[olds] = news
        self._is_open[0][olds] = self._is_open[1][news] = False
        found = []
        for one, other, _ in self._neighbours(olds, news):
            found.append((one << BLOCK_BITS | other)[self._are_open(one, other)])
        return joined(found)

    def _neighbours(self, olds: Ints, news: Ints) -> list[tuple[Ints, Ints, float]]:
        old, new = self._old, self._new
        after = old.successors[olds].T, new.successors[news].T
        beside = self._adjacent[0][olds].T, self._adjacent[1][news].T
        return [
            *((after[0][slot], after[1][slot], SAME_EDGE) for slot in (0, 1)),
            *((after[0][slot], after[1][1 - slot], CROSSED_EDGE) for slot in (0, 1)),
            *((beside[0][slot], beside[1][slot], ADJACENT) for slot in (0, 1)),
            (old.predecessor[olds], new.predecessor[news], 0),
        ]

    def _score(self, olds: Ints, news: Ints) -> Floats:
        old, new = self._old, self._new
        one, other = old.bits[olds].view(np.uint64), new.bits[news].view(np.uint64)
        common, either = (np.bitwise_count(bits).sum(axis=1) for bits in (one & other, one | other))
        scores = common / np.maximum(either, 1)
        for near, other_near, weight in self._neighbours(olds, news):
            scores += weight * ((other_near >= 0) & (look_up(self.partners, near) == other_near))
        # A block with several predecessors need not have picked the same one as its partner.
        source = look_up(self.partners, old.predecessor[olds])
        slot = (old.successors[old.predecessor[olds], 1] == olds).astype(np.int64)
        same, crossed = (new.successors[source, side] == news for side in (slot, 1 - slot))
        return np.asarray(
            scores + (source >= 0) * np.where(same, SAME_EDGE, CROSSED_EDGE * crossed)
        )

    @staticmethod
    def _list_adjacent(graph: Graph, real: Ints) -> Ints:
        """The blocks before and after each, in its function."""
        adjacent = np.full((graph.size, 2), NONE)
        same = graph.group[real[1:]] == graph.group[real[:-1]]
        adjacent[real[1:][same], 0], adjacent[real[:-1][same], 1] = real[:-1][same], real[1:][same]
        return adjacent


def _split(pairs: Ints) -> tuple[Ints, Ints]:
    return pairs >> BLOCK_BITS, pairs & (1 << BLOCK_BITS) - 1
