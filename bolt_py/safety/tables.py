"""How a copy may keep its dispatch: by entries that are edited in place, or by a guarded clone."""

from typing import NamedTuple

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.operands import NO_REGISTER, RIP, Memory, Operand, Register
from bolt_py.elf import constants as c
from bolt_py.elf.address_map import Evidence
from bolt_py.elf.binary import Binary
from bolt_py.ir.function import Function, Table
from bolt_py.lift.liveness import FlagLiveness
from bolt_py.lift.tracing import LOOK_BACK
from bolt_py.safety.permits import Permits

ABOVE, ABOVE_OR_EQUAL = 7, 3  # Condition codes.
BYTE_VALUES = 256


class Editable(NamedTuple):
    length: int  # So many of the first words are entries.
    evidence: Evidence


class Clonable(NamedTuple):
    """A load from a table, which may be made from a clone once its registers are checked."""

    memory: Memory
    checks_base: bool  # Nothing just before it shows that the base register holds this table.


def find_editable(permits: Permits, function: Function, table: Table) -> Editable:
    """Words that merely read as entries may be constants, so content alone permits no edit."""
    if not table.jumps:
        return Editable(0, Evidence.NONE)
    cannot_clone = table.entry_size == 8 and permits.program.binary.is_position_independent
    if cannot_clone and is_relocated(permits, table):
        return Editable(len(table.targets), Evidence.RELOCATION)
    bounds = [checked_bound(function, table, row) for row, first in table.loads.items() if first]
    length = max([bound for bound in bounds if bound <= len(table.targets)], default=0)
    return Editable(length, Evidence.BOUNDS_CHECK)


def is_relocated(permits: Permits, table: Table) -> bool:
    """A relocation shows that a word is an address, and the table's users only jump to it."""
    words = permits.program.words_by_place
    own = slice(*words.place.searchsorted((table.address, table.end)))
    return bool(words.proven[own].all() and (words.offset[own] >= 0).all())


def checked_bound(function: Function, table: Table, load: int) -> int:
    """The number of entries that a check of the load's index lets through, or 0."""
    if (memory := _indexed_operand(function, table, load)) is None:
        return 0
    index: Operand = Register(memory.indexer, 8)
    extra = None  # Of the limit, once the jump after the comparison has been passed.
    for row in function.rows_before(load, LOOK_BACK):
        if function.kinds[row] == x86.JCC:
            extra = {ABOVE: 1, ABOVE_OR_EQUAL: 0}.get(function.opcodes[row])
            continue
        operation = function.operation(row)
        target, source, *_ = (*operation.operands, None, None)
        is_copy = operation.mnemonic in ("mov", "movzx", "movsxd")
        if operation.mnemonic == "cmp" and extra is not None and _is_same(target, index):
            return source + extra if isinstance(source, int) and source >= 0 else 0
        if is_copy and isinstance(index, Register) and _is_same(target, index):
            is_byte = operation.mnemonic == "movzx" and getattr(source, "size", 0) == 1
            if is_byte and len(table.targets) == BYTE_VALUES:
                return BYTE_VALUES
            index = source
        elif operation.mnemonic == "call" or operation.writes & _registers_of(index):
            return 0
        elif not is_copy and operation.mnemonic != "lea":
            extra = None  # The jump may test what this computes.
    return 0


def find_clonable(
    permits: Permits, function: Function, table: Table, load: int, flags: FlagLiveness
) -> Clonable | None:
    """The clone must be constant, the guard's flags unread, and the value only jumped to."""
    binary = permits.program.binary
    memory = _indexed_operand(function, table, load)
    block = function.blocks[function.block_numbers[load]]
    if memory is None or block.end_index - 1 not in table.jumps or not is_constant(binary, table):
        return None
    if any(function.kinds[row] > x86.NOP for row in range(load, block.end_index - 1)):
        return None
    if flags.before(load) or (table.entry_size == 8 and binary.is_position_independent):
        return None
    if memory.base == NO_REGISTER:
        return Clonable(memory, False)
    target = function.operation(load).operands[0]
    has_register = isinstance(target, Register) and target.number not in memory[:2]
    for row in range(load - 1, block.first_index - 1, -1):
        if not function.is_straight(row) or function.operation(row).writes >> memory.base & 1:
            if function.opcodes[row] == x86.LEA and function.targets[row] == table.address:
                return Clonable(memory, False)
            break
    # The check needs a register, or the red zone, which only a function without calls uses.
    return Clonable(memory, True) if has_register or function.calls else None


def is_constant(binary: Binary, table: Table) -> bool:
    holds = (s for s in binary.loads if 0 <= table.address - s.address < s.memory_size)
    return not any(load.flags & c.PF_W for load in holds)


def _indexed_operand(function: Function, table: Table, load: int) -> Memory | None:
    """The operand, if its index counts entries from the table's start."""
    memory = function.operation(load).operands[-1]
    if not isinstance(memory, Memory) or memory.indexer == NO_REGISTER or memory.base == RIP:
        return None
    start = table.address if memory.base == NO_REGISTER else 0
    return memory if (memory.scale, memory.offset) == (table.entry_size, start) else None


def _is_same(one: Operand, other: Operand) -> bool:
    if isinstance(one, Register) and isinstance(other, Register):
        return one.number == other.number
    return isinstance(one, Memory) and one.base != RIP and one == other


def _registers_of(operand: Operand) -> int:
    if isinstance(operand, Memory):
        return sum({1 << number for number in operand[:2] if number != NO_REGISTER})
    return 1 << operand.number if isinstance(operand, Register) else 0
