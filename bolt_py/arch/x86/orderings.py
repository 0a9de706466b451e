"""Telling an ordering from a test for equality."""

import re

import numpy as np

from bolt_py.arch.x86.sweep import byte_set
from bolt_py.arrays import Bools, Ints

WINDOW = 48  # Bytes after an address, in which its use is sought.
_CONDITIONAL = re.compile(r"(?:j(?!mp)|set|cmov)(.+)|(sbb|adc)")
_SUBTRACTS, _COMPARES = byte_set(0x29, 0x2B, 0xF7), byte_set(0x39, 0x3B)
_TESTS_EQUALITY = byte_set(0x44, 0x45, 0x84, 0x85, 0x94, 0x95)  # After 0x0F.


def is_ordering(mnemonic: str) -> bool | None:
    """None if the instruction has no condition."""
    match = _CONDITIONAL.fullmatch(mnemonic)
    return None if match is None else match[1] not in ("e", "ne")


def may_be_ordered(data: bytes, fields: Ints) -> Bools:
    """For the 32-bit fields at these offsets, which yield an address. It errs towards yes.

    Whether the instruction itself, or one soon after that names its register, subtracts or orders.
    """
    byte = np.frombuffer(data, np.uint8)
    opcode, modrm = byte[fields - 2], byte[fields - 1]
    is_direct = _SUBTRACTS[opcode] | _COMPARES[opcode] | (opcode == 0x81)
    is_direct |= (opcode == 0x48) & ((modrm == 0x2D) | (modrm == 0x3D))
    is_direct &= byte.take(fields + 4, mode="clip") & 0xFE != 0x74
    register = np.where(modrm & 0xC7 == 5, modrm >> 3, modrm) & 7
    found: Bools = is_direct
    for distance in range(4, WINDOW):
        rows = np.flatnonzero(byte.take(fields + distance, mode="clip") & 0xF8 == 0x48)
        opcode, modrm, after, last = (
            byte.take(fields[rows] + distance + step, mode="clip") for step in range(1, 5)
        )
        is_named = (modrm >> 3 & 7 == register[rows]) & (opcode != 0xF7)
        is_named |= modrm & 0xC7 == 0xC0 | register[rows]
        is_equated = (after & 0xFE == 0x74) | ((after == 0x0F) & _TESTS_EQUALITY[last])
        is_equated &= modrm >= 0xC0
        found[rows] |= is_named & (_SUBTRACTS[opcode] | (_COMPARES[opcode] & ~is_equated))
    return found
