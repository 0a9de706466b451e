"""Hashes, and tables that are named tuples of parallel arrays."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bolt_py.arrays import Bools, Ints

Floats = NDArray[np.float64]
Table = TypeVar("Table", bound=tuple[NDArray[Any], ...])
NONE = -1
MULTIPLIER = 0x2545F4914F6CDD1D


def mix(first: Ints, *others: Ints | Bools | int) -> Ints:
    """A 64-bit hash of each row of these columns."""
    hashes = (first + 1) * MULTIPLIER
    for column in others:
        hashes ^= hashes >> 29
        hashes += column
        hashes *= MULTIPLIER
    return hashes ^ hashes >> 32


def take(table: Table, index: Ints | Bools) -> Table:
    return type(table)(*(column[index] for column in table))


def join(tables: Sequence[Table]) -> Table:
    """One table, sorted by the first column."""
    whole = type(tables[0])(*map(np.concatenate, zip(*tables)))
    is_sorted = (whole[0][1:] >= whole[0][:-1]).all()
    return whole if is_sorted else take(whole, np.argsort(whole[0], kind="stable"))


def look_up(values: Ints, index: Ints, default: int = NONE) -> Ints:
    """`values[index]`, where an index may be NONE."""
    return np.where(index >= 0, values[index], default) if len(values) else 0 * index + default


def total(index: Ints, amounts: Ints, size: int) -> Ints:
    """For each of `size` places, the sum of the amounts that go there. NONE goes nowhere."""
    sums = np.zeros(size + 1, np.int64)
    np.add.at(sums, index, amounts)
    return sums[:-1]


def run_starts(values: Ints) -> Ints:
    """Where each run of equal values starts."""
    return np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])


def best_pairs(old: Ints, new: Ints, scores: Floats, margin: float = 0) -> Bools:
    """Which of these distinct pairs are the best, by `margin`, for both of their members."""
    chosen = np.ones(len(old), bool)
    by_score = np.argsort(-scores, kind="stable")
    for side in (old, new):
        order = by_score[np.argsort(side[by_score], kind="stable")]
        is_first = np.zeros(len(order) + 1, bool)
        is_first[run_starts(side[order])] = is_first[-1] = True
        leads = is_first[1:] | (scores[order] - np.append(scores[order[1:]], 0) >= margin)
        chosen[order] &= is_first[:-1] & leads
    return chosen
