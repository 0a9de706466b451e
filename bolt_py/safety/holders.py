"""Following a value from register to register, and through stack slots."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from bolt_py.arch.x86.decode import TRAPS
from bolt_py.arch.x86.operands import (
    ARGUMENTS,
    RBP,
    RSP,
    SCRATCH,
    Memory,
    Operand,
    Operation,
    Register,
    read_operation,
)
from bolt_py.lift.program import Program

State = tuple[int, Operand]  # An address, and what holds the value there.


class Step(NamedTuple):
    """An instruction, and one holder of the value before it."""

    address: int
    end: int
    operation: Operation
    holder: Operand

    @property
    def mnemonic(self) -> str:
        return self.operation.mnemonic

    @property
    def target(self) -> Operand:
        return self.operation.operands[0] if self.operation.operands else None

    @property
    def source(self) -> Operand:
        return self.operation.operands[1] if len(self.operation.operands) > 1 else None

    @property
    def destination(self) -> int:
        """Of a direct jump or call, or else 0."""
        if isinstance(self.target, int) and self.mnemonic.startswith(("j", "call", "loop")):
            return (self.address + self.target) % (1 << 64)
        return 0

    @property
    def register(self) -> int | None:
        return self.holder.number if isinstance(self.holder, Register) else None

    @property
    def copies(self) -> bool:
        return self.mnemonic == "mov" and self.source == self.holder

    @property
    def reads(self) -> bool:
        """Whether the value is used, for more than a copy."""
        if self.copies:
            return False
        if self.register is None:
            return self.holder in self.operation.operands and self.mnemonic != "mov"
        return bool(self.operation.reads >> self.register & 1)

    @property
    def passes(self) -> bool:
        return self.mnemonic in ("call", "jmp") and self.register in ARGUMENTS

    @property
    def addressed(self) -> Memory | None:
        """The memory operand whose address the value is part of."""
        for operand in self.operation.operands:
            if isinstance(operand, Memory) and self.register in (operand.base, operand.indexer):
                return operand
        return None


def read_step(program: Program, address: int, holder: Operand = None) -> Step:
    raw = program.instruction_at(address)
    return Step(address, address + len(raw), read_operation(raw), holder)


def follow(program: Program, start: int, holder: Operand, *, into_callees: bool) -> Iterator[Step]:
    """Each instruction that the value reaches unchanged, nearest first."""
    pending, seen = deque([(start, holder)]), set[State]()
    while pending:
        if (state := pending.popleft()) not in seen:
            seen.add(state)
            step = read_step(program, *state)
            if step.mnemonic:
                yield step
                pending += _successors(program, step, into_callees)


def _successors(program: Program, step: Step, into_callees: bool) -> Iterator[State]:
    mnemonic, target, holder, register = step.mnemonic, step.target, step.holder, step.register
    is_slot = isinstance(target, Memory) and target.base in (RSP, RBP)
    if step.copies and (is_slot or isinstance(target, Register)):
        yield step.end, target
    if destination := step.destination:
        is_local = program.regions.at(destination) is program.regions.at(step.address)
        if (into_callees and register in ARGUMENTS) or (is_local and mnemonic != "call"):
            yield destination, holder
    if register is None:
        is_lost = target == holder and mnemonic not in ("cmp", "test", "push")
    else:
        is_lost = bool(step.operation.writes >> register & 1)
        is_lost |= mnemonic == "call" and register in SCRATCH
    ends_function = mnemonic == "call" and not _goes_on(program, step)
    if not is_lost and not ends_function and mnemonic not in ("ret", "jmp", *TRAPS):
        yield step.end, holder


def _goes_on(program: Program, call: Step) -> bool:
    return program.regions.at(call.end) is program.regions.at(call.address)
