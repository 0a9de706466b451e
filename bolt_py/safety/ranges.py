"""Ranges of code that the program, or the loader, treats as more than code."""

import re
from collections.abc import Iterator

import numpy as np

from bolt_py.arch.x86.engine import REGISTERS, disassemble
from bolt_py.arrays import Ints, distinct, find, ints, joined
from bolt_py.elf.binary import Binary, within
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.program import Program
from bolt_py.lift.regions import Regions
from bolt_py.lift.survey import TAKEN

MAX_MEASURED = 16 << 10  # Bytes from a function to the marker of its end.
NEARBY = 32  # Bytes from one instruction of a subtraction to the next.
SUB_IMMEDIATE = re.compile(rb"\x81[\xe8-\xef]|.\x2d", re.DOTALL)
SUB_REGISTERS = re.compile(rb"[\x29\x2b][\xc0-\xff]")


Range = tuple[int, int, Pin]  # All code from the first address up to the second stays.


def find_used_ends(program: Program) -> Ints:
    """The ends of code sections that are used as values, like `__stop_NAME` and `etext`."""
    ends = ints([area.end for area in program.binary.code_areas])
    return ends[np.isin(ends, joined([program.taken_addresses, program.pointers.section_ends]))]


def relocated_code(program: Program) -> Iterator[Range]:
    """A copy would miss what the loader writes, and a wrong relocation shows a changed file."""
    for addresses, reason in (
        (program.dynamic_relocations.places, Reason.LOADER_WRITES),
        (program.static_relocations.wrong, Reason.BAD_RELOCATION),
    ):
        for address in addresses[program.regions.locate(addresses) >= 0].tolist():
            yield address, address + 1, Pin(reason, address)


def embedded_code(program: Program) -> Iterator[Range]:
    """A runtime that embeds code as data, as V8 does, looks into it and may copy it.

    Such a block has a label that is no function's and whose address is used, and has no FDEs.
    """
    tables, regions = (program.symbols, program.dynamic_symbols), program.regions
    labels = distinct(*(table.values[table.has_address & ~table.is_function] for table in tables))
    used = joined([program.taken_addresses, program.pointers.words.target])
    labels = labels[np.isin(labels, used) & within(program.binary.code_areas, labels)]
    end = 0
    for label, first in zip(labels.tolist(), np.searchsorted(regions.starts, labels).tolist()):
        end = max(end, first)
        while end < len(regions.all) and not (region := regions.all[end]).fde:
            yield region.start, region.end, Pin(Reason.EMBEDDED, label)
            end += 1


def bounded_sections(program: Program) -> Iterator[Range]:
    """Allocators and tracers test whether a program counter lies in a section of their own.

    Linkers define bounds only for a section whose name is a C identifier.
    """
    used_ends = find_used_ends(program)
    for area in program.binary.code_areas:
        if area.name.isidentifier() and area.end in used_ends:
            yield area.address, area.end, Pin(Reason.SECTION_BOUNDS, area.address)


def measured_code(program: Program) -> Iterator[Range]:
    """A program that subtracts the addresses of two neighbours may copy the code between them."""
    binary, regions, survey = program.binary, program.regions, program.survey
    for rows in (survey.relative, survey.absolute):
        rows = rows[(rows.use == TAKEN) & (find(regions.starts, rows.target) >= 0)]
        for step in (1, 2):  # One of the addresses may be loaded twice.
            ones, others = rows[:-step], rows[step:]
            spans = np.abs(others.target - ones.target)
            pairs = (others.end - ones.end <= NEARBY) & (spans > 0) & (spans <= MAX_MEASURED)
            columns = (ones.field, others.field, others.end, ones.target, others.target)
            for first, second, end, *targets in np.column_stack(columns)[pairs].tolist():
                if _are_subtracted(binary, regions, first, second, end):
                    low, high = sorted(targets)
                    yield low, high, Pin(Reason.MEASURED, low)


def _are_subtracted(binary: Binary, regions: Regions, first: int, second: int, end: int) -> bool:
    """`first` and `second` are the fields of two instructions. The latter ends at `end`."""
    region = regions.at(first)
    if region is None or end > region.end:
        return False
    if SUB_IMMEDIATE.fullmatch(binary.read(second - 2, 2)):
        return not binary.is_position_independent
    start = first + 4
    code = binary.read(start, min(end + NEARBY, region.end) - start)
    if not SUB_REGISTERS.search(code, end - start):
        return False
    byte = binary.read(first - 1, 1)[0]  # Of a lea or a mov, it has the register's low bits.
    low = byte >> 3 if byte & 0xC7 == 5 else byte & 7
    holders: dict[int | None, int] = {low: first, low + 8: first}  # Which address each has.
    for at, size, mnemonic, operands in disassemble(code, start):
        head, _, rest = operands.partition(", ")
        target, source = REGISTERS.get(head), REGISTERS.get(rest)
        if mnemonic == "sub" and {holders.get(target), holders.get(source)} == {first, second}:
            return True
        if mnemonic in ("call", "jmp", "ret"):
            break
        if target is not None and mnemonic not in ("cmp", "test", "push"):
            holders.pop(target, None)
            if at + size == end:
                holders[target] = second
            elif mnemonic == "mov" and source in holders:
                holders[target] = holders[source]
    return False
