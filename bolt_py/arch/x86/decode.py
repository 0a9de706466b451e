"""Bulk decoding. Capstone finds the instructions; NumPy reads their fields from the bytes.

Capstone's Python objects are fifty times slower than its C array, and its operand details are
not always right, so only the length and the id of each instruction are taken from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np
from capstone import x86_const

from bolt_py.arch.x86.engine import MAX_INSTRUCTION_SIZE
from bolt_py.arch.x86.sweep import (
    LEGACY_PREFIXES,
    ONE_BYTE_MODRM,
    TWO_BYTE_MODRM,
    byte_set,
    sweep_pieces,
)
from bolt_py.arrays import Bools, Ints, ints, joined, windows


class Kind(IntEnum):
    """What an instruction does to control flow. From JCC on, it ends a block."""

    PLAIN = 0
    NOP = 1
    CALL = 2
    INDIRECT_CALL = 3
    XBEGIN = 4
    JCC = 5
    JMP = 6
    INDIRECT_JMP = 7
    RET = 8
    RIGID = 9  # It depends on its address in a way that no copy can keep.


# As plain numbers, which the loops over all instructions compare faster.
PLAIN, NOP, CALL, INDIRECT_CALL, XBEGIN, JCC, JMP, INDIRECT_JMP, RET, RIGID = map(int, Kind)
TRAPS = ("ud2", "ud1", "ud0", "hlt")  # Execution does not go on after these.
ENDBR64 = b"\xf3\x0f\x1e\xfa"
UD2 = b"\x0f\x0b"
LEA, LOCK = 0x8D, 0xF0

_IS_TRAP = np.isin(
    range(x86_const.X86_INS_ENDING), [getattr(x86_const, f"X86_INS_{t.upper()}") for t in TRAPS]
)
_PREFIXES = LEGACY_PREFIXES | byte_set(range(0x40, 0x50))


@dataclass(frozen=True)
class Instructions:
    """Parallel arrays. A field's position is counted from its instruction's start; 0 is none."""

    address: Ints
    size: Ints
    id: Ints  # Capstone's.
    kind: Ints
    opcode: Ints  # The first byte after the prefixes; for JCC, the condition code.
    register: Ints  # The ModRM byte's register field, with its REX bit.
    target: Ints  # Of a direct branch or a RIP-relative operand, or -1.
    field: Ints  # The 32-bit displacement that leads to `target`.
    displacement: Ints  # A 32-bit displacement that is not relative to %rip.
    immediate: Ints  # An immediate of 32 or 64 bits.
    modrm: Ints  # The ModRM byte.
    rex: Ints  # The prefix itself, or 0.

    @property
    def is_trap(self) -> Bools:
        return np.asarray(_IS_TRAP[self.id])

    @property
    def is_system_call(self) -> Bools:
        return np.asarray(self.id == x86_const.X86_INS_SYSCALL)

    def __getitem__(self, index: slice | Ints) -> "Instructions":
        return Instructions(*(getattr(self, name)[index] for name in _COLUMNS))


_COLUMNS = [column.name for column in fields(Instructions)]


def decode(pieces: Sequence[tuple[int, bytes]]) -> tuple[Instructions, list[int], list[int]]:
    """Sweep each piece of code, given with its address, from its start.

    Returns the instructions of all pieces, the index at which each piece's begin (and a last
    one for the end), and the number of bytes of each piece that could be decoded.
    """
    measured = sweep_pieces([code for _, code in pieces])
    ids, sizes = joined([m[0] for m in measured]), joined([m[1] for m in measured])
    counts = ints([len(m[0]) for m in measured])
    firsts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
    decoded = np.diff(offsets[firsts]).tolist()
    code = b"".join(code[:size] for (_, code), size in zip(pieces, decoded))
    shifts = ints([address for address, _ in pieces]) - offsets[firsts[:-1]]
    addresses = offsets[:-1] + np.repeat(shifts, counts)
    padded = code + bytes(2 * MAX_INSTRUCTION_SIZE)
    return _read_fields(padded, offsets[:-1], addresses, sizes, ids), firsts.tolist(), decoded


def _read_fields(
    code: bytes, starts: Ints, addresses: Ints, sizes: Ints, ids: Ints
) -> Instructions:
    byte, word, ends = np.frombuffer(code, np.uint8), windows(code, "<i4"), starts + sizes
    at, narrow = starts.copy(), np.zeros(len(starts), bool)
    prefixed = np.flatnonzero(_PREFIXES[byte[at]] & (sizes > 1))
    while len(prefixed):
        narrow[prefixed] |= byte[at[prefixed]] == 0x67
        at[prefixed] += 1
        prefixed = prefixed[_PREFIXES[byte[at[prefixed]]] & (at[prefixed] + 1 < ends[prefixed])]
    first, second = byte[at], byte[at + 1]
    escaped = first == 0x0F
    distance = np.select(  # From the opcode to the ModRM byte, or 0 if there is none.
        [
            escaped & ((second == 0x38) | (second == 0x3A)),
            escaped,
            first == 0xC5,
            (first == 0xC4) | ((first == 0x8F) & (second & 0x38 != 0)),
            first == 0x62,
        ],
        [3, 2 * TWO_BYTE_MODRM[second], 3, 4, 5],
        ONE_BYTE_MODRM[first].astype(np.int64),
    )
    modrm_at = at + distance
    has_modrm = (distance > 0) & (modrm_at < ends)
    modrm = np.where(has_modrm, byte[modrm_at], 0xC0)
    mode, extension = modrm >> 6, modrm >> 3 & 7
    has_sib = (mode != 3) & (modrm & 7 == 4)
    rip = modrm & 0xC7 == 5
    wide = (mode == 2) | (has_sib & (mode == 0) & (byte[modrm_at + 1] & 7 == 5))
    after = np.where(has_modrm, modrm_at + 1 + has_sib, at + 1 + escaped)
    rest = ends - after - 4 * (rip | wide) - (mode == 1)

    near_jcc, short_jcc = escaped & (second & 0xF0 == 0x80), first & 0xF0 == 0x70
    xbegin = (first == 0xC7) & (second == 0xF8)
    near = near_jcc | (first == 0xE8) | (first == 0xE9) | xbegin
    counted = first & 0xFC == 0xE0  # loop, loope, loopne and jrcxz have no long form.
    # A jump over a lock prefix and the instruction that it leads into are copied as one.
    short_jcc &= (second != 1) | (byte[ends] != LOCK)
    short = short_jcc | (first == 0xEB) | counted
    kind = np.select(
        [
            counted | (near & (rest != 4)) | (rip & (narrow | (rest < 0))),
            near_jcc | short_jcc,
            (first == 0xE9) | (first == 0xEB),
            first == 0xE8,
            xbegin,
            (first == 0xC3) | (first == 0xC2),
            (first == 0xFF) & (extension == 2),
            (first == 0xFF) & (extension == 4),
            (ids == x86_const.X86_INS_NOP) & ~rip & ((first == 0x90) | (second == 0x1F)),
        ],
        [RIGID, JCC, JMP, CALL, XBEGIN, RET, INDIRECT_CALL, INDIRECT_JMP, NOP],
        PLAIN,
    )
    relative = rip | near
    distances = np.where(short, byte[ends - 1].view(np.int8), word[after])
    opcode = np.where(kind == JCC, np.where(escaped, second, first) & 15, first)
    rex = np.where((at > starts) & (byte[at - 1] & 0xF0 == 0x40), byte[at - 1], 0).astype(np.int64)
    rex |= (first == 0xC4) * (~second >> 5 & 3)
    return Instructions(
        addresses,
        sizes,
        ids,
        kind,
        opcode.astype(np.int64),
        extension + 2 * (rex & 4),
        np.where(relative | short, addresses + sizes + distances, -1),
        np.where(relative, after - starts, 0),
        np.where(wide & (kind != NOP), after - starts, 0),
        np.where(~near & ((rest == 4) | (rest == 8)), sizes - rest, 0),
        np.where(has_modrm, modrm_at - starts, 0),
        rex,
    )
