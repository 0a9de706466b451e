"""Whether an indirect jump's target may be compared with a label just before the jump."""

from itertools import takewhile

from bolt_py.arch.x86 import flags
from bolt_py.arch.x86.operands import NO_REGISTER, RIP, RSP, Memory, Register
from bolt_py.ir.function import Block, Function
from bolt_py.lift.liveness import FlagLiveness
from bolt_py.lift.program import Program


def may_test_target(program: Program, function: Function, block: Block) -> bool:
    """No case may read the flags. Either the jump names its table, or they come from its `add`."""
    jump = block.end_index - 1
    (operand,), target = function.operation(jump).operands, function.operation(jump).reads
    if isinstance(operand, Memory):
        is_plain = (operand.base, operand.scale, operand.size) == (NO_REGISTER, 8, 8)
    else:
        setters = (
            row
            for row in _rows_before(function, block)
            if function.effects[row] != flags.KEEPS or function.operation(row).writes & target
        )
        last = function.operation(next(setters, jump))
        is_plain = last.mnemonic == "add" and last.operands[0] == operand
    return is_plain and not FlagLiveness(program, function).before(jump)


def find_borrowable(function: Function, block: Block) -> tuple[int, int] | None:
    """A register that a `lea` of the block has set and its jump does not use, and that address.

    It can hold the label for the comparison, since the same `lea` restores it.
    """
    used = function.operation(block.end_index - 1).reads | 1 << RSP
    for row in _rows_before(function, block):
        operation = function.operation(row)
        if operation.mnemonic == "lea" and not operation.writes & used:
            holder, source = operation.operands
            is_whole = isinstance(holder, Register) and holder.size == 8
            if is_whole and isinstance(source, Memory) and source.base == RIP:
                return operation.writes.bit_length() - 1, function.targets[row]
        used |= operation.writes
    return None


def _rows_before(function: Function, block: Block) -> list[int]:
    """The block's instructions before its jump and after its last call or branch, nearest first."""
    rows = range(block.end_index - 2, block.first_index - 1, -1)
    return list(takewhile(function.is_straight, rows))
