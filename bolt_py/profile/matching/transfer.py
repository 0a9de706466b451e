"""The records of an old profile, moved to the new build's addresses."""

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Ints, distinct, find, joined
from bolt_py.profile.matching.blocks import match_blocks
from bolt_py.profile.matching.code import Build, Code, read_code
from bolt_py.profile.matching.flow import Evidence
from bolt_py.profile.matching.functions import identities
from bolt_py.profile.matching.graph import Counts, Graph, count_blocks
from bolt_py.profile.matching.odds import Predictor, matched_shares
from bolt_py.profile.matching.tables import NONE, look_up, total
from bolt_py.profile.model import EXTERNAL, no_rows, sum_rows
from bolt_py.workers import Workers

EXACT, LOOSE, LOST = range(3)
LOOSE_CONFIDENCE = 0.4
GUESSED_DEPTH = 4  # How far calls are followed into functions without a profile.
GUESSED_SHARE = 3e-8  # Of all counts: a function that is called less often gets no guess.


class Transfer:
    def __init__(
        self, old: Build, new: Build, old_code: Code, new_code: Code, partners: Ints
    ) -> None:
        self._old_build, self._new_build, self._partners = old, new, partners
        old_ids, self._new_ids = identities(partners, len(new.regions.all))
        self._old, self._new = Graph(old_code, old_ids), Graph(new_code, self._new_ids)
        regions, shapes = old_code.functions
        index = find(new_code.functions.region, partners[regions])
        is_same = (index >= 0) & (look_up(new_code.functions.shape, index) == shapes)
        self._same_shape, self._changed = (
            regions[is_same],
            partners[regions[(index >= 0) & ~is_same]],
        )
        self._block_partners = match_blocks(self._old, self._new, self._same_shape)

    def grade(self, addresses: Ints) -> Ints:
        """EXACT, LOOSE or LOST, for the code at each old address."""
        olds = self._old.skip_empty(self._old.locate(addresses))
        news = look_up(self._block_partners, olds)
        is_exact = look_up(self._old.tight, olds) == look_up(self._new.tight, news)
        grades = np.where(news < 0, LOST, np.where(is_exact, EXACT, LOOSE))
        return np.where(self._is_same_shape(addresses), EXACT, grades)

    def move_samples(self, samples: Ints) -> Ints:
        addresses = self._move(samples[:, 0])
        return sum_rows([np.column_stack([addresses, samples[:, 1]])[addresses >= 0]], 1)

    def move_branches(self, branches: Ints, workers: Workers) -> Ints:
        counts = count_blocks(self._old, branches)
        predictor = Predictor(self._old, counts)
        evidence = self._gather_evidence(branches, counts, predictor)
        is_cold = self._find_cold_callees(evidence.runs)
        evidence.expect_cold(is_cold)
        runs, edges = evidence.infer(np.sort(self._changed))
        rows = [self._move_unchanged(branches), self._move_indirect_calls(branches, runs)]
        rows.append(_describe(self._new, runs, edges, rows[-1]))
        entered = [_entries(self._new_build, self._new, runs, edges)]
        known, least = self._new.code.functions.region, GUESSED_SHARE * int(branches[:, 2].sum())
        for _ in range(GUESSED_DEPTH):
            calls = self._count_calls(np.concatenate(rows))
            calls[known] = 0
            wanted = np.flatnonzero(calls > least)
            graph = Graph(read_code(self._new_build, wanted, workers), self._new_ids)
            guess = _guess(graph, look_up(calls, self._entry_regions(graph)), predictor)
            guess.expect_cold(is_cold)
            rows.append(_describe(graph, *guess.infer(wanted), no_rows(4)))
            known = distinct(known, wanted)
        return self._settle_entries(np.concatenate(rows), np.concatenate(entered), known)

    def _is_same_shape(self, addresses: Ints) -> Bools:
        return find(self._same_shape, self._old_build.regions.locate(addresses)) >= 0

    def _move(self, addresses: Ints) -> Ints:
        """The new instruction that has each old one's place in its function or block, or NONE."""
        old, new = self._old, self._new
        old_steps, new_steps = old.code.steps.address, new.code.steps.address
        step, block = find(old_steps, addresses), old.locate(addresses)
        region, partner = look_up(old.blocks.region, block), look_up(self._block_partners, block)
        start = look_up(self._old_build.regions.starts, region)
        new_start = look_up(self._new_build.regions.starts, look_up(self._partners, region))
        same = step - find(old_steps, start) + find(new_steps, new_start)
        (first, last), (new_first, new_last) = (
            [find(steps, look_up(edge, index)) for edge in (graph.blocks.start, graph.blocks.last)]
            for steps, graph, index in ((old_steps, old, block), (new_steps, new, partner))
        )
        scaled = new_first + (step - first) * (new_last - new_first) // np.maximum(last - first, 1)
        index = np.where(
            find(self._same_shape, region) >= 0, same, np.where(partner < 0, NONE, scaled)
        )
        return look_up(new_steps, np.where(step >= 0, index, NONE))

    def _move_targets(self, addresses: Ints) -> Ints:
        """A function's entry goes to its partner's. Other places must be in unchanged code."""
        region = look_up(self._partners, find(self._old_build.regions.starts, addresses))
        inner = np.where(self._is_same_shape(addresses), self._move(addresses), EXTERNAL)
        return np.where(region >= 0, look_up(self._new_build.regions.starts, region), inner)

    def _move_unchanged(self, branches: Ints) -> Ints:
        """What leaves unchanged functions, and what enters them other than from changed ones."""
        is_same = self._is_same_shape(branches[:, 0])
        enters = self._is_same_shape(branches[:, 1])
        rows, is_same = branches[is_same | enters], is_same[is_same | enters]
        old_steps, new_steps = self._old.code.steps, self._new.code.steps
        sources = np.where(is_same, self._move(rows[:, 0]), EXTERNAL)
        step = find(old_steps.address, rows[:, 0])
        is_direct = is_same & (look_up(old_steps.target, step, -2) == rows[:, 1])
        direct = look_up(new_steps.target, find(new_steps.address, sources))
        targets = np.where(is_direct, direct, self._move_targets(rows[:, 1]))
        moved = np.column_stack([sources, targets, rows[:, 2:]])
        return np.asarray(moved[(sources >= 0) | (targets >= 0)])

    def _move_indirect_calls(self, branches: Ints, runs: Ints) -> Ints:
        """In matched blocks, the first such call stands for the first, and so on."""
        old, new = self._old, self._new
        olds, news = (
            g.code.steps.address[g.code.steps.kind == x86.INDIRECT_CALL] for g in (old, new)
        )
        rows = branches[find(olds, branches[:, 0]) >= 0]
        rows = rows[find(self._old_build.regions.starts, rows[:, 1]) >= 0]
        block = old.locate(rows[:, 0])
        partner = look_up(self._block_partners, block)
        rank = find(olds, rows[:, 0]) - np.searchsorted(olds, old.blocks.start[block])
        index = np.searchsorted(news, look_up(new.blocks.start, partner)) + rank
        sites = look_up(news, np.where(index < len(news), index, NONE))
        fits = (partner >= 0) & (new.locate(sites) == partner) & (look_up(runs, partner) > 0)
        rows = rows[fits]
        return np.column_stack([sites[fits], self._move_targets(rows[:, 1]), rows[:, 2:]])

    def _gather_evidence(self, branches: Ints, counts: Counts, predictor: Predictor) -> Evidence:
        old, new = self._old, self._new
        olds = np.flatnonzero(self._block_partners >= 0)
        news = self._block_partners[olds]
        runs, confidence = np.full(new.size, NONE), np.zeros(new.size)
        runs[news] = counts.runs[olds]
        confidence[news] = np.where(old.tight[olds] == new.tight[news], 1, LOOSE_CONFIDENCE)
        old_entry = find(
            old.blocks.start, self._old_build.regions.starts[self._new_ids[self._changed]]
        )
        new_entry = find(new.blocks.start, self._new_build.regions.starts[self._changed])
        is_open = (old_entry >= 0) & (new_entry >= 0) & (look_up(runs, new_entry) == NONE)
        runs[new_entry[is_open]] = counts.entered[old_entry[is_open]]
        confidence[new_entry[is_open]] = LOOSE_CONFIDENCE
        shares = predictor.predict(new)
        told, told_shares = matched_shares(old, new, counts, self._block_partners)
        shares[told] = told_shares
        is_entry, is_exit = np.zeros(new.size, bool), np.zeros(new.size, bool)
        is_entry[news] = (counts.entered[olds] > 0) & (new.predecessor[news] < 0)
        is_exit[news] = 2 * counts.left[olds] < counts.runs[olds]

        source = old.locate(branches[:, 0])
        rows = branches[
            (look_up(old.blocks.exit, source) == x86.INDIRECT_JMP)
            & (look_up(old.blocks.last, source) == branches[:, 0])
        ]
        source = look_up(self._block_partners, old.locate(rows[:, 0]))
        target = look_up(self._block_partners, find(old.blocks.start, rows[:, 1]))
        fits = (look_up(new.blocks.exit, source) == x86.INDIRECT_JMP) & (rows[:, 2] > 0)
        fits &= look_up(new.blocks.region, source) == look_up(new.blocks.region, target)
        jumps = sum_rows([np.column_stack([source, target, rows[:, 2]])[fits]], 2)
        return Evidence(new, runs, confidence, shares, is_entry, is_exit, jumps)

    def _find_cold_callees(self, runs: Ints) -> Bools:
        """For each new region, whether matched blocks call it, and none of those ran."""
        references, size = self._new.code.references, len(self._new_ids)
        runs = runs[self._new.locate(references.site)]
        cold, hot = (total(references.callee, 1 * rows, size) for rows in (runs == 0, runs > 0))
        hot[self._new.code.functions.region] = 1
        return np.asarray((cold > 0) & (hot == 0))

    def _count_calls(self, rows: Ints) -> Ints:
        """For each new region, how often others call or jump to its start."""
        regions = self._new_build.regions
        callees = self._new_build.resolve(rows[:, 1])[0]
        callees[(regions.locate(rows[:, 0]) == callees) | (rows[:, 0] < 0)] = NONE
        return total(callees, rows[:, 2], len(regions.all))

    def _entry_regions(self, graph: Graph) -> Ints:
        return find(self._new_build.regions.starts, graph.blocks.start)

    def _settle_entries(self, rows: Ints, entered: Ints, known: Ints) -> Ints:
        """A function is entered from outside as often as its callers leave unexplained."""
        regions = self._new_build.regions
        is_entry = (rows[:, 0] < 0) & (find(regions.starts, rows[:, 1]) >= 0)
        wanted = np.concatenate([rows[is_entry, 1:3], entered])
        rows = rows[~is_entry]
        callees = regions.locate(rows[:, 1])
        # A count for its entry alone would have a function split after one block.
        rows[(callees >= 0) & (find(known, callees) < 0) & (rows[:, 0] >= 0), 1] = EXTERNAL
        arrivals = find(regions.starts, rows[:, 1])
        arrivals[self._is_same_shape_new(rows[:, 0]) & self._is_same_shape_new(rows[:, 1])] = NONE
        size = len(regions.all)
        rest = total(find(regions.starts, wanted[:, 0]), wanted[:, 1], size)
        rest -= total(arrivals, rows[:, 2], size)
        outside = np.column_stack([0 * rest + EXTERNAL, regions.starts, rest, 0 * rest])
        return sum_rows([rows, outside[rest > 0]], 2)

    def _is_same_shape_new(self, addresses: Ints) -> Bools:
        regions = look_up(self._new_ids, self._new_build.regions.locate(addresses))
        return find(self._same_shape, regions) >= 0


def _guess(graph: Graph, calls: Ints, predictor: Predictor) -> Evidence:
    """For functions of which only the number of calls is known."""
    no = np.zeros(graph.size, bool)
    return Evidence(graph, calls, np.ones(graph.size), predictor.predict(graph), no, no, no_rows(3))


def _entries(build: Build, graph: Graph, runs: Ints, edges: Ints) -> Ints:
    """Rows of a function's address and of how often it is entered."""
    entered = runs - total(edges[:, 1], edges[:, 2], graph.size)
    is_entry = (find(build.regions.starts, graph.blocks.start) >= 0) & (entered > 0)
    return np.column_stack([graph.blocks.start, entered])[is_entry]


def _describe(graph: Graph, runs: Ints, edges: Ints, indirect_calls: Ints) -> Ints:
    """A flow as records: its edges, its jumps to other functions, and its calls."""
    blocks, steps = graph.blocks, graph.code.steps
    leaving = runs - total(edges[:, 0], edges[:, 2], graph.size)
    leaves = ((blocks.exit == x86.JCC) | (blocks.exit == x86.JMP)) & (graph.taken < 0)
    calls = np.flatnonzero((steps.kind == x86.CALL) | (steps.kind == x86.INDIRECT_CALL))
    sites = steps.address[calls]
    told = total(find(sites, indirect_calls[:, 0]), indirect_calls[:, 2], len(sites))
    callees = np.where(steps.kind[calls] == x86.CALL, steps.target[calls], EXTERNAL)
    sources = joined([blocks.last[edges[:, 0]], blocks.last[leaves], sites])
    targets = joined([blocks.start[edges[:, 1]], blocks.target[leaves], callees])
    counts = joined([edges[:, 2], leaving[leaves], runs[graph.locate(sites)] - told])
    return np.column_stack([sources, targets, counts, 0 * counts])[counts > 0]
