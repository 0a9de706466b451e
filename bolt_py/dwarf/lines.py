"""Line tables: reading a unit's rows, and writing other rows under the same header."""

import io
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any, NamedTuple

from elftools.dwarf.lineprogram import LineProgram

from bolt_py.dwarf.inventory import is_live
from bolt_py.dwarf.sections import LINE, read_length
from bolt_py.dwarf.unit import Unit
from bolt_py.elf.pointers import sleb, uleb
from bolt_py.errors import BadInputError

PARAMETERS = struct.Struct("<BbBB")
COPY, ADVANCE_PC, ADVANCE_LINE, SET_FILE, SET_COLUMN, NEGATE_STMT = (
    bytes([opcode]) for opcode in range(1, 7)
)
SET_PROLOGUE_END, SET_EPILOGUE_BEGIN = b"\x0a", b"\x0b"
END_SEQUENCE, SET_ADDRESS, SET_DISCRIMINATOR = b"\1", b"\2", b"\4"  # Extended opcodes.


class Row(NamedTuple):
    address: int
    file: int = 1
    line: int = 1
    column: int = 0
    discriminator: int = 0
    is_stmt: bool = False  # A debugger may put a breakpoint here.
    prologue_end: bool = False
    epilogue_begin: bool = False


class Sequence(NamedTuple):
    rows: list[Row]
    end: int


class LineTable:
    def __init__(self, unit: Unit) -> None:
        offset = unit.value(unit.root, "DW_AT_stmt_list")
        if offset is None:
            raise BadInputError("it has no line table")
        reader = unit.sections.reader(LINE, offset, "a line table")
        length, width = read_length(reader, "a line table's length")
        reader = reader.sub(length, "a line table")
        start, version = reader.offset, reader.integer(2, "a line table's version")
        if not 2 <= version <= 5:
            raise reader.error(f"a line table of version {version}")
        reader.skip(2 if version == 5 else 0, "the address size")
        header = reader.sub(reader.integer(width, "the header's length"), "the header")
        if header.take(2 if version >= 4 else 1, "the instruction size").strip(b"\1"):
            raise header.error("a line table for instructions of another size")
        stmt, self._line_base, self._line_range, self._opcode_base = header.unpack(
            PARAMETERS, "the header"
        )
        self._default_is_stmt = bool(stmt)
        self._header = reader.data[start : header.end]  # It holds the file names.
        self.sequences = self._decode(unit, reader.offset, reader.end)
        live = [each for each in self.sequences if is_live(unit.sections, each.rows[0].address)]
        by_start = {each.rows[0].address: each for each in reversed(live)}  # The first wins.
        self._starts = sorted(by_start)
        self._live = [by_start[start] for start in self._starts]
        self._addresses = [[row.address for row in each.rows] for each in self._live]

    def _decode(self, unit: Unit, start: int, end: int) -> list[Sequence]:
        header: Any = {
            "default_is_stmt": self._default_is_stmt,
            "line_base": self._line_base,
            "line_range": self._line_range,
            "opcode_base": self._opcode_base,
            "minimum_instruction_length": 1,
            "maximum_operations_per_instruction": 1,
        }
        stream = io.BytesIO(unit.sections[LINE])
        sequences, rows = [], list[Row]()
        for entry in LineProgram(header, stream, unit.header.structs, start, end).get_entries():
            if (state := entry.state) is None:
                continue
            if not state.end_sequence:
                place = state.address, state.file, state.line, state.column, state.discriminator
                flags = bool(state.is_stmt), state.prologue_end, state.epilogue_begin
                rows.append(Row(*place, *flags))
            elif rows:
                sequences.append(Sequence(rows, state.address))
                rows = []
        return sequences

    def row_at(self, address: int) -> Row | None:
        """The row that describes the byte at `address`: the last that is not above it."""
        index = self._sequence_at(address)
        if index < 0:
            return None
        return self._live[index].rows[bisect_right(self._addresses[index], address) - 1]

    def named_row_before(self, address: int) -> Row | None:
        """The last row below `address` whose line is not 0."""
        index = self._sequence_at(address)
        if index >= 0:
            rows = self._live[index].rows
            for position in reversed(range(bisect_left(self._addresses[index], address))):
                if rows[position].line:
                    return rows[position]
        return None

    def rows_in(self, start: int, end: int) -> list[Row]:
        found = []
        first = max(0, bisect_right(self._starts, start) - 1)
        for index in range(first, bisect_left(self._starts, end)):
            addresses, sequence = self._addresses[index], self._live[index]
            low, high = (bisect_left(addresses, at) for at in (start, min(end, sequence.end)))
            found += sequence.rows[low:high]
        return found

    def _sequence_at(self, address: int) -> int:
        index = bisect_right(self._starts, address) - 1
        return index if index >= 0 and address < self._live[index].end else -1

    def encode(self, sequences: Iterable[Sequence]) -> bytes:
        """A table in the 32-bit format whose files have the same numbers as in this one."""
        body = self._header + b"".join(map(self._encode_sequence, sequences))
        return len(body).to_bytes(4, "little") + body

    def _encode_sequence(self, sequence: Sequence) -> bytes:
        # The first file is always stated: GNU addr2line 2.40 has the wrong default for DWARF 5.
        last = Row(sequence.rows[0].address, file=-1, is_stmt=self._default_is_stmt)
        program = bytearray(_extended(SET_ADDRESS + last.address.to_bytes(8, "little")))
        for row in sequence.rows:
            if row.file != last.file:
                program += SET_FILE + uleb(row.file)
            if row.column != last.column:
                program += SET_COLUMN + uleb(row.column)
            if row.discriminator:
                program += _extended(SET_DISCRIMINATOR + uleb(row.discriminator))
            if row.is_stmt != last.is_stmt:
                program += NEGATE_STMT
            if row.prologue_end:
                program += SET_PROLOGUE_END
            if row.epilogue_begin:
                program += SET_EPILOGUE_BEGIN
            program += self._advance(row.address - last.address, row.line - last.line)
            last = row
        program += ADVANCE_PC + uleb(sequence.end - last.address)
        return bytes(program + _extended(END_SEQUENCE))

    def _advance(self, distance: int, lines: int) -> bytes:
        """Opcodes that add a row; one special opcode where that is enough."""
        if distance < 0:
            raise BadInputError("its line table runs backwards")
        program = b""
        if not 0 <= lines - self._line_base < self._line_range:
            program, lines = ADVANCE_LINE + sleb(lines), 0
        special = lines - self._line_base + self._line_range * distance + self._opcode_base
        if special <= 255 and 0 <= lines - self._line_base < self._line_range:
            return program + bytes([special])
        if lines:
            program += ADVANCE_LINE + sleb(lines)
        return program + ADVANCE_PC + uleb(distance) + COPY


def _extended(operation: bytes) -> bytes:
    return b"\0" + uleb(len(operation)) + operation
