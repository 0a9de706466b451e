"""Ranges of code whose bounds the program uses. A copy would lie outside them."""

import re

import numpy as np

from bolt_py.arch.x86.engine import REGISTERS, disassemble
from bolt_py.arrays import Ints, find, ints, joined
from bolt_py.elf.binary import Binary
from bolt_py.lift.data_pointers import DataPointers
from bolt_py.lift.regions import Regions
from bolt_py.lift.survey import TAKEN, Survey

MAX_MEASURED = 16 << 10  # Bytes from a function to the marker of its end.
NEARBY = 32  # Bytes from one instruction of a subtraction to the next.
SUB_IMMEDIATE = re.compile(rb"\x81[\xe8-\xef]|.\x2d", re.DOTALL)
SUB_REGISTERS = re.compile(rb"[\x29\x2b][\xc0-\xff]")


def find_used_ends(binary: Binary, survey: Survey, pointers: DataPointers) -> Ints:
    """The ends of code sections that are used as values, like `__stop_NAME` and `etext`."""
    ends = ints([area.end for area in binary.code_areas])
    return ends[np.isin(ends, joined([survey.targets(TAKEN), pointers.section_ends]))]


def mark_bounded_sections(binary: Binary, regions: Regions, used_ends: Ints) -> None:
    """Allocators and tracers test whether a return address lies in a section of their own.

    Linkers define bounds only for a section whose name is a C identifier.
    """
    for area in binary.code_areas:
        if area.name.isidentifier() and area.end in used_ends:
            problem = f"the program uses the bounds of its section (at {area.address:#x})"
            _mark(regions, area.address, area.end, problem)


def mark_measured(binary: Binary, regions: Regions, survey: Survey) -> None:
    """A program that subtracts the addresses of two neighbours may copy the code between them."""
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
                    _mark(regions, low, high, f"the program measures its code (at {low:#x})")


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


def _mark(regions: Regions, first: int, end: int, problem: str) -> None:
    """A function that starts at the end may move, but its address is the bound."""
    for region in regions.all[slice(*np.searchsorted(regions.starts, (first, end)))]:
        region.problem = region.problem or problem
    if following := regions.at(end):
        following.is_bound = True
