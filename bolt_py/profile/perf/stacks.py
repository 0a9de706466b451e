"""Branch stacks, without the entries that the program never took in user space.

- An entry with a kernel address at either end belongs to an interrupt or a system call.
- AMD's LbrExtV2 also logs branches that ran speculatively and were undone, and the kernel marks
  them `PERF_BR_SPEC_WRONG_PATH`.
- Intel's Skylake, whose stacks hold 32 entries, sometimes logs the newest branch twice. A tight
  loop looks the same, so the copy goes only if the branch cannot follow itself: if no straight
  code leads from its target to its source.

The neighbours of a dropped entry become adjacent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Ints
from bolt_py.profile.model import EXTERNAL, Target
from bolt_py.profile.perf.counts import CodeSpace, encode
from bolt_py.profile.perf.samples import USER_SPACE_END, Samples, Words, count_in_runs

MISPREDICTED = 1
SPECULATION, WRONG_PATH = 3 << 24, 1 << 24
SKYLAKE_DEPTH = 32
MAX_LOOP_SIZE = 1 << 16  # Of a loop without a taken branch inside.
ALWAYS_TAKEN = (x86.CALL, x86.INDIRECT_CALL, x86.JMP, x86.INDIRECT_JMP, x86.RET)


@dataclass(frozen=True, slots=True)
class Stacks:
    """The entries of many samples end to end, each sample's newest first. Addresses are codes."""

    sources: Ints
    targets: Ints
    mispredicted: Ints
    depths: Ints  # For each sample.


class ChainedStacks(NamedTuple):
    """Samples with their branch stacks as in `Stacks`, and their call chains, innermost first."""

    sources: Ints
    targets: Ints
    depths: Ints
    frames: Ints
    guessed: Bools  # For each frame: it may be another file's.
    lengths: Ints  # Of each chain.
    weights: Ints

    def only(self, chosen: Bools) -> "ChainedStacks":
        entries, frames = np.repeat(chosen, self.depths), np.repeat(chosen, self.lengths)
        stacks = self.sources[entries], self.targets[entries], self.depths[chosen]
        chains = self.frames[frames], self.guessed[frames], self.lengths[chosen]
        return ChainedStacks(*stacks, *chains, self.weights[chosen])


ChainReceiver = Callable[[ChainedStacks], None]


def with_chains(samples: Samples, chosen: Bools, windows: Words, stacks: Stacks) -> ChainedStacks:
    frames, lengths = samples.frames(chosen)
    codes = encode(frames, np.repeat(windows, lengths, axis=2) if windows.shape[2] > 1 else windows)
    guessed = np.zeros(len(frames), bool)
    if samples.guessed is not None:
        guessed = samples.guessed[np.repeat(chosen, samples.chain_lengths)]
    weights = np.ones_like(lengths) if samples.weights is None else samples.weights[chosen]
    entries = stacks.sources, stacks.targets, stacks.depths
    return ChainedStacks(*entries, codes, guessed, lengths, weights)


class StackReader:
    def __init__(self, target: Target, space: CodeSpace) -> None:
        self._read = target.read
        self._space = space
        self._loops: dict[tuple[int, int], bool] = {}

    def read(self, samples: Samples, chosen: Bools, windows: Words) -> Stacks:
        """`windows` is a window table with one column, or one for each chosen sample."""
        sources, targets, flags = samples.entries(chosen)
        depths = samples.depths[chosen]
        dropped = ((sources | targets) >= USER_SPACE_END) | (flags & SPECULATION == WRONG_PATH)
        if windows.shape[2] > 1:
            windows = np.repeat(windows, depths, axis=2)
        mispredicted = flags.view(np.int64) & MISPREDICTED
        columns = [encode(sources, windows), encode(targets, windows), mispredicted]
        if not samples.event.filters_branches:
            newest = (depths.cumsum() - depths)[depths == SKYLAKE_DEPTH]
            same = (sources[newest] == sources[newest + 1]) & ~dropped[newest + 1]
            doubled = newest[same & (targets[newest] == targets[newest + 1])]
            dropped[doubled] |= ~self._can_repeat(columns[0][doubled], columns[1][doubled])
        if dropped.any():
            depths = depths - count_in_runs(dropped, depths)
            columns = [column[~dropped] for column in columns]
        return Stacks(columns[0], columns[1], columns[2], depths)

    def _can_repeat(self, sources: Ints, targets: Ints) -> Bools:
        branches = list(zip(*(self._space.addresses(end).tolist() for end in (sources, targets))))
        for branch in set(branches) - self._loops.keys():
            self._loops[branch] = self._is_loop(*branch)
        return np.array([self._loops[branch] for branch in branches], bool)

    def _is_loop(self, source: int, target: int) -> bool:
        if EXTERNAL in (source, target):
            return source == target
        if not 0 <= source - target <= MAX_LOOP_SIZE:
            return False
        body = self._read(target, source - target) if self._read else b""
        return not np.isin(x86.decode([(target, body)])[0].kind, ALWAYS_TAKEN).any()
