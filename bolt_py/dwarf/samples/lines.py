"""Counts by source line.

The numbers follow llvm-profgen, because clang's thresholds are tuned to them: a line counts as
often as its hottest instruction ran, and a total is the number of bytes of code executed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from bolt_py.arrays import Ints, distinct, find, ints, joined
from bolt_py.dwarf.inventory import map_units
from bolt_py.dwarf.samples.model import (
    LINE_OFFSET_MASK,
    Place,
    Profiles,
    Samples,
    canonical,
    executions,
    innermost,
)
from bolt_py.dwarf.sections import INFO, DebugSections
from bolt_py.dwarf.source_map import SourceFunction, Stack, map_functions
from bolt_py.elf.binary import Binary
from bolt_py.elf.debug_file import find_debug_file, find_symbols
from bolt_py.errors import BadInputError
from bolt_py.workers import Workers

FLOW_SENSITIVE_MARK = b"__llvm_fs_discriminator__\0"  # The symbol of -enable-fs-discriminator.


class Line(NamedTuple):
    places: tuple[Place, ...]  # The calls that it was inlined through, and itself.
    copies: int  # How many unrolling or vectorizing made.


@dataclass(frozen=True)
class LineMap:
    """The instructions of the profiled functions as parallel arrays, sorted by address."""

    addresses: Ints
    sizes: Ints
    functions: Ints  # Any number that tells them apart.
    numbers: Ints  # Into `lines`.
    lines: list[Line]
    entries: dict[int, str]

    def line_at(self, addresses: Ints) -> list[Line | None]:
        rows = find(self.addresses, addresses).tolist()
        return [self.lines[self.numbers[row]] if row >= 0 else None for row in rows]


def read_functions(
    binary: Binary, addresses: Ints, workers: Workers
) -> tuple[list[SourceFunction], list[str]]:
    """The functions that hold the addresses, and warnings."""
    sections, addresses = DebugSections(binary), distinct(addresses)
    try:
        if not sections[INFO]:
            sections = DebugSections(binary, find_debug_file(binary))
        if not sections[INFO]:
            raise BadInputError("no debug information; build it with -g, and do not strip it")
        found, problems = map_units("source lines", sections, addresses, map_functions, workers)
    except BadInputError as error:
        raise BadInputError(f"{sections.holder.path}: {error}") from error
    functions = [function for unit in found for function in unit]
    warnings = [f"{binary.path}: no profile for {line}" for line in problems.describe()]
    if not functions:
        no_lines = f"{binary.path}: no profiled code has debug information; build it with -g"
        raise BadInputError([*warnings, no_lines][0])
    return functions, warnings


def map_lines(
    functions: list[SourceFunction], describe: Callable[[Stack], Line], entries: dict[int, str]
) -> LineMap:
    numbers: dict[Line, int] = {}
    number_of = cache(lambda stack: numbers.setdefault(describe(stack), len(numbers)))
    columns = [
        joined([function.addresses for function in functions]),
        joined([function.sizes for function in functions]),
        np.repeat(np.arange(len(functions)), [len(function.sizes) for function in functions]),
        ints([number_of(stack) for function in functions for stack in function.stacks]),
    ]
    order = np.argsort(columns[0], kind="stable")
    addresses, sizes, owners, lines = (column[order] for column in columns)
    return LineMap(addresses, sizes, owners, lines, list(numbers), entries)


def map_lines_for_clang(binary: Binary, functions: list[SourceFunction]) -> LineMap:
    flow_sensitive = FLOW_SENSITIVE_MARK in find_symbols(binary).strings

    def describe(stack: Stack) -> Line:
        places, copies = [], 1
        for function, offset, base in stack:
            if not flow_sensitive:
                base, rest = _take_component(base)
                copies = _take_component(rest)[0] or 1
            places.append((canonical(function), (offset & LINE_OFFSET_MASK, base)))
        return Line(tuple(places), copies)

    return map_lines(functions, describe, {f.entry: canonical(f.name) for f in functions})


def _take_component(bits: int) -> tuple[int, int]:
    """The lowest number packed in a discriminator, and the bits that follow it.

    A lone 1 bit stands for 0. Otherwise five bits of value follow a 0 bit, and the bit after them
    says whether seven more come.
    """
    if bits & 1:
        return 0, bits >> 1
    low = bits >> 1 & 0x1F
    if bits & 0x40:
        return low | (bits >> 7 & 0x7F) << 5, bits >> 14
    return low, bits >> 7


def count_lines(code: LineMap, ranges: Ints, branches: Ints) -> Profiles:
    """Lines that never ran get a count of 0, which tells the compiler that they are cold. Any
    branch to a function's entry is a call, so tail calls count too.
    """
    profiles: Profiles = defaultdict(Samples)
    counts = executions(code.addresses, ranges)
    ran = np.isin(code.functions, code.functions[counts > 0])
    executed, hottest = Counter[int](), Counter[int]()
    for number, size, count in zip(*(x[ran].tolist() for x in (code.numbers, code.sizes, counts))):
        executed[number] += size * count
        hottest[number] = max(hottest[number], count)
    for number, count in hottest.items():
        places, copies = code.lines[number]
        lines, location = innermost(profiles, places, executed[number]).lines, places[-1][1]
        lines[location] = max(lines[location], count * copies)
    calls = branches[np.isin(branches[:, 1], list(code.entries)) & (branches[:, 2] > 0)]
    for line, (_, target, count) in zip(code.line_at(calls[:, 0]), calls.tolist()):
        callee = code.entries[target]
        profiles[callee].head += count
        if line:
            innermost(profiles, line.places, 0).add_call(line.places[-1][1], callee, count)
    for samples in profiles.values():
        samples.cover_calls()
    return profiles
