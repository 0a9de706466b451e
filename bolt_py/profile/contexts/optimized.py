"""The call chains and branch stacks of an optimized file, as its original would have given them.

Every entry is replaced by the original's branches for it and for the trace after it. That drops
the jumps that layout added, and brings back the ones it removed and the calls that were inlined.
"""

from itertools import count

import numpy as np

from bolt_py.arrays import Ints, ints, spread
from bolt_py.elf.binary import Binary
from bolt_py.origin.new_code import NewCode
from bolt_py.profile.model import no_rows
from bolt_py.profile.perf.counts import CodeSpace
from bolt_py.profile.perf.stacks import ChainedStacks
from bolt_py.profile.shipped.translation import original_branches

MAX_PIECES = 1 << 10  # In a trace. A longer one is taken to be wrong.


class StackTranslator:
    def __init__(self, code: NewCode, space: CodeSpace, original: Binary, old: CodeSpace) -> None:
        """`space` numbers the optimized file's code, and `old` the original's."""
        self._code, self._space = code, space
        self._original, self._old = original, old
        # The original's branches: first those for each piece, then for each branch seen so far.
        self._table, self._bounds = no_rows(2), ints([0])
        self._numbers: dict[int, int] = {}
        self._extend(no_rows(2), np.arange(len(code.kinds)))

    def translate(self, samples: ChainedStacks) -> ChainedStacks:
        sources, targets = map(self._space.addresses, (samples.sources, samples.targets))
        taken = self._numbers_of(samples.sources, samples.targets)
        first, last = self._code.piece_at(targets), self._code.piece_at(np.roll(sources, 1))
        passes = (first >= 0) & (first < last) & (last - first <= MAX_PIECES)
        passes[(samples.depths.cumsum() - samples.depths)[samples.depths > 0]] = False
        # Two runs of the table for each entry. The table is oldest first, and a stack is not.
        low = self._bounds[np.column_stack([first * passes, taken]).ravel()]
        sizes = self._bounds[np.column_stack([last * passes, taken + 1]).ravel()] - low
        rows = self._table[spread(low[::-1], sizes[::-1])[::-1]]
        depths = np.diff(np.append(0, sizes.cumsum())[2 * samples.depths.cumsum()], prepend=0)
        return samples._replace(
            sources=rows[:, 0], targets=rows[:, 1], depths=depths, frames=self._frames(samples)
        )

    def _frames(self, samples: ChainedStacks) -> Ints:
        frames = self._space.addresses(samples.frames)
        old = self._code.old_return_addresses(frames, self._original)
        leaves = (samples.lengths.cumsum() - samples.lengths)[samples.lengths > 0]
        old[leaves] = self._code.old_addresses(frames[leaves])
        return self._old.codes(old)

    def _numbers_of(self, sources: Ints, targets: Ints) -> Ints:
        keys, inverse = np.unique(sources * self._space.size + targets, return_inverse=True)
        if new := [key for key in keys.tolist() if key not in self._numbers]:
            self._numbers.update(zip(new, count(len(self._bounds) - 1)))
            branches = np.column_stack(np.divmod(ints(new), self._space.size))
            self._extend(self._space.addresses(branches), ints([]))
        return ints([self._numbers[key] for key in keys.tolist()])[inverse]

    def _extend(self, branches: Ints, pieces: Ints) -> None:
        rows = original_branches(self._code, self._original, branches, pieces)
        ends = rows[:, 0].searchsorted(np.arange(len(branches) + len(pieces)), side="right")
        self._bounds = np.append(self._bounds, len(self._table) + ends)
        self._table = np.concatenate([self._table, self._old.codes(rows[:, 1:])])
