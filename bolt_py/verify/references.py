"""What the input's code may refer to, by trying every byte. A hit is decoded before it counts."""

from dataclasses import dataclass

import numpy as np

from bolt_py.arrays import Ints, find, joined, windows
from bolt_py.elf.binary import Binary

LEA = 0x8D


@dataclass(frozen=True)
class Mentions:
    field: Ints  # Of the 32-bit number, in the instruction.
    target: Ints  # Sorted.

    @classmethod
    def of(cls, fields: list[Ints], targets: list[Ints]) -> "Mentions":
        order = np.argsort(joined(targets), kind="stable")
        return cls(joined(fields)[order], joined(targets)[order])

    def fields_between(self, start: int, end: int) -> list[int]:
        found: list[int] = self.field[slice(*self.target.searchsorted((start, end)))].tolist()
        return found


def scan_leas(binary: Binary) -> Mentions:
    fields, targets = [], []
    for area in binary.code_areas:
        byte = np.frombuffer(binary.data, np.uint8, area.size, area.offset)
        at = np.flatnonzero(byte[1:-5] == LEA) + 1
        at = at[(byte[at + 1] & 0xC7 == 5) & (byte[at - 1] & 0xFB == 0x48)] + 2
        fields.append(area.address + at)
        targets.append(fields[-1] + 4 + windows(binary.data, "<i4")[area.offset + at])
    return Mentions.of(fields, targets)


def scan_numbers(binary: Binary, wanted: Ints) -> Mentions:
    """Where four bytes of code equal one of the sorted `wanted`."""
    fields, targets = [], []
    for area in binary.code_areas if len(wanted) else ():
        numbers = windows(binary.data, "<u4")[area.offset : area.offset + area.size]
        at = np.flatnonzero((numbers >= wanted[0]) & (numbers <= wanted[-1]))
        # After the opcode of a `mov` or a `cmp`, or a SIB byte without a base.
        before = np.frombuffer(binary.data, np.uint8)[area.offset + at - 1]
        at = at[(before & 0xF8 == 0xB8) | (before >= 0xF8) | np.isin(before & 0xC7, (0x05, 0xC5))]
        at = at[find(wanted, numbers[at].astype(np.int64)) >= 0]
        fields.append(area.address + at)
        targets.append(numbers[at].astype(np.int64))
    return Mentions.of(fields, targets)
