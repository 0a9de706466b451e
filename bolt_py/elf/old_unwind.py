"""The input's `.eh_frame` and search table, once they have left the file.

The output's `.eh_frame` starts with a copy of the old records, and its search table holds the old
entries in their old order. A record after that table says where both were. See docs/output-file.md.
"""

import struct
from typing import NamedTuple

import numpy as np

from bolt_py.arrays import windows
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.eh_frame import EhFrame, read_search_table

SECTION = ".bolt.old_unwind"
MAGIC = b"\x7fBOLTEH1"
RECORD = struct.Struct("<8sQQQ12s")
TABLE_HEADER_SIZE = 12


class OldUnwind(NamedTuple):
    frame_address: int
    frame_size: int  # Of the records. Zeros fill the rest of the section.
    table_address: int  # 0 if the input had no search table.
    table_header: bytes

    @classmethod
    def of(cls, original: Binary, frame: EhFrame) -> "OldUnwind":
        address = read_search_table(original)[0]
        header = original.read(address, TABLE_HEADER_SIZE) if address else bytes(TABLE_HEADER_SIZE)
        return cls(frame.address, len(frame.data), address, header)

    def pack(self) -> bytes:
        return RECORD.pack(MAGIC, *self)


def read_old_unwind(output: Binary) -> OldUnwind | None:
    """None if the output still has the input's tables."""
    table = output.segment(c.PT_GNU_EH_FRAME)
    record = output.read(table.address + table.file_size, RECORD.size) if table else b""
    return OldUnwind(*RECORD.unpack(record)[1:]) if record.startswith(MAGIC) else None


def restore_search_table(output: Binary, old: OldUnwind) -> bytes:
    """What the input had at `old.table_address`."""
    base, table = read_search_table(output)
    field = base + 4  # It leads to the copy of the records.
    address = field + int.from_bytes(output.read(field, 4), "little", signed=True)
    entries = np.frombuffer(table, "<i4").reshape(-1, 2).astype(np.int64) + base
    entries = entries[entries[:, 1] < address + old.frame_size] - old.table_address
    entries[:, 1] += old.frame_address - address
    return old.table_header + entries.astype("<i4").tobytes()


def move_records(frame: EhFrame, address: int) -> bytearray:
    """The records as they must be at another address."""
    records = bytearray(frame.data)
    offsets, sizes = np.array(frame.relative_fields, np.int64).reshape(-1, 2).T
    for size in (4, 8):
        view, fields = windows(records, f"<i{size}"), offsets[sizes == size]
        view[fields] = view[fields].astype(np.int64) + (frame.address - address)
    return records


def find_restorable(binary: Binary, frame: EhFrame) -> list[int]:
    """The addresses of the two sections, if a copy of the records can take their place."""
    section, header = binary.section(".eh_frame"), binary.segment(c.PT_GNU_EH_FRAME)
    if not section or section not in binary.areas or frame.problems or not frame.data:
        return []
    if binary.content(section)[len(frame.data) :].strip(b"\0"):
        return []
    if not header or not header.file_size:
        return [section.address]
    base, table = read_search_table(binary)
    starts, places = np.frombuffer(table, "<i4").reshape(-1, 2).astype(np.int64).T + base
    area = next((area for area in binary.areas if area.address == base), None)
    content = binary.content(area)[TABLE_HEADER_SIZE:] if area else b""
    is_plain = (
        len(table) > 0
        and content == table.ljust(len(content), b"\0")
        and (np.diff(starts) >= 0).all()
        and ((places >= frame.address) & (places < frame.address + len(frame.data))).all()
    )
    return [section.address, base] if is_plain else []
