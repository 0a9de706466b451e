"""Where data may list an address of code, in any form, and what refers to each place in data."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, joined
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import Section
from bolt_py.elf.relocations import StaticRelocations
from bolt_py.elf.symbols import SymbolTable
from bolt_py.lift.data_pointers import DataPointers, data_areas, is_special, within
from bolt_py.lift.regions import Regions
from bolt_py.lift.survey import Survey, Use

NEAR = 4  # Words. The rows of a table of code sites are no wider.


@dataclass(frozen=True)
class Links:
    """What stands at each source leads to its target. Sorted by target."""

    source: Ints
    target: Ints

    @classmethod
    def of(cls, *pairs: tuple[Ints, Ints]) -> "Links":
        sources, targets = (joined([pair[column] for pair in pairs]) for column in (0, 1))
        order = np.argsort(targets, kind="stable")
        return cls(sources[order], targets[order])

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        targets = self.target.data
        low = bisect_left(targets, start)
        if low == len(targets) or targets[low] >= end:
            return []
        high = bisect_left(targets, end, low)
        return list(zip(self.source[low:high].tolist(), self.target[low:high].tolist()))


@dataclass(frozen=True)
class StoredLabels:
    objects: Ints  # Where something in data is known to start. A table ends at the next. Sorted.
    references: Links  # To data: from the last byte of an instruction, a word, or 0 for an export.
    listed: Links  # From words that read as an address in code, or lie in a special section.
    distances: Links  # From runs of words that read as distances into one function.
    reachable: Ints  # Where any run of distances might lead, however unlikely. Sorted.


def find_stored_labels(
    binary: Binary,
    regions: Regions,
    survey: Survey,
    pointers: DataPointers,
    symbols: tuple[SymbolTable, SymbolTable],
    static: StaticRelocations,
) -> StoredLabels:
    areas, relative, absolute = data_areas(binary), survey.relative, survey.absolute
    if static.present:
        absolute = absolute[find(static.absolute, absolute.field) >= 0]
    named, exported = (table.values[table.has_address] for table in symbols)
    starts = [relative.target[relative.use == Use.TAKEN], absolute.target, pointers.to_data[1]]
    objects = distinct(*starts, named, exported)
    objects = distinct(
        objects[within(areas, objects)], *(np.array([a.address, a.end]) for a in areas)
    )
    pairs = [(rows.end - 1, rows.target) for rows in (relative, absolute)]
    pairs += [pointers.to_data, (0 * exported, exported)]
    references = Links.of(*(tuple(c[within(areas, pair[1])] for c in pair) for pair in pairs))  # type: ignore[arg-type]

    words = pointers.words
    likely = (words.proven == 1) | within([area for area in areas if is_special(area)], words.place)
    if not static.present:
        rows = np.flatnonzero((words.place % 8 == 0) & survey.is_instruction(words.target))
        rows = rows[np.argsort(words.place[rows])]
        likely[rows[is_chained(words.place[rows], objects, 8)]] = True
    words = words[likely]
    listed = [(words.place, words.target), (0 * static.narrow_targets, static.narrow_targets)]
    reachable, distances, taken = [], list[tuple[Ints, Ints]](), distinct(starts[0])
    for area in areas:
        found, possible = _read_distances(binary, regions, survey, area, objects, taken)
        (listed if is_special(area) else distances).extend(found)
        reachable.append(possible)
    return StoredLabels(
        objects, references, Links.of(*listed), Links.of(*distances), distinct(*reachable)
    )


def is_chained(places: Ints, objects: Ints, size: int) -> Bools:
    """Which of the sorted places follow an object's start with no gap wider than a table's row.

    A number may equal an instruction's address by chance, but a column of them hardly does.
    """
    bases = objects[np.searchsorted(objects, places, side="right") - 1]
    is_first = (np.diff(places, prepend=0) > NEAR * size) | (np.diff(bases, prepend=0) != 0)
    firsts = places[np.maximum.accumulate(np.arange(len(places)) * is_first)]
    return np.asarray((firsts - bases < NEAR * size) & (bases % size == 0))


def _read_distances(
    binary: Binary, regions: Regions, survey: Survey, area: Section, objects: Ints, taken: Ints
) -> tuple[list[tuple[Ints, Ints]], Ints]:
    """A word may count from the start of its table, or from its own place.

    Many numbers read as distances by chance. So the first kind must form a run from the table's
    start, and the second needs a special section or a neighbour that leads to the same function.
    """
    places, values = _distance_words(binary, area)
    following = np.searchsorted(objects, places, side="right")
    bases = objects[following - 1]
    fits = survey.is_instruction(bases + values) | (find(regions.ends, bases + values) >= 0)
    is_first = (np.diff(places, prepend=0) != 4) | (places == bases) | ~np.roll(fits, 1)
    is_in_run = fits & (places[np.maximum.accumulate(np.arange(len(places)) * is_first)] == bases)
    possible = joined([bases + values, objects[following] + values])  # An index may be negative.
    if len(taken):  # An object that only a symbol or a pointer shows may lie within a table.
        possible = joined([possible, taken[np.searchsorted(taken, places, "right") - 1] + values])
    owners = np.where(is_in_run, regions.locate(bases + values), -1)
    is_alike = (owners[1:] == owners[:-1]) & (owners[1:] >= 0) & (bases[1:] == bases[:-1])
    rows = np.flatnonzero(
        np.append(is_alike, False)[: len(places)] | np.append(False, is_alike)[: len(places)]
    )
    runs = places[rows], (bases + values)[rows]

    hits = survey.is_instruction(places + values) & (~is_in_run | is_special(area))
    places, values = places[hits], values[hits]
    owners, is_paired = regions.locate(places + values), np.zeros(len(places), bool)
    alike = (owners[1:] == owners[:-1]) & (values[1:] != values[:-1]) & (np.diff(places) < 4 * NEAR)
    is_paired[1:] |= alike
    is_paired[:-1] |= alike
    is_paired = (is_paired & is_chained(places, objects, 4)) | is_special(area)
    return [runs, (places[is_paired], (places + values)[is_paired])], possible


def _distance_words(binary: Binary, area: Section) -> tuple[Ints, Ints]:
    """The aligned words that reach code from their own place, or nearly so."""
    skip = min(-area.address % 4, area.size)
    values = np.frombuffer(binary.data, "<i4", (area.size - skip) // 4, area.offset + skip)
    low, high = binary.code_areas[0].address, binary.code_areas[-1].end
    rows = np.flatnonzero((values >= low - area.end) & (values <= high - area.address))
    places, values = area.address + skip + 4 * rows, values[rows].astype(np.int64)
    reaches = (places + values >= low) & (places + values <= high + (1 << 16)) & (values != 0)
    return places[reaches], values[reaches]
