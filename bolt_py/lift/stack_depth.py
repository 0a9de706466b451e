"""How deep the stack is at each instruction, for many functions at once.

The code is cut into runs that can only be entered at their start. Each run takes its depth from one
instruction that leads to it, and doubling the steps along those links settles all runs in a few
rounds. Unwind data only gives a cold part its first depth: assembly often has it wrong.
"""

from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.stack import WORD, StackUse, find_stack_use
from bolt_py.arrays import Bools, Ints
from bolt_py.elf.binary import Binary

UNKNOWN = 1 << 36  # A depth above half of this is not known.
MAX_DOUBLINGS = 20
PUSH_FRAME, MEASURES = 0x55, (0x29, 0x2B, 0x39, 0x3B)  # Opcodes; the latter of sub and cmp.
SPAN = 1 << 40  # More than any depth.


class StackFacts(NamedTuple):
    """For each function, but the last two."""

    sees_return: Bools  # It reads, writes or takes the address of its return address.
    changes_return: Bools  # It stores something there.
    walks_frames: Bools  # It reads its caller's frame pointer.
    is_balanced: Bools  # All ways to an instruction agree on the depth, which is 0 at each return.
    touches: Bools  # For each instruction: it is what sees the return address.
    at_top: Bools  # For each instruction: nothing lies above the return address.


def follow_stack(
    binary: Binary, code: x86.Instructions, owner: Ints, aims: Ints, first_depths: Ints
) -> StackFacts:
    """`owner` numbers each instruction's function; `aims` has the row that it jumps to, or -1."""
    use = find_stack_use(binary.data, binary.offsets_of(code.address), code)
    count, depth = len(first_depths), _find_depths(code, use, owner, aims, first_depths)

    def anywhere(marks: Bools) -> Bools:
        return np.bincount(owner[marks], minlength=count) > 0

    has_frame = anywhere(use.sets_frame & (depth == WORD)) | (first_depths < 0)
    sees = (use.stack_offset >= depth) & (use.stack_offset < depth + WORD) & (depth >= 0)
    is_realigned = (
        use.sets_frame & (depth > UNKNOWN // 2) & anywhere(code.opcode == PUSH_FRAME)[owner]
    )
    is_framed = (has_frame | anywhere(is_realigned))[owner]
    sees |= is_framed & (use.frame_offset >= WORD) & (use.frame_offset < 2 * WORD)
    copies = np.flatnonzero(use.copies_frame & is_framed)
    following = code.opcode.take(copies[:, None] + np.arange(1, 4), mode="clip")
    sees[copies[~np.isin(following, MEASURES).any(axis=1)]] = (
        True  # Not a check of the stack's size.
    )
    jumps_back = anywhere(sees & (use.growth < 0)) & anywhere(code.kind == x86.INDIRECT_JMP)
    level = np.minimum(depth, UNKNOWN // 2)
    odd = ((code.kind == x86.RET) & (depth != 0)) | ((aims >= 0) & (level != level[aims]))
    odd |= use.switches | ((use.restores | use.unsettles) & ~has_frame[owner])
    runs_on = (code.kind == x86.PLAIN) & ~code.is_trap & ~use.restores & ~use.unsettles
    after = np.minimum(depth + use.growth, UNKNOWN // 2)
    odd[:-1] |= runs_on[:-1] & (owner[:-1] == owner[1:]) & (after[:-1] != level[1:])
    return StackFacts(
        anywhere(sees),
        anywhere(sees & use.stores) | jumps_back,
        anywhere(is_framed & (use.frame_offset == 0)),
        ~anywhere(odd),
        sees,
        depth == 0,
    )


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
