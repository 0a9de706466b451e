"""The input's instructions, one at a time, for the checks that follow a value or the stack."""

from bisect import bisect_right
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from bolt_py.arch.x86 import disassembly
from bolt_py.arch.x86.engine import split_instructions
from bolt_py.arch.x86.operands import RIP, Memory, Operand, Operation, read_operation
from bolt_py.arrays import Ints, between
from bolt_py.elf import address_map as maps
from bolt_py.elf.cfi import read_rows
from bolt_py.errors import BadInputError
from bolt_py.verify.flow import Flow

LONGEST, READ_AHEAD = 15, 48
ENDS_FLOW = ("jmp", "ret", "ud2", "ud1", "ud0", "hlt", "")


class Instruction(NamedTuple):
    address: int
    end: int
    operation: Operation
    mnemonic: str

    @property
    def first(self) -> Operand:
        return self.operation.operands[0] if self.operation.operands else None

    @property
    def second(self) -> Operand:
        return self.operation.operands[1] if len(self.operation.operands) > 1 else None

    @property
    def target(self) -> int | None:
        """Of a direct jump or call."""
        if self.mnemonic.startswith(("j", "call")) and isinstance(distance := self.first, int):
            return (self.address + distance) % (1 << 64)
        return None

    @property
    def from_rip(self) -> int | None:
        found = [
            o.offset for o in self.operation.operands if isinstance(o, Memory) and o.base == RIP
        ]
        return self.end + found[0] if found else None


def read_instructions(code: bytes, address: int) -> list[Instruction]:
    found = []
    for raw in split_instructions(code):
        operation = read_operation(raw)
        found.append(Instruction(address, address + len(raw), operation, operation.mnemonic))
        address += len(raw)
    return found


class OldInstructions:
    def __init__(self, flow: Flow) -> None:
        self._subject, self._code = flow.subject, flow.code
        self._known: dict[int, Instruction] = {}
        self._swept: dict[int, list[int]] = {}
        self._starts = self._subject.functions.starts.data
        self._ends = self._subject.functions.ends.data

    @cached_property
    def copied(self) -> Ints:
        """Every old instruction that has a copy, sorted, and once for each copy."""
        code = self._code
        olds: Ints = code.old[(code.role == maps.COPY) | (code.role == maps.BRANCH)]
        olds.sort()  # In place: in an instrumented file, this is all of the code.
        return olds

    def at(self, address: int) -> Instruction:
        """One with no mnemonic, if the bytes cannot be decoded."""
        if address not in self._known:
            read = self._subject.original.read
            code = read(address, READ_AHEAD) or read(address, self.bounds(address)[1] - address)
            self._known[address] = Instruction(address, address + 1, read_operation(b""), "")
            self._known.update((each.address, each) for each in read_instructions(code, address))
        return self._known[address]

    def bounds(self, address: int) -> tuple[int, int]:
        """Of the function, or the gap between two, that holds an address."""
        tile = bisect_right(self._starts, address) - 1
        inside = tile >= 0 and address < self._ends[tile]
        return (self._starts[tile], self._ends[tile]) if inside else (address, address)

    def function_at(self, address: int) -> tuple[int, bytes]:
        """The start and the bytes of what `bounds` gives."""
        start, end = self.bounds(address)
        return start, self._subject.original.read(start, end - start)

    def frame_changes(self, entry: int) -> set[int]:
        """Where the function's unwind rows move the frame's address."""
        functions = self._subject.functions
        if not (fde := functions.index.by_start.get(entry)):
            return set()
        try:
            rows = read_rows(functions.frame, fde)
        except BadInputError:
            return set()
        return {at for (_, before), (at, row) in pairwise(rows) if before[:2] != row[:2]}

    def holding(self, byte: int) -> Instruction | None:
        """The instruction that a byte belongs to, in a sweep of its function."""
        copied = self.copied.data
        index = bisect_right(copied, byte) - 1
        if index >= 0 and byte - copied[index] < LONGEST and byte < self.at(copied[index]).end:
            return self.at(copied[index])
        start = self.bounds(byte)[0]
        if start not in self._swept:
            pieces = [self.function_at(byte)]
            self._swept[start] = disassembly.list_instructions(pieces).address.tolist()
        swept = self._swept[start]
        index = bisect_right(swept, byte) - 1
        return self.at(swept[index]) if index >= 0 and byte < self.at(swept[index]).end else None

    def is_entry(self, address: int) -> bool:
        return bool(between(self._subject.functions.entries, address, address + 1))

    def is_instruction(self, address: int) -> bool:
        found = self.holding(address)
        return found is not None and found.address == address
