"""Following a table's address from one instruction, to see whether it serves only a dispatch."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from bolt_py.arch.x86 import operands as regs
from bolt_py.arch.x86.operands import Memory, Operand, Register
from bolt_py.verify.old_instructions import ENDS_FLOW, Instruction, OldInstructions

TABLE, ENTRY, LABEL = "table", "entry", "label"
LOOK_BACK = 16
ANY_CASE = -1  # In place of an address.
Place = Register | Memory


@dataclass(frozen=True)
class Table:
    address: int
    entry_size: int
    edited: int  # So many entries need a bounds check.
    holds: Callable[[int], bool]  # Whether an address is in its function.
    cases: Callable[[], list[int]]  # Of all the function's tables.


@dataclass
class Uses:
    is_dispatched: bool = False
    bound: int = 0  # The most entries that a check of an index allows.
    stray: int = 0  # An instruction that may have another use for the address itself.
    leak: int = 0  # One that surely has, for that or for a label.


class State(NamedTuple):
    address: int
    place: Place
    content: str
    is_sure: bool  # No call and no other table's jump lies on the way, so the path is a real one.


def follow_table(old: OldInstructions, table: Table, user: Instruction) -> Uses:
    uses, pending, seen = Uses(), deque[State](), set[State]()
    if user.mnemonic in ("lea", "add") or isinstance(user.second, int):
        _put(uses, pending, user, TABLE, True)
    elif not _load(old, table, uses, pending, user, True):
        uses.leak = user.address
    while pending and not uses.leak:
        state = pending.popleft()
        is_settled = uses.is_dispatched and uses.bound >= table.edited
        is_moot = not state.is_sure or (state.content == TABLE and table.entry_size == 4)
        if state in seen or (is_settled and is_moot):
            continue
        seen.add(state)
        if state.address == ANY_CASE:
            pending.extend(state._replace(address=address) for address in table.cases())
        elif table.holds(state.address):
            _step(old, table, uses, pending, state)
    return uses


def _place_of(operand: Operand) -> Place | None:
    if isinstance(operand, Register):
        return Register(operand.number, 8)
    if isinstance(operand, Memory) and operand.base in (regs.RSP, regs.RBP) and operand.indexer < 0:
        return operand._replace(size=8)
    return None


def _put(uses: Uses, pending: deque[State], here: Instruction, content: str, is_sure: bool) -> None:
    if place := _place_of(here.first):
        pending.append(State(here.end, place, content, is_sure))
    elif content == TABLE:
        uses.stray = here.address
    elif is_sure:
        uses.leak = here.address


def _load(
    old: OldInstructions,
    table: Table,
    uses: Uses,
    pending: deque[State],
    here: Instruction,
    is_sure: bool,
) -> bool:
    memory = here.operation.operands[-1]
    is_load = here.mnemonic in ("jmp", "mov", "movsxd")
    if not is_load or not isinstance(memory, Memory) or memory.size != table.entry_size:
        return False
    if memory.scale == table.entry_size and uses.bound < table.edited:
        uses.bound = max(uses.bound, _checked_bound(old, here, memory))
    uses.is_dispatched |= here.mnemonic == "jmp"
    if here.mnemonic != "jmp":
        _put(uses, pending, here, LABEL if table.entry_size == 8 else ENTRY, is_sure)
    return True


def _step(
    old: OldInstructions, table: Table, uses: Uses, pending: deque[State], state: State
) -> None:
    address, place, content, is_sure = state
    here = old.at(address)
    mnemonic, operands = here.mnemonic, here.operation.operands
    if isinstance(place, Register):
        is_read, is_written = (bool(mask >> place.number & 1) for mask in here.operation[2:4])
    else:
        is_written = _place_of(here.first) == place and mnemonic.startswith("mov")
        is_read = place in map(_place_of, operands) and not is_written and mnemonic != "lea"
    is_summand = isinstance(place, Register) and any(
        isinstance(o, Memory) and place.number in o[:2] for o in operands
    )
    is_sum = _place_of(here.second) if mnemonic == "add" else mnemonic == "lea" and is_summand
    if not is_read:
        pass
    elif mnemonic in ("mov", "movsxd") and _place_of(here.second) == place:
        _put(uses, pending, here, content, is_sure)
    elif mnemonic == "cdqe":
        is_written = False
    elif mnemonic == "jmp" and content == LABEL and not is_summand:
        uses.is_dispatched = True
        return
    elif content != LABEL and is_sum:
        uses.is_dispatched |= content == TABLE and table.entry_size == 4
        if content == ENTRY or table.entry_size == 8:
            _put(uses, pending, here, LABEL if content == ENTRY else TABLE, is_sure)
        return
    elif content == TABLE and is_summand and _load(old, table, uses, pending, here, is_sure):
        return
    else:
        _misuse(table, uses, state)
        return
    if not is_written:
        _go_on(table, uses, pending, state, here)


def _misuse(table: Table, uses: Uses, state: State) -> None:
    if state.content == TABLE and table.entry_size == 4:
        uses.stray = state.address
    elif state.is_sure:
        uses.leak = state.address


def _go_on(
    table: Table, uses: Uses, pending: deque[State], state: State, here: Instruction
) -> None:
    number = state.place.number if isinstance(state.place, Register) else None
    is_argument = here.mnemonic == "call" and number in regs.ARGUMENTS
    if is_argument or (here.mnemonic == "ret" and number == regs.RAX):
        _misuse(table, uses, state)
    if here.mnemonic == "call":
        following = [here.end] * (number not in regs.RESULTS)
    elif here.mnemonic == "jmp" and here.target is None:
        following = [ANY_CASE]
    else:
        onward = [here.end] * (here.mnemonic not in ENDS_FLOW) + [here.target or 0]
        pending.extend(state._replace(address=address) for address in onward if address)
        return
    pending.extend(State(address, state.place, state.content, False) for address in following)


def _checked_bound(old: OldInstructions, load: Instruction, memory: Memory) -> int:
    """Run the instructions before the load forwards, noting each place's known limit."""
    run: list[Instruction] = []
    while len(run) < LOOK_BACK and (before := old.holding((run[-1] if run else load).address - 1)):
        if before.mnemonic in (*ENDS_FLOW, "call"):
            break
        run.append(before)
    limits: dict[Operand, int] = {}
    equals: dict[Operand, Operand] = {}
    compared: tuple[Operand, int] | None = None
    for here in reversed(run):
        target, source = (
            Register(o.number, 8) if isinstance(o, Register) else o
            for o in (here.first, here.second)
        )
        is_copy = here.mnemonic in ("mov", "movzx", "movsxd") and isinstance(target, Register)
        if here.mnemonic in ("ja", "jae") and compared:
            copies = (place for place, origin in equals.items() if origin == compared[0])
            for place in (compared[0], *copies):
                limits[place] = compared[1] + (here.mnemonic == "ja")
        elif here.mnemonic == "cmp":
            compared = (target, source) if isinstance(source, int) else None
            equals.clear()
        elif not here.mnemonic.startswith(("j", "mov", "lea")):
            compared = None
        is_byte = here.mnemonic == "movzx" and getattr(here.second, "size", 0) == 1
        inherited = limits.get(source, 256 * is_byte)
        origin = equals.get(source, source)
        for known in (limits, equals):
            for place in [place for place in known if _mask(place) & here.operation.writes]:
                del known[place]
        if is_copy:
            equals[target] = origin
            limits.update({target: inherited} if inherited else {})
    return limits.get(Register(memory.indexer, 8), 0)


def _mask(operand: Operand) -> int:
    """The registers that it names."""
    if isinstance(operand, Memory):
        return sum({1 << number for number in operand[:2] if number >= 0})
    return 1 << operand.number if isinstance(operand, Register) else 0
