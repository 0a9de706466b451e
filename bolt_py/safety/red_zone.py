"""Which functions may run above data that a caller keeps below its stack.

Compilers keep none there across a call. Assembly may, if it knows how deep its callees go.
"""

import numpy as np

from bolt_py.arch.x86.operands import RSP, Memory, read_operation
from bolt_py.arch.x86.snippets import RED_ZONE
from bolt_py.arch.x86.stack import WORD
from bolt_py.arrays import Bools, Ints, joined
from bolt_py.lift.program import Program
from bolt_py.lift.stack_depth import UNKNOWN
from bolt_py.lift.survey import CALLED, TAKEN

MAX_HEAD = 8  # Bytes of an instruction before its ModRM byte.


def find_over_data(program: Program) -> Bools:
    """For each function, and last for none: its frame may lie in the red zone of such a caller."""
    survey = program.survey
    ways = survey.relative[survey.relative.use < TAKEN]
    callers, callees = program.owners_of(ways.end - 1), program.owners_of(ways.target)
    is_call, steps = ways.use == CALLED, np.zeros_like(callers)
    steps[is_call] = WORD + survey.call_depths.clip(0) * (survey.call_depths < UNKNOWN // 2)
    room = np.zeros(len(program.parents) + 1, np.int64)  # Of that zone, below the return address.
    keepers = _find_keepers(program, callers[is_call & (callers >= 0)])
    reached = np.where(is_call & np.isin(callers, keepers), RED_ZONE - WORD, 0)
    while (is_more := (reached > room[callees]) & (callees >= 0)).any():
        np.maximum.at(room, callees[is_more], reached[is_more])
        reached = room[callers] - steps
    return room > 0


def _find_keepers(program: Program, callers: Ints) -> list[int]:
    """Those of the callers that name memory in the red zone."""
    found = []
    for area in program.binary.code_areas:
        byte = np.frombuffer(program.binary.data, np.uint8)[area.offset : area.offset + area.size]
        at = np.flatnonzero(byte[1:-1] == 0x24)  # The SIB byte for %rsp, after a ModRM byte.
        is_short = (byte[at] & 0xC7 == 0x44) & (byte[at + 2] >= 0x80)
        is_long = (byte[at] & 0xC7 == 0x84) & (byte.take(at + 5, mode="clip") == 0xFF)
        found.append(area.address + at[is_short | is_long])
    fields = joined(found)
    fields = fields[np.isin(program.owners_of(fields), callers)]
    starts = fields - MAX_HEAD
    for back in range(MAX_HEAD, -1, -1):
        starts = np.where(program.survey.is_instruction(fields - back), fields - back, starts)
    starts = starts[starts < fields]
    return [
        owner
        for owner, start in zip(program.owners_of(starts).tolist(), starts.tolist())
        if _names_data(program.instruction_at(start))
    ]


def _names_data(code: bytes) -> bool:
    mnemonic, operands = read_operation(code)[:2]
    is_fence = mnemonic in ("or", "add") and operands[-1] == 0
    return not is_fence and any(
        isinstance(operand, Memory) and operand.base == RSP and operand.offset < 0
        for operand in operands
    )
