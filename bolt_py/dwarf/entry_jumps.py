"""Keeping breakpoints out of the jumps that overwrite old entries.

A debugger sets a breakpoint by writing a byte where a line, an inlined call or a label begins.
The old debug information puts some of those in what is now the middle of a jump, and the byte
would send the jump astray. Such addresses move to the jump's end, which is either an instruction
of the old body or a byte that never runs.
"""

from elftools.dwarf.die import DIE, AttributeValue

from bolt_py.arrays import Ints, between
from bolt_py.dwarf.contribution import Field
from bolt_py.dwarf.lines import LineTable, Sequence
from bolt_py.dwarf.sections import ADDR, INFO, LINE
from bolt_py.dwarf.unit import Range, Unit
from bolt_py.dwarf.writer import UnitWriter
from bolt_py.origin.new_code import JUMP_SIZE

FORM_SIZES = {f"DW_FORM_data{size}": size for size in (1, 2, 4, 8)} | {"DW_FORM_addr": 8}


class JumpGuard:
    """Edits the old unit. No field changes its size, so no DIE changes its offset."""

    def __init__(self, unit: Unit, writer: UnitWriter, jumps: Ints) -> None:
        self._unit = unit
        self._writer = writer
        self._edits = writer.output.edits
        self._jumps = jumps

    def guard_lines(self, table: LineTable) -> None:
        """Rows have no fixed size, so the unit is given a corrected copy of its table."""
        sequences = []
        for rows, end in table.sequences:
            if moves := self._moves([(rows[0].address, end)]):
                rows = [
                    row._replace(address=moves[row.address]) if row.address in moves else row
                    for row in rows
                ]
            sequences.append(Sequence(rows, end))
        if sequences != table.sequences:
            offset = self._writer.output.append(LINE, table.encode(sequences))
            place = self._unit.root.attributes["DW_AT_stmt_list"].offset
            self._edits.append(Field(INFO, place, 4, offset, LINE))

    def guard_scopes(self, function: DIE) -> None:
        moves = self._moves(self._unit.ranges(function))
        for die in self._unit.descendants(function) if moves else ():
            old = self._unit.ranges(die)
            new = [(moves.get(start, start), moves.get(end, end)) for start, end in old]
            if new != old and "DW_AT_ranges" in die.attributes:
                self._set_ranges(die.attributes["DW_AT_ranges"], new)
            elif new != old:
                (start, end), high = new[0], die.attributes["DW_AT_high_pc"]
                self._set(high, end if "addr" in high.form else end - start)
            for name in ("DW_AT_low_pc", "DW_AT_entry_pc"):
                value = die.attributes.get(name)
                if value and "addr" in value.form and value.value in moves:
                    self._set(value, moves[value.value])

    def _moves(self, ranges: list[Range]) -> dict[int, int]:
        """Where each address inside a jump goes. If the code ends with the jump: to its start."""
        return {
            address: jump + JUMP_SIZE if jump + JUMP_SIZE < end else jump
            for start, end in ranges
            for jump in between(self._jumps, start, end)
            for address in range(jump + 1, min(end, jump + JUMP_SIZE))
        }

    def _set(self, attribute: AttributeValue, value: int) -> None:
        if attribute.form in FORM_SIZES:
            self._edits.append(Field(INFO, attribute.offset, FORM_SIZES[attribute.form], value))
        elif attribute.form.startswith("DW_FORM_addrx"):
            table = self._unit.value(self._unit.root, "DW_AT_addr_base")
            self._edits.append(Field(ADDR, table + 8 * attribute.raw_value, 8, value))

    def _set_ranges(self, attribute: AttributeValue, ranges: list[Range]) -> None:
        section = self._writer.range_section
        offset = self._writer.add_ranges([r for r in ranges if r[0] < r[1]], base=min(ranges)[0])
        if attribute.form == "DW_FORM_rnglistx":
            table = self._unit.value(self._unit.root, "DW_AT_rnglists_base")
            slot = table + 4 * attribute.raw_value
            self._edits.append(Field(section, slot, 4, offset - table, section))
        else:
            self._edits.append(Field(INFO, attribute.offset, 4, offset, section))
