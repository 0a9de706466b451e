"""Where instructions start, and Capstone's id of each.

Capstone formats every instruction, which makes it too slow for a whole program. But a program
has few distinct *heads* (prefixes, opcode and ModRM byte), and a head settles all but the
numbers in an instruction. So tables predict each length, and Capstone confirms it once for each
head. A piece of code with any prediction that it does not confirm is swept by Capstone alone.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from bolt_py.arch.x86.engine import MAX_INSTRUCTION_SIZE, RECORD, identify, read_records
from bolt_py.arrays import Bools, Bytes, Ints, ints, joined, windows

MAX_PREFIXES = 7
CACHE_BITS = 17


def byte_set(*members: int | range) -> Bools:
    table = np.zeros(256, bool)
    for member in members:
        table[member] = True
    return table


LEGACY_PREFIXES = byte_set(0x26, 0x2E, 0x36, 0x3E, range(0x64, 0x68), 0xF0, 0xF2, 0xF3)
ONE_BYTE_MODRM = byte_set(
    *(range(row, row + 4) for row in range(0, 0x40, 8)),
    *(0x63, 0x69, 0x6B, range(0x80, 0x90), 0xC0, 0xC1, 0xC6, 0xC7),
    *(range(0xD0, 0xD4), range(0xD8, 0xE0), 0xF6, 0xF7, 0xFE, 0xFF),
)
TWO_BYTE_MODRM = ~byte_set(
    *(range(0x05, 0x0A), 0x0B, 0x0E, range(0x20, 0x24), range(0x30, 0x38), 0x77),
    *(range(0x80, 0x90), range(0xA0, 0xA3), range(0xA8, 0xAB), range(0xC8, 0xD0)),
)
_ONE_BYTE_IMM8 = byte_set(
    *(range(0x04, 0x40, 8), 0x6A, 0x6B, range(0x70, 0x81), 0x83, 0xA8, range(0xB0, 0xB8)),
    *(0xC0, 0xC1, 0xC6, 0xCD, range(0xE0, 0xE8), 0xEB),
)
_ONE_BYTE_IMM32 = byte_set(range(0x05, 0x40, 8), 0x68, 0x69, 0x81, 0xA9, range(0xB8, 0xC0), 0xC7)
_TWO_BYTE_IMM8 = byte_set(0x3A, range(0x70, 0x74), 0xA4, 0xAC, 0xBA, 0xC2, range(0xC4, 0xC7))
_HEAD_MASKS = np.array(  # By length: the bits of a head in its first and its second eight bytes.
    [divmod((1 << 8 * length) - 1, 1 << 64)[::-1] for length in range(17)], np.uint64
).T.copy()

# Heads that were seen lately, and the id times 16 plus the size of each.
_cached_heads = np.full((2, 1 << CACHE_BITS), ~np.uint64(0))
_cached_answers = np.zeros(1 << CACHE_BITS, np.int64)


def sweep_pieces(pieces: Sequence[bytes]) -> list[tuple[Ints, Ints]]:
    """The id and size of each piece's instructions, up to the first that cannot be decoded."""
    code = b"".join(pieces) + bytes(4 * MAX_INSTRUCTION_SIZE)
    lengths, head_lengths = _predict(code)
    steps, marks, end, whole = lengths.tobytes(), bytearray(len(code)), 0, []
    for piece in pieces:
        at, end = end, end + len(piece)
        while at < end:
            marks[at] = 1
            at += steps[at]
        whole.append(at == end)
    starts = np.flatnonzero(np.frombuffer(marks, bool))
    sizes = lengths[starts].astype(np.int64)
    answers = _ask_for_heads(code, starts, np.minimum(head_lengths[starts], 16))
    firsts = np.searchsorted(starts, np.cumsum([0, *map(len, pieces)]))
    refuted = np.diff(np.searchsorted(np.flatnonzero(answers & 15 != sizes), firsts))
    ids, bounds = answers >> 4, firsts.tolist()
    return [
        (ids[low:high], sizes[low:high]) if fits and not wrong else sweep_slowly(piece)
        for piece, low, high, fits, wrong in zip(pieces, bounds, bounds[1:], whole, refuted)
    ]


def sweep_slowly(code: bytes) -> tuple[Ints, Ints]:
    ids, sizes = [], []
    for raw in read_records(code, 0):
        records = np.frombuffer(raw, RECORD)
        ids.append(records["id"].astype(np.int64))
        sizes.append(records["size"].astype(np.int64))
    return joined(ids), joined(sizes)


@cache
def _pair_table() -> np.typing.NDArray[np.uint16]:
    """By two bytes, what they would be as an opcode (low byte) and as an operand (high byte).

    Bits 0-2: opcode and immediate bytes. 3-4: distance to the ModRM byte. 5: the immediate
    follows the operand size. 6: a legacy prefix. 8-10: ModRM, SIB and displacement bytes.
    """
    second, first = np.divmod(np.arange(1 << 16), 256)
    is_test = (first & 0xFE == 0xF6) & (second & 0x30 == 0)
    sized = _ONE_BYTE_IMM32[first] | (is_test & (first == 0xF7))
    fixed = 1 + (_ONE_BYTE_IMM8[first] | (is_test & (first == 0xF6))) + 2 * (first == 0xC2)
    fixed += 4 * (sized | (first & 0xFE == 0xE8))
    long_opcode = second & 0xFD == 0x38
    escaped_fixed = 2 + long_opcode + _TWO_BYTE_IMM8[second] + 4 * (second & 0xF0 == 0x80)
    escaped = escaped_fixed | (2 + long_opcode) * TWO_BYTE_MODRM[second] << 3
    opcode = np.where(first == 0x0F, escaped, fixed | ONE_BYTE_MODRM[first] << 3 | sized << 5)
    mode, has_sib = first >> 6, (first < 0xC0) & (first & 7 == 4)
    wide = (mode == 2) | ((mode == 0) & (np.where(has_sib, second, first) & 7 == 5))
    operand = 1 + has_sib + (mode == 1) + 4 * wide
    return np.asarray(opcode | LEGACY_PREFIXES[first] << 6 | operand << 8, np.uint16)


def _predict(code: bytes) -> tuple[Bytes, Bytes]:
    """The length of the instruction, and of its head, that would start at each byte."""
    entries = _pair_table().take(windows(code + b"\0", "<u2"))
    byte, opcode = np.frombuffer(code, np.uint8), entries.astype(np.uint8)
    operand, distance = (entries >> 8).astype(np.uint8), opcode >> 3 & 3
    needs_base = (byte & 0xC7 == 4).view(np.uint8)  # Its SIB byte may ask for a displacement.
    length, sized = opcode & 7, opcode >> 5 & 1
    head = distance + 1 + ((byte == 0x0F) & (distance == 0))
    for step in (1, 2, 3):
        here = distance[:-step] == step
        length[:-step] += operand[step:] * here
        head[:-step] += needs_base[step:] * here

    is_rex, is_wide = (byte[:-1] & 0xF0 == 0x40), (byte[:-1] & 0xF8 == 0x48)
    length[:-1] += length[1:] * is_rex + np.uint8(4) * (is_wide & (byte[1:] & 0xF8 == 0xB8))
    head[:-1] += head[1:] * is_rex
    sized[:-1] |= sized[1:] & (is_rex & ~is_wide)
    prefixes = np.flatnonzero(opcode[:-1] & 64 != 0)
    for _ in range(MAX_PREFIXES):
        following, narrows = prefixes + 1, byte[prefixes] == 0x66
        length[prefixes] = 1 + length[following] - 2 * (sized[following] & narrows)
        head[prefixes], sized[prefixes] = 1 + head[following], sized[following] & ~narrows
        prefixes = prefixes[opcode[following] & 64 != 0]
    return np.asarray(length, np.uint8), head


def _ask_for_heads(code: bytes, starts: Ints, lengths: Bytes) -> Ints:
    words = windows(code, "<u8")
    low, high = (words[starts + 8 * half] & _HEAD_MASKS[half].take(lengths) for half in (0, 1))
    slots = ((low + high) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - CACHE_BITS)).view("i8")
    answers = _cached_answers[slots]
    missed = np.flatnonzero((_cached_heads[0][slots] != low) | (_cached_heads[1][slots] != high))
    answers[missed] = ints(list(map(_ask, low[missed].tolist(), high[missed].tolist())))
    missed = missed[np.unique(slots[missed], return_index=True)[1]]
    _cached_heads[:, slots[missed]] = low[missed], high[missed]
    _cached_answers[slots[missed]] = answers[missed]
    return np.asarray(answers)


@cache
def _ask(low: int, high: int) -> int:
    """Decode a head followed by zeros. Returns the id times 16 plus the size; 0 if it is bad."""
    identity, size = identify((low | high << 64).to_bytes(16, "little"))
    return identity << 4 | size
