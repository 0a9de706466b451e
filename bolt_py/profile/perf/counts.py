"""Counting tens of millions of branch entries with NumPy.

The bytes of the binary's executable segments are numbered from 1, and all other addresses get
the number 0. These *codes* are short enough that an entry and the trace after it fit in one
64-bit key: from, to, the length of the trace, and the misprediction bit. Counting is then a sort
of plain integers, which costs the same whether or not stacks repeat. The few entries whose trace
is too long for a key, or runs backwards, are counted as rows.
"""

from collections.abc import Sequence

import numpy as np

from bolt_py.arrays import Ints, find, ints
from bolt_py.errors import BadInputError
from bolt_py.profile.model import EXTERNAL, Target, no_rows, sum_rows
from bolt_py.profile.perf.maps import View
from bolt_py.profile.perf.samples import USER_SPACE_END, Words

KEY_BATCH = 1 << 20
ROW_BATCH = 1 << 17
MAX_CODE_SIZE = 1 << 40
KEY_BITS = 63

OUTSIDE = 0  # The code of every external address.
NO_TRACE = -1  # In place of the code at which a trace ends.
# A key's length field is 0 for NO_TRACE, 1 for a trace that ends OUTSIDE, or 2 + the length.
FIRST_LENGTH = 2


class CodeSpace:
    """Converts run-time addresses to codes, and codes to link-time addresses."""

    def __init__(self, target: Target) -> None:
        sizes = [size for _, _, size in target.segments]
        end = max((address + size for _, address, size in target.segments), default=0)
        if sum(sizes) > MAX_CODE_SIZE or end >= USER_SPACE_END:
            raise BadInputError(f"{target.name}: an executable segment is out of range")
        self.size = sum(sizes) + 1
        self.bits = sum(sizes).bit_length()
        self._firsts = np.cumsum([1, *sizes])[:-1]
        self._segments = target.segments
        # Link-time address minus code, for each segment.
        self._shifts = ints([address for _, address, _ in target.segments]) - self._firsts

    def window_table(self, views: Sequence[View]) -> Words:
        """Start, size and first code, indexed by window, then field, then view."""
        table = np.zeros((max(map(len, views)), 3, len(views)), np.uint64)
        for column, view in enumerate(views):
            for row, (start, end, bias, segment) in enumerate(view):
                first = start - bias - int(self._shifts[segment])
                table[row, :, column] = start, end - start, first
        return table

    def codes(self, addresses: Ints) -> Ints:
        """Of link-time addresses."""
        codes = np.full_like(addresses, OUTSIDE)
        for (_, start, size), shift in zip(self._segments, self._shifts):
            codes = np.where(
                (addresses >= start) & (addresses < start + size), addresses - shift, codes
            )
        return codes

    def addresses(self, codes: Ints) -> Ints:
        segments = np.searchsorted(self._firsts, codes, side="right")
        shifts: Ints = np.append(EXTERNAL - OUTSIDE, self._shifts)
        return codes + shifts[segments]


def encode(addresses: Words, windows: Words) -> Ints:
    """The codes of addresses, given a window table with one column, or one for each address."""
    parts: list[Ints] = []
    for start, size, first in windows:
        codes = addresses - start  # Wraps around for an address below the window.
        inside = codes < size
        codes += first
        codes *= inside
        parts.append(codes.view(np.int64))
    return sum(parts[1:], start=parts[0])


class KeyCounter:
    """Counts integers, in memory that grows only with the number of distinct ones."""

    def __init__(self) -> None:
        self._keys = ints([])
        self._counts = ints([])
        self._pending: list[Ints] = []
        self._pending_size = 0

    def add(self, keys: Ints) -> None:
        self._pending.append(keys)
        self._pending_size += len(keys)
        if self._pending_size >= KEY_BATCH:
            self._flush()

    def result(self) -> tuple[Ints, Ints]:
        """The distinct keys in order, and their counts."""
        self._flush()
        return self._keys, self._counts

    def _flush(self) -> None:
        if not self._pending_size:
            return
        keys, counts = _count_keys(np.concatenate(self._pending))
        self._pending, self._pending_size = [], 0
        index = find(self._keys, keys)
        new = index < 0
        self._counts[index[~new]] += counts[~new]
        places = np.searchsorted(self._keys, keys[new])
        self._keys = np.insert(self._keys, places, keys[new])
        self._counts = np.insert(self._counts, places, counts[new])


class RowCounter:
    """Sums rows by their first `width` columns, in memory that follows the distinct ones."""

    def __init__(self, width: int, counts: int = 1) -> None:
        self._width = width
        self._tables = [no_rows(width + counts)]  # The first is summed up.
        self._pending = 0

    def add(self, rows: Ints) -> None:
        self._tables.append(rows)
        self._pending += len(rows)
        if self._pending > max(ROW_BATCH, len(self._tables[0])):
            self._tables, self._pending = [self.result()], 0

    def count(self, columns: Sequence[Ints], weights: Ints | None) -> None:
        """Add a row for each place in the `columns`, which hold no negative number."""
        widths = [int(column.max(initial=0)).bit_length() for column in columns]
        if weights is not None or sum(widths) > KEY_BITS:
            ones = np.ones_like(columns[0])
            self.add(np.column_stack([*columns, ones if weights is None else weights]))
            return
        keys = np.zeros_like(columns[0])
        for column, width in zip(columns, widths):
            keys <<= width
            keys |= column
        keys, counts = _count_keys(keys)
        shifts = sum(widths) - np.cumsum(widths)
        fields = [keys >> shift & ((1 << width) - 1) for shift, width in zip(shifts, widths)]
        self.add(np.column_stack([*fields, counts]))

    def result(self) -> Ints:
        return sum_rows(self._tables, self._width)


def _count_keys(keys: Ints) -> tuple[Ints, Ints]:
    """The distinct keys and their counts. Sorts `keys` in place."""
    keys.sort()
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    return keys[firsts], np.diff(firsts, append=len(keys))


class BranchCounter:
    """Counts each entry together with the end of the trace that follows it."""

    def __init__(self, space: CodeSpace) -> None:
        self._space = space
        self._length_bits = KEY_BITS - 2 * space.bits
        self._keys = KeyCounter()
        self._rows = RowCounter(3, counts=2)  # from, to, end, count, mispredicted

    def add(
        self, sources: Ints, targets: Ints, ends: Ints, mispredicted: Ints, weights: Ints | None
    ) -> None:
        """Count entries, given as codes. `ends` may hold NO_TRACE."""
        if weights is not None:
            self._rows.add(
                np.column_stack([sources, targets, ends, weights, mispredicted * weights])
            )
            return
        if self._length_bits < 2:
            self._add_rows(sources, targets, ends, mispredicted)
            return
        lengths = ends - targets
        longest = (1 << self._length_bits) - 1 - FIRST_LENGTH
        odd = np.flatnonzero((lengths.view(np.uint64) > longest) & (ends > OUTSIDE))
        lengths += FIRST_LENGTH
        special = np.flatnonzero(ends <= OUTSIDE)
        lengths[special] = ends[special] - NO_TRACE
        keys = sources << self._space.bits
        keys |= targets
        keys <<= self._length_bits
        keys |= lengths
        keys <<= 1
        keys |= mispredicted
        if len(odd):
            self._add_rows(sources[odd], targets[odd], ends[odd], mispredicted[odd])
            keys = np.delete(keys, odd)
        self._keys.add(keys)

    def result(self) -> tuple[Ints, Ints]:
        """The `branches` and `traces` of a Recording."""
        rows = np.concatenate([self._rows.result(), self._unpack_keys()])
        has_trace = rows[:, 2] != NO_TRACE
        touches_binary = (rows[:, 0] != OUTSIDE) | (rows[:, 1] != OUTSIDE)
        for column in range(3):
            rows[:, column] = self._space.addresses(rows[:, column])
        branches = sum_rows([rows[:, [0, 1, 3, 4]][touches_binary]], 2)
        return branches, sum_rows([rows[has_trace, :4]], 3)

    def _add_rows(self, sources: Ints, targets: Ints, ends: Ints, mispredicted: Ints) -> None:
        ones = np.ones_like(sources)
        self._rows.add(np.column_stack([sources, targets, ends, ones, mispredicted]))

    def _unpack_keys(self) -> Ints:
        keys, counts = self._keys.result()
        if not len(keys):
            return no_rows(5)
        code_mask = (1 << self._space.bits) - 1
        lengths = keys >> 1 & ((1 << self._length_bits) - 1)
        targets = keys >> (1 + self._length_bits) & code_mask
        sources = keys >> (1 + self._length_bits + self._space.bits) & code_mask
        ends = np.where(
            lengths < FIRST_LENGTH, lengths + NO_TRACE, targets + lengths - FIRST_LENGTH
        )
        return np.column_stack([sources, targets, ends, counts, counts * (keys & 1)])
