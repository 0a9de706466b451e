"""What each region does with its stack and its return, judged in bulk during the survey."""

from enum import IntFlag

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Ints, windows
from bolt_py.elf.binary import Binary
from bolt_py.lift.stack_depth import follow_stack

PC_FIELD = 0xA8  # Of uc_mcontext.gregs[REG_RIP], in a ucontext_t.


class Trait(IntFlag):
    """What the sweep learns of a region."""

    UNSOUND = 1  # It does not decode as a whole.
    SEES_RETURN = 2  # It touches its return address.
    CHANGES_RETURN = 4
    BALANCED = 8  # Each `ret` takes the word that was on top of the stack at its entry.
    DEAD_END = 16  # Nothing in it returns or jumps out.
    WALKS_FRAMES = 64  # It reads the saved frame pointer, or lets others.
    NAMES_PC_FIELD = 32  # It uses the offset at which a signal's context has the program counter.


def find_traits(
    binary: Binary,
    code: x86.Instructions,
    owner: Ints,
    aims: Ints,
    regions: tuple[Ints, Ints, Ints],
    unsound: Bools,
) -> tuple[Ints, Ints, Ints]:
    """Each region's traits, the ends of the tail calls, and what touches a return address.

    `owner` numbers each instruction's region; `aims` has the row that it branches to, or -1.
    `regions` has their starts, their ends, and the stack's depth at their starts.
    """
    starts, ends, depths = regions
    end, inside = (
        code.address + code.size,
        (code.target >= starts[owner]) & (code.target < ends[owner]),
    )
    is_jump = (code.kind == x86.JCC) | (code.kind == x86.JMP)
    stack = follow_stack(binary, code, owner, np.where(is_jump, aims, -1), depths)
    leaves = (is_jump & ~inside) | (code.kind >= x86.INDIRECT_JMP)
    leaves |= (end == ends[owner]) & (code.kind == x86.PLAIN) & ~code.is_trap
    marks = {
        Trait.UNSOUND: unsound,
        Trait.SEES_RETURN: stack.sees_return & ~unsound,
        Trait.CHANGES_RETURN: stack.changes_return & ~unsound,
        Trait.WALKS_FRAMES: (stack.walks_frames | stack.sees_return) & ~unsound,
        Trait.BALANCED: stack.is_balanced,
        Trait.DEAD_END: (np.bincount(owner[leaves], minlength=len(starts)) == 0) & ~unsound,
        Trait.NAMES_PC_FIELD: np.bincount(
            owner[_names_pc_field(binary, code)], minlength=len(starts)
        )
        > 0,
    }
    traits: Ints = np.sum([int(trait) * has for trait, has in marks.items()], axis=0)
    return (
        traits,
        end[is_jump & ~inside & stack.at_top],
        code.address[stack.touches & ~unsound[owner]],
    )


def _names_pc_field(binary: Binary, code: x86.Instructions) -> Ints:
    """The rows that have the offset as a displacement or an immediate, and not from %rsp."""
    rows = np.flatnonzero((code.displacement > 0) | (code.immediate > 0))
    position = np.where(code.displacement[rows], code.displacement[rows], code.immediate[rows])
    at = binary.offsets_of(code.address[rows] + position, 4)
    is_own = np.frombuffer(binary.data, np.uint8)[at - 1] != 0x24
    return np.asarray(rows[(windows(binary.data, "<u4")[at] == PC_FIELD) & is_own])
