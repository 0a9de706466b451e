"""Which function pointers may be redirected: all holders are known, and are slots of vtables.

Compilers only call through such a slot, or test it for equality. Any other pointer may be sorted,
or compared with the bounds of the program, and keeps its value.
"""

from typing import NamedTuple

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, find_range, joined
from bolt_py.elf.binary import within
from bolt_py.elf.vtables import find_vtables
from bolt_py.lift.data_pointers import is_limit
from bolt_py.lift.program import Program
from bolt_py.lift.regions import FILLER
from bolt_py.safety.orderings import find_data_end_ordering
from bolt_py.safety.permits import Permits

MAX_POINTER_ALIGNMENT = 64
MAX_TAG = 15  # A compiler folds a constant tag into the address, which then hides the entry.


class Slots(NamedTuple):
    """Parallel arrays."""

    offset: Ints  # Of the value, in the file.
    target: Ints
    vtable: Ints  # Its first slot.


def find_redirectable(permits: Permits) -> Slots:
    program = permits.program
    words = program.pointers.words
    firsts, ends = find_vtables(
        program.binary, program.symbols, program.dynamic_symbols, program.dynamic_relocations
    )
    vtable = find_range(firsts, ends, words.place)
    is_slot = (vtable >= 0) & (words.proven == 1) & (words.offset >= 0)
    if not is_slot.any() or compares_with_bounds(program):
        is_slot[:] = False
    else:
        is_slot &= find(other_holders(program, is_slot), words.target) < 0
        indices = find(program.regions.starts, words.target)
        held = distinct(indices[is_slot & (indices >= 0)]).tolist()
        free = [index for index in held if not may_have_prefix(program, index)]
        is_slot &= np.isin(indices, free)
    return Slots(words.offset[is_slot], words.target[is_slot], firsts[vtable[is_slot]])


def other_holders(program: Program, is_slot: Bools) -> Ints:
    """An address that anything else yields, plain or tagged, would differ from the slots'."""
    symbols, words, starts = program.dynamic_symbols, program.pointers.words, program.regions.starts
    used = distinct(words.target, program.taken_addresses)
    near = used[within(program.binary.code_areas, used) & (find(starts, used) < 0)]
    near = joined([near, program.pointers.tagged])
    listed = program.labels.listed
    return distinct(
        words.target[~is_slot],
        listed.target[~np.isin(listed.source, words.place[is_slot])],
        *(program.taken_addresses, program.read_addresses, program.survey.guesses),
        *(program.header_addresses, symbols.values[symbols.has_address]),
        *(near - tag for tag in range(-MAX_TAG // 2, MAX_TAG + 1)),
    )


def compares_with_bounds(program: Program) -> bool:
    """A program that uses its own bounds may check that a virtual call stays inside them."""
    is_named = is_limit(program.binary, program.taken_addresses).any()
    is_guessed = np.isin(program.survey.guesses, program.binary.image_ends).any()
    if is_named or is_guessed or len(program.pointers.limit_places):
        return True
    survey = program.survey
    return any(find_data_end_ordering(program, uses) for uses in (survey.relative, survey.absolute))


def may_have_prefix(program: Program, index: int) -> bool:
    """Data before an entry is read through pointers: KCFI's type hashes, for one."""
    regions, start = program.regions.all, program.regions.all[index].start
    low = max(area.address for area in program.binary.code_areas if area.address <= start)
    if index and regions[index - 1].end > low:
        if not regions[index - 1].fde:
            return True
        low = regions[index - 1].end
    return not FILLER.fullmatch(program.binary.read(low, start - low))


def pointer_alignment(address: int) -> int:
    """Programs keep tags in the low bits of pointers, so a new address keeps them clear."""
    return min(address & -address, MAX_POINTER_ALIGNMENT)
