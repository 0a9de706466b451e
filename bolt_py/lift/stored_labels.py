"""Where data may list an address of code, in any form, and what refers to each place in data."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, ints, joined, spread, windows
from bolt_py.elf.binary import Binary, within
from bolt_py.elf.headers import Section
from bolt_py.elf.relocations import StaticRelocations
from bolt_py.elf.symbols import SymbolTable
from bolt_py.lift.data_pointers import DataPointers, data_areas, is_special
from bolt_py.lift.regions import Regions
from bolt_py.lift.survey import Survey, Use
from bolt_py.lift.traits import Trait

NEAR = 4  # Words. The rows of a table of code sites are no wider.
LEA_SIZE = 7
MAX_ODD_ENTRIES = 1 << 12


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
    loosely_taken: Links  # From bytes outside the sound functions that read as taking a label.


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
    in_data = [within(areas, targets) for _, targets in pairs]
    references = Links.of(*((pair[0][rows], pair[1][rows]) for pair, rows in zip(pairs, in_data)))

    words = pointers.words
    likely = (words.proven == 1) | within([area for area in areas if is_special(area)], words.place)
    if not static.present:
        rows = np.flatnonzero((words.place % 8 == 0) & survey.is_instruction(words.target))
        rows = rows[np.argsort(words.place[rows])]
        likely[rows[is_chained(words.place[rows], objects, 8)]] = True
    words = words[likely]
    listed = [(words.place, words.target), (0 * static.narrow_targets, static.narrow_targets)]
    taken = distinct(starts[0])
    reachable = _read_odd_tables(binary, survey, distinct(taken, absolute.target))
    distances: list[tuple[Ints, Ints]] = []
    for area in areas:
        found, possible = _read_distances(binary, regions, survey, area, objects, taken)
        (listed if is_special(area) else distances).extend(found)
        reachable.append(possible)
    return StoredLabels(
        objects,
        references,
        Links.of(*listed),
        Links.of(*distances),
        distinct(*reachable),
        _find_loosely_taken(binary, regions, survey),
    )


def _find_loosely_taken(binary: Binary, regions: Regions, survey: Survey) -> Links:
    """Code without bounds, or with data in it, is searched for a `lea` or a `mov` at every byte."""
    is_sound = ~survey.has(Trait.UNSOUND)[:-1]
    areas = binary.code_areas
    starts = np.sort(joined([regions.ends[is_sound], ints([area.address for area in areas])]))
    ends = np.sort(joined([regions.starts[is_sound], ints([area.end for area in areas])]))
    is_roomy = ends - starts >= LEA_SIZE - 1
    starts, sizes = starts[is_roomy], (ends - starts)[is_roomy] - 4
    byte, word = np.frombuffer(binary.data, np.uint8), windows(binary.data, "<i4")
    places, at = spread(starts, sizes), spread(binary.offsets_of(starts), sizes)
    is_lea = (byte[at - 2] & 0xFB == 0x48) & (byte[at - 1] == 0x8D) & (byte[at] & 0xC7 == 5)
    is_mov = (byte[at] & 0xF8 == 0xB8) & (not binary.is_position_independent)
    rows = np.flatnonzero(is_lea | is_mov)
    targets = word[at[rows] + 1] + (places[rows] + 5) * is_lea[rows]
    is_label = survey.is_instruction(targets)
    return Links.of((places[rows][is_label] + 4, targets[is_label]))


def _read_odd_tables(binary: Binary, survey: Survey, used: Ints) -> list[Ints]:
    """Where runs of distances lead that lie among the code, or are not aligned."""
    is_odd = within(binary.code_areas, used) & ~survey.is_instruction(used)
    is_odd |= (used % 4 != 0) & within(data_areas(binary), used)
    word, found = windows(binary.data, "<i4"), []
    for step in (0, 4):  # They count from the table's start, or each from its own place.
        origins = used[is_odd]
        offsets = binary.offsets_of(origins, 4)
        for _ in range(MAX_ODD_ENTRIES):
            targets = origins + word[np.minimum(offsets, len(word) - 1)]
            goes_on = survey.is_instruction(targets)
            if not goes_on.any():
                break
            found.append(targets[goes_on])
            origins, offsets = origins[goes_on] + step, offsets[goes_on] + 4
    return found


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
    rows = _both_of_pairs(is_alike, len(places))
    runs = places[rows], (bases + values)[rows]

    hits = survey.is_instruction(places + values) & (~is_in_run | is_special(area))
    places, values = places[hits], values[hits]
    owners = regions.locate(places + values)
    alike = (owners[1:] == owners[:-1]) & (values[1:] != values[:-1]) & (np.diff(places) < 4 * NEAR)
    is_listed = is_chained(places, objects, 4)
    possible = joined([possible, (places + values)[is_listed]])
    is_listed = (is_listed & _both_of_pairs(alike, len(places))) | is_special(area)
    return [runs, (places[is_listed], (places + values)[is_listed])], possible


def _both_of_pairs(is_pair: Bools, count: int) -> Bools:
    """`is_pair` tells of each element and the next."""
    return np.asarray(np.append(is_pair, False)[:count] | np.append(False, is_pair)[:count])


def _distance_words(binary: Binary, area: Section) -> tuple[Ints, Ints]:
    """The aligned words that reach code from their own place, or nearly so."""
    skip = min(-area.address % 4, area.size)
    values = np.frombuffer(binary.data, "<i4", (area.size - skip) // 4, area.offset + skip)
    low, high = binary.code_areas[0].address, binary.code_areas[-1].end
    rows = np.flatnonzero((values >= low - area.end) & (values <= high - area.address))
    places, values = area.address + skip + 4 * rows, values[rows].astype(np.int64)
    reaches = (places + values >= low) & (places + values <= high + (1 << 16)) & (values != 0)
    return places[reaches], values[reaches]
