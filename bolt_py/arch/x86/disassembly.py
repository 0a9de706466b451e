"""Instructions as Capstone prints them: a second opinion for the verifier.

`decode` finds operands from the bytes. Here they come from Capstone's ids and operand text
alone, so a mistake in one of the two shows up as a disagreement.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from capstone import x86_const
from numpy.typing import NDArray

from bolt_py.arch.x86.engine import RECORD, TEXT_WIDTH, disassemble, read_records
from bolt_py.arch.x86.flags import flag_effects
from bolt_py.arrays import Bools, Bytes, Ints

# EXIT is a return or an indirect jump. RIGID depends on its address in a way no copy can keep.
PLAIN, NOP, TRAP, LEA, INDIRECT_CALL, EXIT, RIGID, CALL, XBEGIN, JCC, JMP = range(11)
CONDITIONS = "JO JNO JB JAE JE JNE JBE JA JS JNS JP JNP JL JGE JLE JG"
ROWS_AT_ONCE = 1 << 13
SHORTEST_WITH_RIP = 6


def _table_by_id(names: dict[int, str]) -> Bytes:
    table = np.zeros(x86_const.X86_INS_ENDING, np.uint8)
    for value, listed in names.items():
        table[[getattr(x86_const, f"X86_INS_{name}") for name in listed.split()]] = value
    return table


_KINDS = _table_by_id(
    {
        NOP: "NOP",
        TRAP: "INT3",
        LEA: "LEA",
        EXIT: "RET",
        RIGID: "LOOP LOOPE LOOPNE JCXZ JECXZ JRCXZ",
        CALL: "CALL",
        XBEGIN: "XBEGIN",
        JCC: CONDITIONS,
        JMP: "JMP",
    }
)
_CONDITION_CODES = _table_by_id(dict(enumerate(CONDITIONS.split())))
_DIGITS = np.array([b"0123456789abcdef".find(byte) for byte in range(256)], np.int8)


@dataclass(frozen=True)
class Listing:
    """Parallel arrays, one row for each instruction."""

    address: Ints
    size: Bytes
    kind: Bytes
    condition: Bytes  # Of a JCC.
    effect: Bytes  # On the flags.
    is_branch: Bools  # It has a direct target.
    uses_rip: Bools
    target: Ints  # Of a direct branch or a RIP-relative operand.

    @property
    def end(self) -> Ints:
        return self.address + self.size

    def __getitem__(self, index: slice | Ints | Bools) -> "Listing":
        return Listing(*(getattr(self, column.name)[index] for column in fields(self)))

    @classmethod
    def join(cls, parts: list["Listing"]) -> "Listing":
        parts = parts or [_digest(b"")]
        return cls(*(np.concatenate([getattr(p, c.name) for p in parts]) for c in fields(cls)))


def list_instructions(pieces: Iterable[tuple[int, bytes]]) -> Listing:
    """Sweep each piece, given with its address, up to its first undecodable byte."""
    parts, pending = [], bytearray()
    for address, code in pieces:
        for records in read_records(code, address):
            pending += records
            if len(pending) >= ROWS_AT_ONCE * RECORD.itemsize:
                parts.append(_digest(pending))
                pending = bytearray()
    return Listing.join([*parts, _digest(pending)])


def describe(code: bytes, address: int) -> tuple[str, str]:
    """The mnemonic and the operands of the first instruction."""
    for _, _, mnemonic, operands in disassemble(code, address, 1):
        return mnemonic, operands
    return "", ""


def _digest(raw: bytes | bytearray) -> Listing:
    records = np.frombuffer(raw, RECORD)
    ids, text = records["id"], records["text"]
    address, size = records["address"].astype(np.int64), records["size"].astype(np.uint8)
    kind, target = _KINDS[ids], np.zeros(len(ids), np.int64)

    is_branch = (kind >= RIGID) & (text[:, 0] >= ord("0")) & (text[:, 0] <= ord("9"))
    kind[(kind == CALL) & ~is_branch] = INDIRECT_CALL
    kind[(kind == JMP) & ~is_branch] = EXIT
    rows = np.flatnonzero(is_branch)
    target[rows] = _read_numbers(text, rows, np.zeros_like(rows))

    rows = np.flatnonzero((size >= SHORTEST_WITH_RIP) & ~is_branch)
    at = np.strings.find(text[rows].view(f"S{TEXT_WIDTH}")[:, 0], b"ip")
    rows, at = rows[at > 0], at[at > 0]
    in_text = at < np.argmin(text[rows], axis=1)  # What follows the final NUL is stale.
    rows, at = rows[in_text], at[in_text]
    kind[rows[text[rows, at - 1] != ord("r")]] = RIGID  # %eip
    signs = np.where(text[rows, at + 3] == ord("-"), -1, 1) * (text[rows, at + 2] == ord(" "))
    target[rows] = address[rows] + size[rows] + signs * _read_numbers(text, rows, at + len("ip + "))
    uses_rip = np.zeros(len(ids), bool)
    uses_rip[rows] = True
    return Listing(
        address,
        size,
        kind,
        _CONDITION_CODES[ids],
        flag_effects(ids).astype(np.uint8),
        is_branch,
        uses_rip,
        target,
    )


def _read_numbers(text: NDArray[Any], rows: Ints, columns: Ints) -> Ints:
    """Capstone writes a number as one digit, or in hexadecimal after `0x`."""
    columns = columns + 2 * (text[rows, columns + 1] == ord("x"))
    values, going = np.zeros(len(rows), np.int64), np.ones(len(rows), bool)
    for place in range(16):
        digits = _DIGITS[text[rows, np.minimum(columns + place, TEXT_WIDTH - 1)]]
        going &= digits >= 0
        if not going.any():
            break
        values = np.where(going, values << 4 | digits, values)
    return values
