"""Capstone's instructions as its raw C records, which NumPy can read in bulk."""

import ctypes
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise

import capstone
import numpy as np
from capstone import x86_const

MAX_INSTRUCTION_SIZE = 15
CHUNK_SIZE = 1 << 14  # Capstone needs 248 bytes for each instruction.
TEXT_WIDTH = 96  # Holds the memory operand of the longest instruction.
IMUL = b"\xaf"

_INSN = capstone._cs_insn
RECORD = np.dtype(
    {
        "names": ["id", "address", "size", "text"],
        "formats": ["<u4", "<i8", "<u2", ("u1", TEXT_WIDTH)],
        "offsets": [_INSN.id.offset, _INSN.address.offset, _INSN.size.offset, _INSN.op_str.offset],
        "itemsize": ctypes.sizeof(_INSN),
    }
)
_NAMES = ["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"]
REGISTERS = {
    form: number
    for number, name in enumerate(_NAMES)
    for form in (f"r{name}", f"e{name}", name, f"{name.removesuffix('x')}l")
} | {f"r{number}{size}": number for number in range(8, 16) for size in ("", "d", "w", "b")}


@cache
def _engine() -> capstone.Cs:
    return capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


def disassemble(code: bytes, address: int, limit: int = 0) -> list[tuple[int, int, str, str]]:
    """Address, size, mnemonic and operands (Intel syntax) of each instruction. Slow."""
    return list(_engine().disasm_lite(code, address, limit))


def read_records(code: bytes, address: int, limit: int = 0) -> Iterator[bytes]:
    """Runs of records up to the first undecodable byte or, with a `limit`, that many."""
    done = 0
    while raw := _decode(code[done : done + CHUNK_SIZE], address + done, limit):
        records = np.frombuffer(raw, RECORD)
        if len(traps := np.flatnonzero(_IS_TRAP[records["id"]])):
            trap = int(traps[0])
            raw = raw[: trap * RECORD.itemsize] + _with_operands(code, address, records[trap])
            records = np.frombuffer(raw, RECORD)
        if not raw:
            return
        yield raw
        done = int(records["address"][-1]) + int(records["size"][-1]) - address
        if limit or done == len(code):
            return


_IS_TRAP = np.isin(range(x86_const.X86_INS_ENDING), (x86_const.X86_INS_UD0, x86_const.X86_INS_UD1))


def _with_operands(code: bytes, address: int, trap: np.void) -> bytes:
    """Capstone reads ud0 and ud1 without their operands, which are those of an imul."""
    start = int(trap["address"]) - address
    end = start + int(trap["size"])
    probe = code[start : end - 1] + IMUL + code[end : start + MAX_INSTRUCTION_SIZE]
    record = np.frombuffer(raw := bytearray(_decode(probe, address + start, 1)), RECORD)
    record["id"] = trap["id"]
    return bytes(raw)


def _decode(code: bytes, address: int, limit: int) -> bytes:
    found = ctypes.POINTER(_INSN)()
    count = capstone._cs.cs_disasm(
        _engine().csh, code, len(code), address, limit, ctypes.byref(found)
    )
    if not count:
        return b""
    raw = ctypes.string_at(found, count * RECORD.itemsize)
    capstone._cs.cs_free(found, count)
    return raw


def split_instructions(code: bytes) -> list[bytes]:
    """The whole instructions with which `code` starts."""
    raw = _decode(code, 0, 0)
    sizes = memoryview(raw).cast("H")[_INSN.size.offset // 2 :: RECORD.itemsize // 2]
    return [code[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def identify(code: bytes) -> tuple[int, int]:
    """The id and the size of the first instruction, or zeros."""
    raw = _decode(code, 0, 1)
    if raw and _IS_TRAP[_INSN.from_buffer_copy(raw).id]:
        raw = next(read_records(code, 0, 1), b"")
    record = _INSN.from_buffer_copy(raw) if raw else None
    return (record.id, record.size) if record else (0, 0)
