"""NumPy types and the few bulk operations that every layer needs."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Bools = NDArray[np.bool_]


def ints(values: Sequence[int]) -> Ints:
    return np.array(values, dtype=np.int64)


def joined(parts: Sequence[Ints]) -> Ints:
    return np.concatenate(parts) if len(parts) else ints([])


def distinct(*parts: Ints) -> Ints:
    """The sorted values of all parts, once each. `np.unique` hashes, which is far slower."""
    values = np.sort(joined(parts))
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


def find(keys: Ints, values: Ints) -> Ints:
    """The index of each value in the sorted `keys`, or -1."""
    if not len(keys):
        return np.full(len(values), -1)
    index = np.minimum(np.searchsorted(keys, values), len(keys) - 1)
    return np.where(keys[index] == values, index, -1)


def find_range(starts: Ints, ends: Ints, values: Ints) -> Ints:
    """The index of the range that holds each value, or -1. Ranges are sorted and disjoint."""
    if not len(starts):
        return np.full(len(values), -1)
    index = np.searchsorted(starts, values, side="right") - 1
    return np.where((index >= 0) & (values < ends[index]), index, -1)


def between(keys: Ints, start: int, end: int) -> list[int]:
    """Those of the sorted `keys` from `start` up to, but not including, `end`."""
    view = keys.data
    low = bisect_left(view, start)
    if low == len(view) or view[low] >= end:
        return []
    return view[low : bisect_left(view, end, low)].tolist()


def spread(starts: Ints, sizes: Ints) -> Ints:
    """Every number of each range, one range after another."""
    shifts: Ints = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    return shifts + np.arange(len(shifts))


def windows(data: bytes | bytearray, dtype: str) -> NDArray[np.integer]:
    """A view whose element i is the integer that starts at byte i."""
    count = max(0, len(data) - np.dtype(dtype).itemsize + 1)
    return np.ndarray((count,), dtype, data, strides=(1,))


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment
