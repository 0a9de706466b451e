"""Matching the functions that names do not settle.

Each function has *clues*: its strings and imports, the hashes of its blocks and, as others get
matched, its callers, its callees, and its neighbours in the file and in tables of pointers. An old
and a new function that share a rare clue are a candidate pair, which scores by such clues and by
how alike its code is. Each round accepts the pairs that are best for both members, on easier terms
than the round before.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bolt_py.arrays import Bools, Ints, distinct, find, ints, joined, spread, windows
from bolt_py.elf import constants as c
from bolt_py.lift.regions import NAMELESS
from bolt_py.profile.matching.code import Build, Code, References, hash_name, read_batch
from bolt_py.profile.matching.identical import Identical
from bolt_py.profile.matching.names import stem
from bolt_py.profile.matching.tables import (
    NONE,
    Floats,
    best_pairs,
    join,
    look_up,
    mix,
    run_starts,
    total,
)
from bolt_py.workers import Workers

# The least score, and the least lead over any other candidate, in each round.
ROUNDS = ((1.2, 0.2), (1.1, 0.1), (1.0, 0.1), (0.9, 0.05), (0.8, 0.05), (0.7, 0.02), (0.55, 0))
CLUE_WEIGHT = 0.25  # Of a doubling of the shared clues, against a likeness of 0 to 1.
MAX_PAIRS = 48  # A clue that would suggest more pairs is not rare.
DIMENSIONS = 256
REGION_BITS = 23  # A clue is a hash above a region's index.
REGION_MASK = (1 << REGION_BITS) - 1
TABLE_REACH = 128  # Bytes between pointers that count as neighbours.
PAIRS_AT_ONCE = 1 << 14


class Sketches(NamedTuple):
    region: Ints
    # Each feature adds 1 or -1 somewhere, so like code gives like vectors.
    vector: NDArray[np.int8]


class Outline(NamedTuple):
    sketches: Sketches
    clues: Ints
    references: References


def match_functions(
    old: Build,
    new: Build,
    old_code: Code,
    new_code: Code,
    identical: Identical,
    partners: Ints,
    workers: Workers,
) -> Ints:
    """Add to `partners`, for the functions in `old_code`. `new_code` has those of the others."""
    is_free = np.array([not region.is_stub for region in new.regions.all])
    is_free[partners[partners >= 0]] = False
    wanted, free = old_code.functions.region, np.flatnonzero(is_free)
    if not len(free) or (partners[wanted] >= 0).all():
        return partners
    old_references, new_references = identical.unmatched_references(partners)
    before = _Side(old, [_outline(old, old_code)], [old_references])
    read = partial(_read_outline, new, before.clues >> REGION_BITS)
    outlines = list(workers.map("Matching", read, free.tolist(), new.size_of(free)))
    after = _Side(new, outlines, [new_code.references, new_references])
    partners, is_wanted = partners.copy(), np.isin(np.arange(len(partners)), wanted)
    for least, margin in ROUNDS:
        old_ids, new_ids = identities(partners, len(is_free))
        old_clues = before.list_clues(old_ids, is_wanted & (old_ids < 0))
        olds, news, shared = _suggest_pairs(old_clues, after.list_clues(new_ids, is_free))
        scores = _likeness(before, after, olds, news) + CLUE_WEIGHT * np.log2(1 + shared)
        chosen = best_pairs(olds, news, scores, margin) & (scores >= least)
        partners[olds[chosen]] = news[chosen]
        is_free[news[chosen]] = False
    return partners


def identities(partners: Ints, new_count: int) -> tuple[Ints, Ints]:
    """For the old and the new regions, a number that partners share, or NONE."""
    matched, new_ids = np.flatnonzero(partners >= 0), np.full(new_count, NONE)
    new_ids[partners[matched]] = matched
    return np.where(partners >= 0, np.arange(len(partners)), NONE), new_ids


def _clues(regions: Ints, hashes: Ints) -> Ints:
    return hashes & ~REGION_MASK | regions


def _read_outline(build: Build, known: Ints, batch: list[int]) -> Outline:
    outline = _outline(build, read_batch(build, batch))
    return outline._replace(clues=outline.clues[find(known, outline.clues >> REGION_BITS) >= 0])


def _outline(build: Build, code: Code) -> Outline:
    steps, blocks, references, functions = code
    regions, count = functions.region, len(functions.region)
    rows = np.searchsorted(regions, blocks.region)
    says = np.flatnonzero(steps.token)
    step_rows = np.searchsorted(build.regions.starts[regions], steps.address[says], "right") - 1
    features = distinct(
        *(_clues(rows, hashes)[hashes != 0] for hashes in (blocks.tight, blocks.loose)),
        _clues(step_rows, steps.token[says]),
    )
    places = (features & REGION_MASK) * DIMENSIONS + (features >> REGION_BITS) % DIMENSIONS
    vectors = total(places, features >> 63 | 1, count * DIMENSIONS).clip(-127, 127)
    names = [build.regions.all[region].name for region in regions.tolist()]
    stems = ints([0 if name.startswith(NAMELESS) else hash_name(stem(name)) for name in names])
    clues = distinct(
        _clues(blocks.region, blocks.tight),
        _clues(references.region, mix(references.name))[references.name != 0],
        *(_clues(regions, total(rows, hashes, count)) for hashes in (blocks.tight, blocks.loose)),
        _clues(regions, functions.shape),
        *(_clues(regions, mix(stems, repeat))[stems != 0] for repeat in range(4)),  # Weighs more.
    )
    sketches = Sketches(regions, vectors.astype(np.int8).reshape(count, DIMENSIONS))
    return Outline(sketches, clues, references)


class _Side:
    """What is known of one build's functions."""

    def __init__(self, build: Build, outlines: list[Outline], more: list[References]) -> None:
        self.sketches = join([outline.sketches for outline in outlines])
        self.clues = distinct(*(outline.clues for outline in outlines))
        vectors = self.sketches.vector
        self.lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.int32).clip(1))
        self._references = join([*(outline.references for outline in outlines), *more])
        self._places, self._pointees = _find_pointers(build)

    def list_clues(self, ids: Ints, is_open: Bools) -> Ints:
        """The sorted clues of the open regions, given the identities of the matched ones."""
        found = [self.clues[is_open[self.clues & REGION_MASK]]]
        is_open = np.append(is_open, False)

        def add(regions: Ints, rows: Bools, *columns: Ints) -> None:
            index = np.flatnonzero(rows & is_open[regions])
            hashes = mix(np.full(len(index), len(found)), *(column[index] for column in columns))
            found.append(_clues(regions[index], hashes))

        _, callers, callees, names, contexts = self._references
        caller_ids, callee_ids = ids[callers], look_up(ids, callees)
        what = np.where(callee_ids >= 0, callee_ids, names)
        earlier, later = np.roll(what, 1), np.roll(what, -1)
        for details in ((), (contexts,), (earlier,), (later,), (contexts, earlier, later)):
            add(callees, caller_ids >= 0, caller_ids, *details)
        for details in ((), (contexts,), (earlier,)):
            add(callers, callee_ids >= 0, callee_ids, *details)
        every = np.arange(len(ids))
        for step in (1, -1):
            near = _nearest_matched(ids[::step])[::step]
            add(every, near > 0, ids[every - step * near])
            add(every, near > 0, ids[every - step * near], near)
            held = ids[self._pointees]
            near = _nearest_matched(held[::step])[::step]
            other = np.arange(len(held)) - step * near
            distance = self._places - self._places[other]
            add(self._pointees, (near > 0) & (abs(distance) <= TABLE_REACH), held[other], distance)
        return distinct(*found)


def _nearest_matched(ids: Ints) -> Ints:
    """How far back the nearest identity lies; 0 if there is none."""
    every = np.arange(len(ids))
    latest = np.maximum.accumulate(np.where(ids >= 0, every, NONE))
    return np.where(latest >= 0, every - latest, 0)


def _find_pointers(build: Build) -> tuple[Ints, Ints]:
    """The places of the words that hold a function's address, in order, and those functions."""
    binary, (places, values, _) = build.binary, build.slots
    if not binary.is_position_independent:
        areas = [a for a in binary.areas if not a.is_code and a.type == c.SHT_PROGBITS]
        words = [windows(binary.content(a), "<i8")[-a.address % 8 :: 8] for a in areas]
        places = joined([a.address + 8 * np.arange(len(w)) for a, w in zip(areas, words)])
        values = joined([w.astype(np.int64) for w in words])
    regions = find(build.regions.starts, values)
    return places[regions >= 0], regions[regions >= 0]


def _suggest_pairs(old_clues: Ints, new_clues: Ints) -> tuple[Ints, Ints, Floats]:
    """The pairs that share rare clues, and how many. One that others have too counts in part."""
    old_hashes, new_hashes = old_clues >> REGION_BITS, new_clues >> REGION_BITS
    firsts = run_starts(old_hashes)
    holders = np.diff(firsts, append=len(old_hashes))
    low = np.searchsorted(new_hashes, old_hashes[firsts])
    counts = np.searchsorted(new_hashes, old_hashes[firsts], side="right") - low
    counts *= counts * holders <= MAX_PAIRS
    weights = np.repeat(1 / np.maximum(counts, holders), holders)
    low, counts = np.repeat(low, holders), np.repeat(counts, holders)
    olds = np.repeat(old_clues & REGION_MASK, counts)
    keys = olds << REGION_BITS | new_clues[spread(low, counts)] & REGION_MASK
    pairs, index = np.unique(keys, return_inverse=True)
    shared = np.bincount(index, np.repeat(weights, counts), len(pairs)).astype(np.float64)
    return pairs >> REGION_BITS, pairs & REGION_MASK, shared


def _likeness(before: _Side, after: _Side, olds: Ints, news: Ints) -> Floats:
    """The cosine of each pair's vectors."""
    one, other = find(before.sketches.region, olds), find(after.sketches.region, news)
    products = np.zeros(len(olds))
    for low in range(0, len(olds), PAIRS_AT_ONCE):
        part = slice(low, low + PAIRS_AT_ONCE)
        vectors = before.sketches.vector[one[part]], after.sketches.vector[other[part]]
        products[part] = np.einsum("ij,ij->i", *vectors, dtype=np.int32)
    return np.asarray(products / before.lengths[one] / after.lengths[other])
