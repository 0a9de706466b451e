"""Walking each branch stack backwards from its call chain, to find the context of every trace.

The chain is the stack of calls at the newest branch. Going back in time, a return puts a frame
back and a call takes one away:

    chain: leaf, called from b, called from a        context of the code before the branch
    newest entry   b calls leaf                      a
    next           other returns into b's function   a, and the call that led to other

The rules for what is missing are llvm-profgen's. A tail call replaces its frame. Code outside the
binary, or a frame that is no return address, cuts the context off. A call that is not the one on
the stack shows that the chain had lost a frame, and takes none away. After a trace that cannot
have run, the rest of the sample has no context.

NumPy does this for a batch of samples at once, one call or return of each at a time.
"""

from collections import Counter
from dataclasses import dataclass
from enum import Enum

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, ints
from bolt_py.lift.program import Program
from bolt_py.profile.contexts import code as facts
from bolt_py.profile.contexts.code import CodeTable
from bolt_py.profile.contexts.tree import ROOT, ContextTree
from bolt_py.profile.perf.counts import OUTSIDE, CodeSpace, RowCounter
from bolt_py.profile.perf.samples import count_in_runs
from bolt_py.profile.perf.stacks import ChainedStacks

BATCH_SIZE = 1 << 18  # Entries and frames.


class Skip(Enum):
    NO_CHAIN = "have no call chain"
    NO_ENTRIES = "have an empty branch stack"
    DISAGREES = "have a call chain that does not agree with the branch stack"
    FRAMELESS = "fell in a prologue or an epilogue"


@dataclass(frozen=True)
class ContextCounts:
    """Addresses are link-time addresses, and a context is an index into the first two."""

    parents: list[int]
    sites: list[int]  # The innermost call of each context but the root.
    ranges: Ints  # Rows of context, first instruction, last instruction and count.
    calls: Ints  # Rows of the caller's context, source, target and count. Tail calls are calls.


class Unwinder:
    def __init__(self, program: Program, space: CodeSpace) -> None:
        self.space = space
        self._samples = 0
        self._skipped = Counter[Skip]()
        self.guessed_frames = False  # Some may have been a library's.
        self._code = CodeTable(program, space)
        self._tree = ContextTree()
        self._ranges, self._calls = RowCounter(3), RowCounter(3)
        self._called_from = ints([])  # The sites that branch stacks have shown to run.
        self._waiting: list[ChainedStacks] = []
        self._waiting_size = 0

    def add(self, samples: ChainedStacks) -> None:
        self._waiting.append(samples)
        self._waiting_size += len(samples.sources) + len(samples.frames) + len(samples.depths)
        if self._waiting_size >= BATCH_SIZE:
            self._flush()

    def finish(self) -> ContextCounts:
        self._flush()
        ranges, calls = self._ranges.result(), self._calls.result()
        ranges[:, 2] += ranges[:, 1]
        for rows in (ranges, calls):
            rows[:, 1:3] = self.space.addresses(rows[:, 1:3])
        sites = self.space.addresses(ints(self._tree.sites)).tolist()
        return ContextCounts(self._tree.parents, sites, ranges, calls)

    def describe_skipped(self) -> str:
        reasons = ", ".join(f"{n} {reason.value}" for reason, n in self._skipped.items() if n)
        total = self._skipped.total()
        return f"{total} of {self._samples} samples were skipped: {reasons}" if total else ""

    def _flush(self) -> None:
        if self._waiting:
            batch = ChainedStacks(*map(np.concatenate, zip(*self._waiting)))
            self._waiting, self._waiting_size = [], 0
            if len((batch := self._usable(batch)).depths):
                self._walk(batch)

    def _usable(self, batch: ChainedStacks) -> ChainedStacks:
        """The samples to walk, without the entries that lie wholly outside the binary."""
        sources, targets = self._instructions(batch.sources), self._instructions(batch.targets)
        inside = (sources != OUTSIDE) | (targets != OUTSIDE)
        depths = batch.depths - count_in_runs(~inside, batch.depths)
        sources, targets = sources[inside], targets[inside]
        newest = np.append(targets, OUTSIDE)[depths.cumsum() - depths]
        leaves = np.append(batch.frames, OUTSIDE)[batch.lengths.cumsum() - batch.lengths]
        leaves = self._instructions(leaves)
        disagrees = self._code.functions(leaves) != self._code.functions(newest)
        usable = np.ones(len(depths), bool)
        self._samples += int(batch.weights.sum())
        for reason, flawed in (
            (Skip.NO_ENTRIES, batch.depths == 0),
            (Skip.NO_CHAIN, batch.lengths == 0),
            (Skip.DISAGREES, disagrees & (depths > 0)),
            (Skip.FRAMELESS, self._code.facts(leaves) & facts.FRAMELESS != 0),
        ):
            self._skipped[reason] += int(batch.weights[flawed & usable].sum())
            usable &= ~flawed
        batch = batch._replace(sources=sources, targets=targets, depths=depths)
        return batch.only(usable & (depths > 0))

    def _instructions(self, codes: Ints) -> Ints:
        return np.where(self._code.facts(codes) & facts.INSTRUCTION, codes, OUTSIDE)

    def _walk(self, batch: ChainedStacks) -> None:
        sources, targets, depths = batch.sources, batch.targets, batch.depths
        at_source, at_target = self._code.facts(sources), self._code.facts(targets)
        returned_to, enters = self._code.call_sites(targets), sources == OUTSIDE
        is_return = (at_source & facts.RETURN != 0) | (enters & (returned_to != OUTSIDE))
        is_call = (at_source & facts.CALL != 0) | (enters & ~is_return)
        sites = np.where(is_return, returned_to, sources)
        if batch.guessed.any():
            self._called_from = distinct(self._called_from, sites[is_call | is_return])
        contexts = self._contexts_before(batch, sites, is_call, is_return)

        firsts = depths.cumsum() - depths
        ends = np.roll(sources, 1)
        has_trace = (targets != OUTSIDE) | (ends != OUTSIDE)
        has_trace[firsts] = False
        lengths = ends - targets
        fits = (targets != OUTSIDE) & (lengths >= 0) & (lengths <= at_target >> facts.REACH_SHIFT)
        if (is_broken := has_trace & ~fits).any():
            breaks = np.cumsum(is_broken)
            contexts[breaks > np.repeat(breaks[firsts], depths)] = ROOT

        weights = None if (batch.weights == 1).all() else np.repeat(batch.weights, depths)
        ran = np.flatnonzero(has_trace & fits)
        columns = [contexts[ran - 1], targets[ran], lengths[ran]]
        self._ranges.count(columns, None if weights is None else weights[ran])
        is_entered = (at_target & facts.ENTRY != 0) & ~is_return
        calls = np.flatnonzero(is_entered | (is_call & (targets != OUTSIDE)))
        columns = [np.where(enters[calls], ROOT, contexts[calls]), sources[calls], targets[calls]]
        self._calls.count(columns, None if weights is None else weights[calls])

    def _contexts_before(
        self, batch: ChainedStacks, sites: Ints, is_call: Bools, is_return: Bools
    ) -> Ints:
        """For each entry, the context in which its source ran."""
        moves = np.flatnonzero(is_call | is_return)
        firsts = batch.depths.cumsum() - batch.depths
        first_moves = moves.searchsorted(firsts)
        move_counts = np.diff(first_moves, append=len(moves))
        stacks = _CallStacks(self._tree, *self._callers(batch), move_counts)
        contexts = np.full(len(sites), -1)
        contexts[firsts] = stacks.contexts(np.arange(len(firsts)))
        for step in range(int(move_counts.max())):
            samples = np.flatnonzero(move_counts > step)
            entries = moves[first_moves[samples] + step]
            returns = is_return[entries]
            stacks.push(samples[returns], sites[entries[returns]])
            stacks.pop(samples[~returns], sites[entries[~returns]])
            contexts[entries] = stacks.contexts(samples)
        changes = np.flatnonzero(contexts >= 0)
        return np.repeat(contexts[changes], np.diff(changes, append=len(contexts)))

    def _callers(self, batch: ChainedStacks) -> tuple[Ints, Ints]:
        """Each chain's call sites, innermost first, with one OUTSIDE for a run of unknown ones."""
        leaves = batch.lengths.cumsum() - batch.lengths
        sites = self._code.call_sites(batch.frames)
        sites[leaves] = batch.frames[leaves]
        is_caller = np.ones(len(sites), bool)
        is_caller[leaves] = False
        doubted = np.flatnonzero(batch.guessed & is_caller & (sites != OUTSIDE))
        self.guessed_frames |= bool(len(doubted))
        sites[doubted[~self._are_plausible(sites, is_caller, doubted)]] = OUTSIDE
        is_caller[1:] &= (sites[1:] != OUTSIDE) | (sites[:-1] != OUTSIDE)
        return sites[is_caller], count_in_runs(is_caller, batch.lengths)

    def _are_plausible(self, sites: Ints, is_caller: Bools, frames: Ints) -> Bools:
        """Frames that may be a library's are the binary's if their calls are known to run, or if
        they fit a frame next to them.
        """
        plausible = find(self._called_from, sites[frames]) >= 0
        frames = frames[~plausible]
        outer = np.append(sites * is_caller, OUTSIDE)[frames + 1]
        fits = self._code.may_lead_to(sites[frames], sites[frames - 1])
        plausible[~plausible] = fits | self._code.may_lead_to(outer, sites[frames])
        return plausible


class _CallStacks:
    """A stack of call sites for each sample, each with the context that it opens."""

    def __init__(self, tree: ContextTree, callers: Ints, lengths: Ints, spare: Ints) -> None:
        sizes = 1 + lengths + spare
        self._tree = tree
        self._tops = sizes.cumsum() - sizes
        self._sites = np.full(sizes.sum(), -1)  # So that no call takes the bottom away.
        self._contexts = np.full(sizes.sum(), ROOT)
        outermost = lengths.cumsum() - 1
        for depth in range(int(lengths.max())):
            samples = np.flatnonzero(lengths > depth)
            self.push(samples, callers[outermost[samples] - depth])

    def contexts(self, samples: Ints) -> Ints:
        contexts: Ints = self._contexts[self._tops[samples]]
        return contexts

    def push(self, samples: Ints, sites: Ints) -> None:
        tops = self._tops[samples] + 1
        self._sites[tops] = sites
        self._contexts[tops] = self._tree.enter_all(self._contexts[tops - 1], sites)
        self._tops[samples] = tops

    def pop(self, samples: Ints, sites: Ints) -> None:
        self._tops[samples] -= self._sites[self._tops[samples]] == sites
