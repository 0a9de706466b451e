"""What is known of a whole binary before any one function is lifted."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bolt_py.arrays import Ints, distinct, find, ints, joined
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.cfi import starts_inside_frame
from bolt_py.elf.eh_frame import EhFrame, read_eh_frame
from bolt_py.elf.probes import PROBE_SECTION, Probe, read_probes
from bolt_py.elf.relocations import (
    DynamicRelocations,
    StaticRelocations,
    read_dynamic_relocations,
    read_static_relocations,
)
from bolt_py.elf.symbols import SymbolTable, read_symbols
from bolt_py.errors import UnsupportedError
from bolt_py.lift import bounds
from bolt_py.lift.data_pointers import DataPointers, find_data_pointers, within
from bolt_py.lift.regions import NAMELESS, Region, Regions, discover_regions
from bolt_py.lift.survey import BRANCHED, CALLED, JUMPED, READ, TAKEN, Survey, survey_code
from bolt_py.workers import Workers

COLD_NAME = re.compile(r"\.cold(\.\d+)?(/\d+)?$")
# A callee that pops its return address, or loads it and returns.
PC_THUNK = re.compile(rb"\x41?[\x58-\x5f]|[\x48\x4c]\x8b[\x04\x0c\x14\x1c\x24\x2c\x34\x3c]\x24\xc3")


@dataclass(frozen=True)
class Program:
    binary: Binary
    frame: EhFrame
    symbols: SymbolTable
    dynamic_symbols: SymbolTable
    static_relocations: StaticRelocations
    regions: Regions
    survey: Survey
    pointers: DataPointers
    probes: list[Probe]
    parents: Ints  # For each region, the one whose cold part it is, or itself.

    @cached_property
    def cold_parts(self) -> dict[int, list[int]]:
        parts = defaultdict(list)
        for index in np.flatnonzero(self.parents != np.arange(len(self.parents))).tolist():
            parts[int(self.parents[index])].append(index)
        return dict(parts)

    def parts_of(self, index: int) -> list[Region]:
        return [self.regions.all[i] for i in (index, *self.cold_parts.get(index, ()))]

    def size_of(self, index: int) -> int:
        return sum(part.end - part.start for part in self.parts_of(index))

    def owners_of(self, addresses: Ints) -> Ints:
        """For each address, the first region of the function that holds it, or -1."""
        return np.append(self.parents, -1)[self.regions.locate(addresses)]

    @cached_property
    def probe_sites(self) -> frozenset[int]:
        return frozenset(probe.address for probe in self.probes)

    @cached_property
    def fixed_probes(self) -> bool:
        section = self.binary.section(PROBE_SECTION)
        return section is None or section.is_loaded

    @cached_property
    def branch_targets(self) -> Ints:
        """Where code is called or jumped to from another region, sorted."""
        return self.survey.targets(CALLED, JUMPED, BRANCHED)

    @cached_property
    def pc_thunks(self) -> frozenset[int]:
        """The callees that turn their return address into a value."""
        callees = self.survey.targets(CALLED)
        return frozenset(
            callee
            for callee, offset in zip(callees.tolist(), self.binary.offsets_of(callees).tolist())
            if offset >= 0 and PC_THUNK.match(self.binary.data, offset)
        )

    @cached_property
    def flag_passers(self) -> frozenset[int]:
        return frozenset(self.survey.flag_passers.tolist())

    @cached_property
    def side_entrances(self) -> Ints:
        """Where one function's code calls or jumps into another's, sorted."""
        rows = self.survey.relative
        rows = rows[np.isin(rows.use, (CALLED, JUMPED, BRANCHED))]
        return distinct(rows.target[self.owners_of(rows.end - 1) != self.owners_of(rows.target)])

    @cached_property
    def taken_addresses(self) -> Ints:
        """The addresses that instructions produce as values, sorted."""
        return self.survey.targets(TAKEN)

    @cached_property
    def read_addresses(self) -> Ints:
        """The addresses that instructions or tracers read or write, sorted."""
        return distinct(self.survey.targets(READ), ints(sorted(self.probe_sites)))

    @cached_property
    def loaded(self) -> Ints:
        """Those of them that are reached from %rip, and so without an index. Sorted."""
        return distinct(self.survey.relative.target[self.survey.relative.use == READ])

    @cached_property
    def header_addresses(self) -> Ints:
        """Where the kernel and the loader enter the code."""
        starts = [self.binary.dynamic.get(tag, 0) for tag in (c.DT_INIT, c.DT_FINI)]
        return ints([start % (1 << 63) for start in (self.binary.header.entry, *starts)])

    @cached_property
    def known_places(self) -> Ints:
        """Every address that code, data or a header refers to, or might. Sorted."""
        tables = (self.symbols, self.dynamic_symbols)
        places = [
            *(self.branch_targets, self.taken_addresses, self.read_addresses),
            *(self.pointers.words.target, self.pointers.held, self.pointers.registered),
            self.survey.guesses[within(self.binary.code_areas, self.survey.guesses)],
            *(table.values[table.has_address] for table in tables),
            *(self.header_addresses, self.static_relocations.narrow_targets),
        ]
        return distinct(*places)

    def prepare(self) -> None:
        """Compute what workers will need, so that they share it."""
        _ = self.known_places, self.side_entrances, self.cold_parts, self.regions.padded_ends
        _ = self.pc_thunks, self.loaded


def read_program(binary: Binary, workers: Workers) -> Program:
    frame = read_eh_frame(binary)
    tables = read_symbols(binary, c.SHT_SYMTAB), read_symbols(binary, c.SHT_DYNSYM)
    dynamic, static = read_dynamic_relocations(binary), read_static_relocations(binary, tables[0])
    regions = discover_regions(binary, frame, tables, dynamic)
    if all(region.is_stub for region in regions.all):
        raise UnsupportedError(f"{binary.path}: no functions found: no symbols and no .eh_frame")
    _mark_relocated(regions, dynamic, static)
    survey = survey_code(binary, regions, workers)
    pointers = find_data_pointers(binary, tables[1], dynamic, static)
    _mark_embedded(binary, regions, tables, survey, pointers)
    bounds.mark_bounded_sections(binary, regions, bounds.find_used_ends(binary, survey, pointers))
    bounds.mark_measured(binary, regions, survey)
    parents = _find_parents(frame, regions, survey, pointers)
    probes = read_probes(binary)
    program = Program(binary, frame, *tables, static, regions, survey, pointers, probes, parents)
    program.prepare()
    return program


def _mark_relocated(
    regions: Regions, dynamic: DynamicRelocations, static: StaticRelocations
) -> None:
    for addresses, problem in (
        (dynamic.places, "the loader writes into its code"),
        (static.wrong, "a relocation disagrees with the code or lies outside its section"),
    ):
        found = regions.locate(addresses)
        for index, address in zip(found[found >= 0].tolist(), addresses[found >= 0].tolist()):
            region = regions.all[index]
            region.problem = region.problem or f"{problem} (at {address:#x})"


def _mark_embedded(
    binary: Binary,
    regions: Regions,
    tables: tuple[SymbolTable, SymbolTable],
    survey: Survey,
    pointers: DataPointers,
) -> None:
    """Keep code that a runtime embeds as data, as V8 does: it looks into it, and may copy it.

    Such a block has a label that is no function's and whose address is used, and has no FDEs.
    """
    labels = distinct(*(table.values[table.has_address & ~table.is_function] for table in tables))
    labels = labels[np.isin(labels, joined([survey.targets(TAKEN), pointers.words.target]))]
    labels = labels[within(binary.code_areas, labels)]
    end = 0
    for label, first in zip(labels.tolist(), np.searchsorted(regions.starts, labels).tolist()):
        end = max(end, first)
        while end < len(regions.all) and not (region := regions.all[end]).fde:
            region.problem = region.problem or f"it is in code that is used as data (at {label:#x})"
            end += 1


def _find_parents(frame: EhFrame, regions: Regions, survey: Survey, pointers: DataPointers) -> Ints:
    """Tie each cold part to the one function that jumps to it.

    Without a name, a cold part is a region that is never called, and that starts inside a frame,
    is entered by a conditional jump, or jumps into the middle of the other. A wrong answer costs
    only speed: each instruction keeps its own unwind row whichever function it moves with.
    """
    rows = survey.relative
    jumps = rows[(rows.use == JUMPED) | (rows.use == BRANCHED)]
    sources, targets = regions.locate(jumps.end - 1), regions.locate(jumps.target)
    crossing = (targets >= 0) & (sources != targets)
    jumps, sources, targets = jumps[crossing], sources[crossing], targets[crossing]
    inward = jumps.target != regions.starts[targets]
    suspects = {*sources[inward].tolist(), *targets[inward | (jumps.use == BRANCHED)].tolist()}
    used = rows.target[(rows.use == CALLED) | (rows.use == TAKEN)]
    is_used = find(distinct(used), regions.starts) >= 0

    def is_cold(index: int) -> bool:
        region = regions.all[index]
        if not region.name.startswith(NAMELESS):
            return bool(COLD_NAME.search(region.name))
        if region.fde is None or is_used[index]:
            return False
        if starts_inside_frame(frame, region.fde):
            return True
        # The signs below are mutual, but linkers put cold parts before all other code.
        return index in suspects and bool(unheld[index]) and min(jumpers[index]) > index

    unheld = find(pointers.held, regions.starts) < 0
    jumpers: dict[int, set[int]] = defaultdict(set)
    for source, target in zip(sources.tolist(), targets.tolist()):
        jumpers[target].add(source)
    for source, target in zip(sources[inward].tolist(), targets[inward].tolist()):
        jumpers[source].add(target)
    cold = {index for index in jumpers if is_cold(index)}
    parents = np.arange(len(regions.all))
    for index in cold:
        owners = [other for other in jumpers[index] if other not in cold]
        if len(owners) == 1 and not regions.all[owners[0]].is_stub:
            parents[index] = owners[0]
    return parents
