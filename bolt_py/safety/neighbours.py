"""Which regions work together, by calls or by variables. A set of regions is a mask.

Each mask has an element for each region, and a last one for none.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, find_range, ints
from bolt_py.elf.binary import within
from bolt_py.elf.constants import SHF_WRITE
from bolt_py.lift.data_pointers import Words, data_areas
from bolt_py.lift.program import Program
from bolt_py.lift.survey import TAKEN, References

MAX_USERS = 8  # A variable or a function that is used more widely serves some other purpose.
MAX_HELPER_BYTES = 512  # A larger callee does other work, as for a crash report.
MAX_TABLE_BYTES = 1 << 12  # A longer one is a table of commands or the like.


class Neighbours:
    def __init__(self, program: Program) -> None:
        self.program, regions, survey = program, program.regions, program.survey
        calls = survey.relative.use < TAKEN
        self.callers = regions.locate(survey.relative.end[calls] - 1)
        self.callees = regions.locate(survey.relative.target[calls])
        self.uses = References.join([survey.relative[~calls], survey.absolute])
        self.users = regions.locate(self.uses.end - 1)
        self.is_small: Bools = np.append(regions.ends - regions.starts <= MAX_HELPER_BYTES, False)

    def mask(self, indices: Ints) -> Bools:
        found = np.zeros(len(self.is_small), bool)
        found[indices[indices >= 0]] = True
        return found

    def callers_of(self, chosen: Bools) -> Bools:
        return self.mask(self.callers[chosen[self.callees]])

    def few_callers_of(self, chosen: Bools) -> Bools:
        """Of those that are called from few places."""
        return self.callers_of(chosen & self._is_rarely_called)

    def callees_of(self, chosen: Bools) -> Bools:
        return self.mask(self.callees[chosen[self.callers]])

    def calling(self, names: Collection[str]) -> Bools:
        """The regions that call any of these functions: the file's own, or by the PLT or GOT."""
        program, regions = self.program, self.program.regions
        spellings = [spelling for name in names for spelling in (name, f"{name}@PLT")]
        entries = ints([regions.addresses[name] for name in spellings if name in regions.addresses])
        numbers = [number for name, number in self.imports.items() if name in names]
        slots = program.dynamic_relocations.places[
            np.isin(program.dynamic_relocations.symbols, numbers)
        ]
        found = self.callers_of(self.mask(regions.locate(entries)))
        found |= self.mask(self.users[np.isin(self.uses.target, slots)])
        found[[index for index in np.flatnonzero(found) if regions.all[index].is_stub]] = False
        return found

    def sharers_of(self, chosen: Bools) -> Bools:
        """The regions that use one of the private variables of those that are chosen."""
        used, areas = self.uses_by(chosen).target, self.program.binary.areas
        constants = [area for area in areas if not area.flags & SHF_WRITE or ".got" in area.name]
        rows = np.flatnonzero(np.isin(self.uses.target, used[~within(constants, used)]))
        _, variables, counts = np.unique(
            self.uses.target[rows], return_inverse=True, return_counts=True
        )
        return self.mask(self.users[rows[counts[variables] <= MAX_USERS]])

    def uses_by(self, chosen: Bools) -> References:
        """The addresses that the chosen regions take or read."""
        return self.uses[chosen[self.users]]

    def taken_by(self, chosen: Bools) -> Ints:
        rows = self.uses_by(chosen)
        return np.asarray(rows.target[rows.use == TAKEN])

    def objects_at(self, addresses: Ints) -> tuple[Ints, Ints]:
        """The start and the end of each thing in data that holds one of the addresses."""
        objects = self.program.labels.objects
        in_data = addresses[within(data_areas(self.program.binary), addresses)]
        following = distinct(np.searchsorted(objects, in_data, "right"))
        return objects[following - 1], objects[following]

    def words_in(self, starts: Ints, ends: Ints) -> Words:
        """The addresses of code in those of the objects that are short, in the order of places."""
        words, is_short = self.program.pointers.words, ends - starts <= MAX_TABLE_BYTES
        words = words[find_range(starts[is_short], ends[is_short], words.place) >= 0]
        return words[np.argsort(words.place)]

    def listed_for(self, chosen: Bools) -> Words:
        """The same, in the objects that the chosen regions refer to."""
        return self.words_in(*self.objects_at(self.uses_by(chosen).target))

    def entries_among(self, *addresses: Ints) -> Ints:
        """The regions that start at any of the addresses."""
        found = find(self.program.regions.starts, distinct(*addresses))
        return np.asarray(found[found >= 0])

    @property
    def is_nameless(self) -> bool:
        """Whether the program is static and stripped, so that no name shows what it calls."""
        tables = self.program.symbols, self.program.dynamic_symbols
        return all(len(table.entries) <= 1 for table in tables)

    @cached_property
    def imports(self) -> dict[str, int]:
        """The number of each undefined dynamic symbol."""
        symbols = self.program.dynamic_symbols
        numbers = np.flatnonzero(symbols.entries["section"] == 0).tolist()
        return {symbols.name(number): number for number in numbers}

    @cached_property
    def _is_rarely_called(self) -> Bools:
        calls = np.bincount(self.callees[self.callees >= 0], minlength=len(self.is_small))
        return calls <= MAX_USERS
