"""Finding the units that hold given addresses, and working on each so that none fails the run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.dwarf.sections import INFO, DebugSections, read_length
from bolt_py.dwarf.unit import Range, Unit, open_dwarf
from bolt_py.elf.headers import MAX_ADDRESS
from bolt_py.errors import BadInputError, BoltError
from bolt_py.workers import Workers

Result = TypeVar("Result")
MAX_REASONS = 3


@dataclass
class Problems:
    """Why units were passed over: their offsets, by reason."""

    units: dict[str, list[int]] = field(default_factory=dict)

    def add(self, offset: int, reason: str) -> None:
        self.units.setdefault(reason, []).append(offset)

    def describe(self) -> list[str]:
        lines = []
        for reason, offsets in list(self.units.items())[:MAX_REASONS]:
            more = f" and {len(offsets) - 1} more" if len(offsets) > 1 else ""
            lines.append(f"the unit at {INFO}+{offsets[0]:#x}{more}: {reason}")
        if rest := sum(map(len, list(self.units.values())[MAX_REASONS:])):
            lines.append(f"{rest} more units that cannot be read")
        return lines


@contextmanager
def reading_dwarf() -> Iterator[None]:
    """On damaged input pyelftools raises errors of any type, failed assertions among them."""
    try:
        yield
    except BoltError:
        raise
    except Exception as error:
        detail = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise BadInputError(f"unreadable DWARF ({detail})") from error


def map_units(
    phase: str,
    sections: DebugSections,
    addresses: Ints,
    work: Callable[[Unit, Ints], Result],
    workers: Workers,
) -> tuple[list[Result], Problems]:
    """Call `work` on each unit with its share of the sorted `addresses`, if it has any.

    An address that several units claim, as they do for inline functions, goes to the first.
    """
    open_dwarf(sections)  # Decompresses once, before the workers fork.
    problems = Problems()
    sizes = _unit_sizes(sections)
    shares = _share_out(sections, list(sizes), addresses, problems)

    def run(batch: list[int]) -> tuple[list[Result], list[tuple[int, str]]]:
        done, failed = [], []
        for offset in batch:
            try:
                with reading_dwarf():
                    unit = Unit(sections, offset)
                    unit.refuse_split()
                    done.append(work(unit, shares[offset]))
            except BoltError as error:
                failed.append((offset, str(error)))
        return done, failed

    results = []
    for done, failed in workers.map(phase, run, list(shares), [sizes[unit] for unit in shares]):
        results += done
        for offset, reason in failed:
            problems.add(offset, reason)
    return results, problems


def _unit_sizes(sections: DebugSections) -> dict[int, int]:
    """By offset. A bad length hides all later units, and any that we add, so it is an error."""
    reader, sizes = sections.reader(INFO, 0, "the first unit"), {}
    while reader.left:
        offset = reader.offset
        length, _ = read_length(reader, "a unit's length")
        if not length:
            raise reader.error("a unit of length 0")
        reader.skip(length, "a unit")
        sizes[offset] = reader.offset - offset
    return sizes


def _share_out(
    sections: DebugSections, offsets: list[int], addresses: Ints, problems: Problems
) -> dict[int, Ints]:
    listed, free, shares = _listed_ranges(sections), np.ones(len(addresses), bool), {}
    for offset in offsets:
        try:
            with reading_dwarf():
                ranges = listed.get(offset) or _root_ranges(Unit(sections, offset))
        except BoltError as error:
            problems.add(offset, str(error))
            continue
        taken = []
        for start, end in ranges:
            if is_live(sections, start) and end <= MAX_ADDRESS:
                low, high = addresses.searchsorted((start, end))
                taken += addresses[low:high][free[low:high]].tolist()
                free[low:high] = False
        if taken:
            shares[offset] = np.array(sorted(taken), np.int64)
    return shares


def is_live(sections: DebugSections, address: int) -> bool:
    """Linkers point the debug information of discarded code at 0, 1 or -1."""
    return any(area.address <= address < area.end for area in sections.binary.code_areas)


def _root_ranges(unit: Unit) -> list[Range]:
    return unit.ranges(unit.root)


def _listed_ranges(sections: DebugSections) -> dict[int, list[Range]]:
    """From .debug_aranges, which spares opening the units. Clang does not write it."""
    listed: dict[int, list[Range]] = {}
    try:
        with reading_dwarf():
            table = open_dwarf(sections).get_aranges()
    except BadInputError:
        return listed  # Each unit's root says the same.
    for entry in table.entries if table else ():
        found = entry.begin_addr, entry.begin_addr + entry.length
        listed.setdefault(entry.info_offset, []).append(found)
    return listed
