"""Ranges of code whose bounds the program uses. A copy would lie outside them."""

import numpy as np

from bolt_py.arrays import Ints, ints, joined
from bolt_py.elf.binary import Binary
from bolt_py.lift.data_pointers import DataPointers
from bolt_py.lift.regions import Regions
from bolt_py.lift.survey import TAKEN, Survey


def find_used_ends(binary: Binary, survey: Survey, pointers: DataPointers) -> Ints:
    """The ends of code sections that are used as values, like `__stop_NAME` and `etext`."""
    taken = [rows.target[rows.use == TAKEN] for rows in (survey.relative, survey.absolute)]
    ends = ints([area.end for area in binary.code_areas])
    return ends[np.isin(ends, joined([*taken, pointers.section_ends]))]


def mark_bounded_sections(binary: Binary, regions: Regions, used_ends: Ints) -> None:
    """Allocators and tracers test whether a return address lies in a section of their own.

    Linkers define bounds only for a section whose name is a C identifier. A function that starts
    at the end stays too, since its address is the bound.
    """
    for area in binary.code_areas:
        if area.name.isidentifier() and area.end in used_ends:
            problem = f"the program uses the bounds of its section (at {area.address:#x})"
            _mark(regions, area.address, area.end, problem)


def _mark(regions: Regions, first: int, last: int, problem: str) -> None:
    for region in regions.all[slice(*np.searchsorted(regions.starts, (first, last + 1)))]:
        region.problem = region.problem or problem
