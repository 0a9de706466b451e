"""What is known of a whole binary before any one function is lifted."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bolt_py.arch.x86.engine import MAX_INSTRUCTION_SIZE, identify
from bolt_py.arrays import Ints, distinct, find, ints
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary, within
from bolt_py.elf.cfi import starts_inside_frame
from bolt_py.elf.debug_file import read_stripped_symbols
from bolt_py.elf.eh_frame import EhFrame, read_eh_frame
from bolt_py.elf.library import never_returns
from bolt_py.elf.probes import PROBE_SECTION, Probe, read_probes
from bolt_py.elf.relocations import (
    DynamicRelocations,
    StaticRelocations,
    read_dynamic_relocations,
    read_static_relocations,
)
from bolt_py.elf.symbols import SymbolTable, read_symbols
from bolt_py.errors import UnsupportedError
from bolt_py.ir.function import Region
from bolt_py.lift.data_pointers import DataPointers, Words, find_data_pointers
from bolt_py.lift.regions import NAMELESS, Regions, discover_regions, name_regions
from bolt_py.lift.stored_labels import StoredLabels, find_stored_labels
from bolt_py.lift.survey import BRANCHED, CALLED, JUMPED, READ, TAKEN, Survey, survey_code
from bolt_py.lift.traits import Trait
from bolt_py.workers import Workers

COLD_NAME = re.compile(r"\.cold(\.\d+)?(/\d+)?$")


@dataclass(frozen=True)
class Program:
    binary: Binary
    frame: EhFrame
    symbols: SymbolTable
    dynamic_symbols: SymbolTable
    dynamic_relocations: DynamicRelocations
    static_relocations: StaticRelocations
    regions: Regions
    survey: Survey
    pointers: DataPointers
    labels: StoredLabels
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

    def has_trait(self, index: int, trait: Trait) -> bool:
        """Whether any part of the function has it."""
        traits = self.survey.traits.data
        return any(traits[i] & trait.value for i in (index, *self.cold_parts.get(index, ())))

    def instruction_at(self, address: int) -> bytes:
        """Empty if there is none."""
        offset = self.binary.offset_of(address)
        code = b"" if offset is None else self.binary.data[offset : offset + MAX_INSTRUCTION_SIZE]
        return code[: identify(code)[1]]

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
    def dead_ends(self) -> frozenset[int]:
        """The entries of the functions that never return, and the GOT slots that hold them."""
        regions = self.regions
        own = regions.starts[self.survey.has(Trait.DEAD_END)[:-1]].tolist()
        words, got = self.pointers.words, self.binary.section(".got")
        if got:
            own += words.place[np.isin(words.target, own) & within([got], words.place)].tolist()
        stubs = (region for region in regions.all if region.is_stub)
        return frozenset(
            [*own, *(s.start for s in stubs if never_returns(s.name.partition("@")[0]))]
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
    def words_by_place(self) -> Words:
        """The aligned words that hold an address in code."""
        words = self.pointers.words[self.pointers.words.place % 8 == 0]
        return words[np.argsort(words.place, kind="stable")]

    @cached_property
    def lsdas(self) -> list[int]:
        return sorted({fde.lsda for fde in self.frame.fdes if fde.lsda})

    @cached_property
    def header_addresses(self) -> Ints:
        """Where the kernel and the loader enter the code."""
        starts = [self.binary.dynamic.get(tag, 0) for tag in (c.DT_INIT, c.DT_FINI)]
        return ints([start % (1 << 63) for start in (self.binary.header.entry, *starts)])

    def prepare(self) -> None:
        """Compute what workers will need, so that they share it."""
        _ = self.branch_targets, self.side_entrances, self.cold_parts, self.regions.padded_ends
        _ = self.dead_ends, self.words_by_place, self.lsdas


def read_program(binary: Binary, workers: Workers) -> Program:
    frame = read_eh_frame(binary)
    tables = read_symbols(binary, c.SHT_SYMTAB), read_symbols(binary, c.SHT_DYNSYM)
    dynamic, static = read_dynamic_relocations(binary), read_static_relocations(binary, tables[0])
    regions = discover_regions(binary, frame, tables, dynamic)
    if all(region.is_stub for region in regions.all):
        raise UnsupportedError(f"{binary.path}: no functions found: no symbols and no .eh_frame")
    survey = survey_code(binary, frame, regions, workers)
    pointers = find_data_pointers(binary, tables[1], dynamic, static)
    labels = find_stored_labels(binary, regions, survey, pointers, tables, static)
    parents = _find_parents(frame, regions, survey, pointers)
    if not len(tables[0].entries) and (stripped := read_stripped_symbols(binary)):
        name_regions(regions, stripped)
    probes = read_probes(binary)
    program = Program(
        binary, frame, *tables, dynamic, static, regions, survey, pointers, labels, probes, parents
    )
    program.prepare()
    return program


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
