"""How deep the stack is at each instruction, for many functions at once.

The code is cut into runs that can only be entered at their start. Each run takes its depth from one
instruction that leads to it, and doubling the steps along those links settles all runs in a few
rounds. Unwind data only gives a cold part its first depth: assembly often has it wrong.
"""

from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.stack import NO_OFFSET, WORD, StackUse, find_stack_use, read_bases
from bolt_py.arrays import Bools, Ints
from bolt_py.elf.binary import Binary

UNKNOWN = 1 << 36  # A depth above half of this is not known.
MAX_DOUBLINGS = 20
PUSH_FRAME = 0x55
MEASURES = (0x29, 0x2B, 0x39, 0x3B)  # The opcodes of sub and cmp.
LOOK_AHEAD = 12  # Instructions from a copy of %rsp to a use of that.
SPAN = 1 << 40  # More than any depth.


class StackFacts(NamedTuple):
    """For each function, but the last two."""

    sees_return: Bools  # It reads, writes or takes the address of its return address.
    changes_return: Bools  # It stores something there.
    walks_frames: Bools  # It reads its caller's frame pointer.
    is_balanced: Bools  # All ways to an instruction agree on the depth, which is 0 at each return.
    uses_copy: Bools  # It may reach its return address from a copy of %rsp.
    reaches: Ints  # The highest word that it reads or writes, counted from its return address.
    touches: Bools  # For each instruction: it is what sees the return address.
    depths: Ints  # For each instruction.


def follow_stack(
    binary: Binary, code: x86.Instructions, owner: Ints, aims: Ints, first_depths: Ints
) -> StackFacts:
    """`owner` numbers each instruction's function; `aims` has the row that it jumps to, or -1."""
    use = find_stack_use(binary.data, binary.offsets_of(code.address), code)
    depth = _find_depths(code, use, owner, aims, first_depths)
    count = len(first_depths)

    def anywhere(marks: Bools) -> Bools:
        return np.bincount(owner[marks], minlength=count) > 0

    has_frame = anywhere(use.sets_frame & (depth == WORD)) | (first_depths < 0)
    sees = (use.stack_offset >= depth) & (use.stack_offset < depth + WORD) & (depth >= 0)
    is_realigned = anywhere(use.sets_frame & (depth > UNKNOWN // 2))
    is_framed = (has_frame | (is_realigned & anywhere(code.opcode == PUSH_FRAME)))[owner]
    sees |= is_framed & (use.frame_offset >= WORD) & (use.frame_offset < 2 * WORD)
    copies = np.flatnonzero(use.copies_frame & is_framed)
    following = code.opcode.take(copies[:, None] + np.arange(1, 4), mode="clip")
    checks_stack_size = np.isin(following, MEASURES).any(axis=1)
    sees[copies[~checks_stack_size]] = True
    jumps_back = anywhere(sees & (use.growth < 0)) & anywhere(code.kind == x86.INDIRECT_JMP)
    level = np.minimum(depth, UNKNOWN // 2)
    odd = ((code.kind == x86.RET) & (depth != 0)) | ((aims >= 0) & (level != level[aims]))
    odd |= use.switches | ((use.restores | use.unsettles) & ~has_frame[owner])
    odd |= code.is_system_call  # After `clone`, it goes on with another stack.
    runs_on = (code.kind == x86.PLAIN) & ~code.is_trap & ~use.restores & ~use.unsettles
    after = np.minimum(depth + use.growth, UNKNOWN // 2)
    odd[:-1] |= runs_on[:-1] & (owner[:-1] == owner[1:]) & (after[:-1] != level[1:])
    return StackFacts(
        anywhere(sees),
        anywhere(sees & use.stores) | jumps_back,
        anywhere(is_framed & (use.frame_offset == 0)),
        ~anywhere(odd),
        anywhere(_find_used_copies(binary, code, use, depth)),
        _find_reaches(code, use, owner, depth, has_frame),
        sees,
        depth,
    )


def _find_used_copies(binary: Binary, code: x86.Instructions, use: StackUse, depth: Ints) -> Bools:
    """The copies of %rsp that are soon a base, at the offset of the return address."""
    copies = np.flatnonzero((use.stack_copy > 0) & ~(use.sets_frame & (depth == WORD)))
    rows = np.minimum(copies[:, None] + np.arange(1, LOOK_AHEAD + 1), len(depth) - 1)
    following = code[rows.ravel()]
    bases, offsets = read_bases(binary.data, binary.offsets_of(following.address), following)
    is_used = bases.reshape(rows.shape) == use.stack_copy[copies, None] - 1
    is_used &= offsets.reshape(rows.shape) == depth[copies, None]
    found = np.zeros(len(depth), bool)
    found[copies] = is_used.any(axis=1)
    return found


def _find_reaches(
    code: x86.Instructions, use: StackUse, owner: Ints, depth: Ints, has_frame: Bools
) -> Ints:
    from_frame = np.where(has_frame[owner], use.frame_offset - WORD, NO_OFFSET)
    heights = np.maximum(use.stack_offset - depth, from_frame)
    rows = np.flatnonzero((heights > 0) & (depth >= 0) & (code.opcode != x86.LEA))
    reaches = np.zeros(len(has_frame), np.int64)
    np.maximum.at(reaches, owner[rows], heights[rows])
    return reaches


def _find_depths(
    code: x86.Instructions, use: StackUse, owner: Ints, aims: Ints, first_depths: Ints
) -> Ints:
    rows = np.arange(len(owner))
    if not len(rows):
        return np.asarray(rows)
    is_entry = np.diff(owner, prepend=-1) != 0
    stops = ((code.kind >= x86.JMP) & (code.kind <= x86.RET)) | code.is_trap
    is_reset = np.roll(use.restores | use.unsettles, 1) & ~is_entry
    is_first = is_entry | is_reset | np.roll(stops, 1)
    jumps = np.flatnonzero(aims >= 0)[::-1]
    is_first[aims[jumps]] = True
    firsts, run = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    total = np.cumsum(use.growth) - use.growth
    local = total - total[firsts][run]

    source = np.full(len(firsts), -1)
    source[run[aims[jumps]]] = jumps  # The earliest jump is written last.
    working = np.maximum.accumulate(np.where(code.kind != x86.NOP, rows, 0))[firsts - 1]
    is_run_into = ~stops[working]  # Padding after a jump leads nowhere.
    source = np.where(is_run_into & ((source < 0) | (source >= firsts)), firsts - 1, source)
    is_root = (is_entry | is_reset)[firsts]
    source[is_root] = -1
    parent = np.where(source >= 0, run[source], np.arange(len(firsts)))
    distance = (local + use.growth)[source] * (source >= 0)
    for _ in range(MAX_DOUBLINGS):
        if ((above := parent[parent]) == parent).all():
            break
        distance, parent = distance + distance[parent], above

    restored = np.where(use.restores[firsts - 1], WORD + use.growth[firsts - 1], UNKNOWN)
    entered = np.where(first_depths < 0, UNKNOWN, first_depths)[owner[firsts]]
    start = np.select([is_entry[firsts], is_root, source < 0], [entered, restored, 0], UNKNOWN)
    depth: Ints = (start[parent] + distance)[run] + local
    is_orphan = ((source < 0) & ~is_root)[parent][run]
    usual = _usual_depths(code, owner, depth * ~is_orphan, len(first_depths))
    usual = np.select([first_depths < 0, first_depths > 0], [UNKNOWN, first_depths], usual)
    return np.asarray(depth + is_orphan * usual[owner])


def _usual_depths(code: x86.Instructions, owner: Ints, depth: Ints, count: int) -> Ints:
    """What no direct jump leads to is a case or a landing pad, and is as deep as its source."""
    is_call = (code.kind == x86.CALL) | (code.kind == x86.INDIRECT_CALL)
    rows = np.flatnonzero((is_call | (code.kind == x86.INDIRECT_JMP)) & (depth > 0))
    least = np.full(count, 2 * SPAN)
    np.minimum.at(least, owner[rows], depth[rows] + SPAN * is_call[rows])
    return np.asarray(least % SPAN)
