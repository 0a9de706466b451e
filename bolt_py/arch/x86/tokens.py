"""Instructions without what differs between two builds of the same source.

Registers, stack slots, addresses and the sense of a condition are left out. Instructions that only
shuffle values, pad or jump are left out altogether.
"""

from typing import NamedTuple

import numpy as np
from capstone import x86_const

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.sweep import LEGACY_PREFIXES, ONE_BYTE_MODRM, TWO_BYTE_MODRM, byte_set
from bolt_py.arrays import Bools, Ints, windows

_PREFIXES = LEGACY_PREFIXES | byte_set(range(0x40, 0x50))


def _id_set(names: str) -> Bools:
    ids = [getattr(x86_const, f"X86_INS_{name}") for name in names.upper().split()]
    return np.isin(range(x86_const.X86_INS_ENDING), ids)


_MOVES = _id_set("mov movabs movzx movsx movsxd lea movaps movups movapd movdqa movdqu movq movd")
_FILLERS = _id_set("nop int3")
_INCIDENTAL = _FILLERS | _id_set("push pop endbr64")
_TRAPS = _id_set("ud2 hlt int3")


class Tokens(NamedTuple):
    """Parallel to the instructions. An operation of 0 says nothing about the source."""

    operation: Ints
    offset: Ints  # Of a memory operand, as in a structure.
    constant: Ints
    address: Ints  # What it refers to, or -1.
    is_move: Bools
    is_filler: Bools
    is_trap: Bools


def read_tokens(code: x86.Instructions, data: bytes, starts: Ints, image: range) -> Tokens:
    """`starts` are the instructions' offsets in `data`. Numbers in `image` are addresses."""
    byte, word = np.frombuffer(data, np.uint8), windows(data, "<i4")
    at, ends = starts.copy(), starts + code.size
    prefixed = np.flatnonzero(_PREFIXES[byte[at]] & (code.size > 1))
    while len(prefixed):
        at[prefixed] += 1
        prefixed = prefixed[_PREFIXES[byte[at[prefixed]]] & (at[prefixed] + 1 < ends[prefixed])]
    first, second = byte[at], byte.take(at + 1, mode="clip")
    escaped = first == 0x0F
    has_modrm = np.where(escaped, TWO_BYTE_MODRM[second], ONE_BYTE_MODRM[first])
    at += 1 + escaped + (escaped & (second & 0xFD == 0x38))
    modrm = np.where(has_modrm, byte.take(at, mode="clip"), 0xC0)
    mode, has_sib = modrm >> 6, (modrm < 0xC0) & (modrm & 7 == 4)
    base = np.where(has_sib, byte.take(at + 1, mode="clip"), modrm) & 7
    at += has_modrm
    at += has_sib
    width = np.where((mode == 2) | ((mode == 0) & (base == 5)), 4, mode == 1)
    is_vector = (first == 0xC4) | (first == 0xC5) | (first == 0x62)
    rest = (ends - at - width) * (~is_vector & ((code.kind == x86.PLAIN) | (code.target < 0)))

    def number(places: Ints, sizes: Ints) -> Ints:
        unused = 64 - 8 * np.clip(sizes, 1, 4)
        values = word[np.minimum(places, len(word) - 1)].astype(np.int64)
        return np.asarray((values << unused >> unused) * (sizes > 0))

    offset, constant = number(at, width * (code.target < 0)), number(at + width, rest)
    address = code.target
    for values in (offset, constant):
        is_address = (values >= image.start) & (values < image.stop)
        address = np.where(is_address, values, address)
        values[is_address] = 0
    on_stack = has_modrm & ((base == 4) | ((base == 5) & (offset < 0)))
    offset[on_stack] = 0
    constant[on_stack & (mode == 3) & (code.id != x86_const.X86_INS_CMP)] = 0
    is_move = _MOVES[code.id]
    shuffles = is_move & (on_stack | (mode == 3)) & (rest <= 0) & (address < 0)
    operation = np.where(code.kind == x86.JCC, -1 - (code.opcode >> 1), code.id)
    operation[shuffles | _INCIDENTAL[code.id] | (code.kind == x86.JMP)] = 0
    return Tokens(operation, offset, constant, address, is_move, _FILLERS[code.id], _TRAPS[code.id])
