"""Following no-ops and unconditional jumps to the first instruction that does something."""

from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import disassembly
from bolt_py.arrays import Ints, windows
from bolt_py.elf.binary import Binary
from bolt_py.verify.subject import NOWHERE

ENDBR64 = 0xFA1E0FF3
ENDLESS = NOWHERE + 1  # The destination of a loop of nothing but no-ops and jumps.
MAX_STEPS = 1 << 16
MAX_PREFIXES = 14

_IS_PREFIX = np.zeros(256, bool)
_IS_PREFIX[[0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65, 0x66, 0x67, 0xF2, *range(0x40, 0x50)]] = True
# By its first two bytes, whether an instruction might be a no-op or a jump.
_MAY_PASS = np.zeros((256, 256), bool)
_MAY_PASS[[0x90, 0xEB, 0xE9]] = _MAY_PASS[0x0F, 0x1F] = _MAY_PASS[0xF3, 0x0F] = True
_MAY_PASS[_IS_PREFIX] = _MAY_PASS.any(axis=1) | _IS_PREFIX


class Glimpse(NamedTuple):
    """Only NOP (with endbr64), JMP, JCC and CALL are told apart; all else is PLAIN."""

    kind: Ints
    end: Ints
    target: Ints
    condition: Ints


def glimpse(binary: Binary, addresses: Ints) -> Glimpse:
    """Read one instruction at each address, which need not belong to any sweep."""
    byte, word = np.frombuffer(binary.data, np.uint8), windows(binary.data, "<u4")
    offsets = binary.offsets_of(addresses)
    known, at = offsets >= 0, offsets.copy()
    narrow = np.zeros(len(at), bool)
    rows = np.flatnonzero(_IS_PREFIX[byte.take(at, mode="clip")])
    for _ in range(MAX_PREFIXES):
        if not len(rows):
            break
        narrow[rows] |= byte.take(at[rows], mode="clip") == 0x66
        at[rows] += 1
        rows = rows[_IS_PREFIX[byte.take(at[rows], mode="clip")]]
    before, first, second, modrm, sib = (byte.take(at + n, mode="clip") for n in range(-1, 4))
    rex = np.where((at > offsets) & (before & 0xF0 == 0x40), before, 0)
    has_rel32 = ~narrow | (rex & 8 != 0)

    mode, has_sib = modrm >> 6, (modrm < 0xC0) & (modrm & 7 == 4)
    wide = (mode == 2) | ((mode == 0) & (np.where(has_sib, sib, modrm) & 7 == 5))
    forms = [  # How to know it, its kind, and its size after the prefixes.
        ((first == 0x90) & (rex & 1 == 0), disassembly.NOP, 1),
        ((first == 0x0F) & (second == 0x1F), disassembly.NOP, 3 + has_sib + (mode == 1) + 4 * wide),
        (word[np.minimum(at, len(word) - 1)] == ENDBR64, disassembly.NOP, 4),
        (first == 0xEB, disassembly.JMP, 2),
        (first & 0xF0 == 0x70, disassembly.JCC, 2),
        ((first == 0xE9) & has_rel32, disassembly.JMP, 5),
        ((first == 0xE8) & has_rel32, disassembly.CALL, 5),
        ((first == 0x0F) & (second & 0xF0 == 0x80) & has_rel32, disassembly.JCC, 6),
    ]
    matches = [match & known for match, _, _ in forms]
    kind = np.select(matches, [form[1] for form in forms], disassembly.PLAIN)
    size = np.select(matches, [form[2] for form in forms], 0)
    rel32 = word[np.minimum(at + size - 4, len(word) - 1)].astype(np.int32)
    end = addresses + at - offsets + size
    target = end + np.where(size == 2, second.view(np.int8), rel32)
    return Glimpse(kind, end, target, np.where(size == 2, first, second).astype(np.int64) & 15)


def settle(binary: Binary, addresses: Ints) -> Ints:
    """Where execution from each address first does something. Loops are found as by Brent."""
    byte = np.frombuffer(binary.data, np.uint8)
    here, marks, rows = addresses.copy(), addresses.copy(), np.arange(len(addresses))
    for step in range(1, MAX_STEPS):
        at = binary.offsets_of(here[rows])
        rows = rows[_MAY_PASS[byte.take(at, mode="clip"), byte.take(at + 1, mode="clip")]]
        if not len(rows):
            break
        seen = glimpse(binary, here[rows])
        passes = (seen.kind == disassembly.NOP) | (seen.kind == disassembly.JMP)
        rows = rows[passes]
        here[rows] = np.where(seen.kind == disassembly.NOP, seen.end, seen.target)[passes]
        looped = here[rows] == marks[rows]
        here[rows[looped]] = ENDLESS
        rows = rows[~looped]
        if step & (step - 1) == 0:
            marks[rows] = here[rows]
    return here
