"""What each region does with its stack and its return, judged in bulk during the survey."""

from enum import IntFlag
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.conventions import find_r11_uses
from bolt_py.arch.x86.stack import WORD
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
    NAMES_PC_FIELD = 32  # It uses the offset at which a signal's context has the program counter.
    WALKS_FRAMES = 64  # It reads the saved frame pointer, or lets others.
    HAS_PATHS = 128  # Only a walk along its paths shows whether it reaches a return address.
    MAY_TAKE_R11 = 256  # Its first instruction that names %r11 may read it.


class Traits(NamedTuple):
    of_regions: Ints
    reaches: Ints  # For each region: the highest word that it uses above its return address.
    tail_calls: Ints  # The ends of the jumps that leave nothing above the return address.
    return_uses: Ints  # The instructions that touch their function's return address.
    call_depths: Ints  # For each direct call in a sound region: from %rsp to the return address.


def find_traits(
    binary: Binary,
    code: x86.Instructions,
    owner: Ints,
    aims: Ints,
    regions: tuple[Ints, Ints, Ints],
    unsound: Bools,
) -> Traits:
    """`owner` numbers each instruction's region; `aims` has the row that it branches to, or -1.

    `regions` has their starts, their ends, and the stack's depth at their starts.
    """
    starts, ends, depths = regions

    def anywhere(rows: Bools | Ints) -> Bools:
        return np.bincount(owner[rows], minlength=len(starts)) > 0

    end = code.address + code.size
    is_jump = (code.kind == x86.JCC) | (code.kind == x86.JMP)
    jumps_out = is_jump & ((code.target < starts[owner]) | (code.target >= ends[owner]))
    runs_out = (end == ends[owner]) & np.isin(code.kind, (x86.PLAIN, x86.JCC)) & ~code.is_trap
    leaves = jumps_out | runs_out | (code.kind >= x86.INDIRECT_JMP)
    stack = follow_stack(binary, code, owner, np.where(is_jump, aims, -1), depths)
    has_paths = stack.uses_copy | stack.walks_frames | anywhere(runs_out & (stack.depths <= WORD))
    marks = {
        Trait.UNSOUND: unsound,
        Trait.SEES_RETURN: stack.sees_return & ~unsound,
        Trait.CHANGES_RETURN: stack.changes_return & ~unsound,
        Trait.WALKS_FRAMES: (stack.walks_frames | stack.sees_return) & ~unsound,
        Trait.HAS_PATHS: has_paths & ~unsound,
        Trait.BALANCED: stack.is_balanced,
        Trait.DEAD_END: ~anywhere(leaves) & ~unsound,
        Trait.MAY_TAKE_R11: anywhere(_first_reads_of_r11(binary, code, owner)) & ~unsound,
        Trait.NAMES_PC_FIELD: anywhere(_names_pc_field(binary, code)),
    }
    is_sound = ~unsound[owner]
    return Traits(
        np.sum([int(trait) * has for trait, has in marks.items()], axis=0),
        stack.reaches * ~unsound,
        end[jumps_out & (stack.depths == 0)],
        code.address[stack.touches & is_sound],
        stack.depths[(code.kind == x86.CALL) & is_sound],
    )


def _first_reads_of_r11(binary: Binary, code: x86.Instructions, owner: Ints) -> Ints:
    rows = np.flatnonzero(code.rex & 7)
    names, reads = find_r11_uses(binary.data, binary.offsets_of(code.address[rows]), code[rows])
    rows, reads = rows[names], reads[names]
    return np.asarray(rows[reads & (np.diff(owner[rows], prepend=-1) != 0)])


def _names_pc_field(binary: Binary, code: x86.Instructions) -> Ints:
    """The rows that have the offset as a displacement or an immediate, and not from %rsp."""
    rows = np.flatnonzero((code.displacement > 0) | (code.immediate > 0))
    position = np.where(code.displacement[rows], code.displacement[rows], code.immediate[rows])
    at = binary.offsets_of(code.address[rows] + position, 4)
    is_own = np.frombuffer(binary.data, np.uint8)[at - 1] != 0x24
    return np.asarray(rows[(windows(binary.data, "<u4")[at] == PC_FIELD) & is_own])
