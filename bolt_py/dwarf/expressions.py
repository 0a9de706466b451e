"""Carrying a DWARF expression over to another unit and to other code addresses.

Registers and frames are the same in moved code, so most expressions stay as they are. The others
are adapted or given up: a variable with no location is unavailable, never wrong.
"""

from collections.abc import Callable

from elftools.dwarf.dwarf_expr import DW_OP_name2opcode, DWARFExprOp, DWARFExprParser

from bolt_py.dwarf.unit import Unit
from bolt_py.elf.reader import Reader


def _opcodes(names: str) -> frozenset[int]:
    known = (f"DW_OP_{prefix}{name}" for name in names.split() for prefix in ("", "GNU_"))
    return frozenset(DW_OP_name2opcode[name] for name in known if name in DW_OP_name2opcode)


ENTRY_VALUE = _opcodes("entry_value")
# These name a base type by its offset in the unit, as their first or their second operand.
TYPE_FIRST = _opcodes("const_type convert reinterpret")
TYPE_AFTER_REGISTER = _opcodes("regval_type")
TYPE_AFTER_SIZE = _opcodes("deref_type xderef_type")
TYPED = TYPE_FIRST | TYPE_AFTER_REGISTER | TYPE_AFTER_SIZE
# These name other DIEs of the old unit, or read %rip.
IMMOVABLE = _opcodes("call2 call4 parameter_ref reg16 breg16")
NOTABLE = ENTRY_VALUE | TYPED | IMMOVABLE


class ExpressionMover:
    def __init__(self, unit: Unit, copy_type: Callable[[int], int]) -> None:
        """`copy_type` takes a base type's offset in the old unit, and gives that in the new."""
        self._parser = DWARFExprParser(unit.header.structs)
        self._copy_type = copy_type
        self._known: dict[tuple[bytes, bool], bytes | None] = {}

    def move(self, expression: bytes, entry_values: bool) -> bytes | None:
        if NOTABLE.isdisjoint(expression):
            return expression
        key = expression, entry_values
        if key not in self._known:
            moved = bytearray(expression)
            try:
                operations = self._parser.parse_expr(list(expression))
            except KeyError:  # An unknown operation hides what follows it.
                return None
            adapted = self._adapt(moved, 0, operations, entry_values)
            self._known[key] = bytes(moved) if adapted else None
        return self._known[key]

    def _adapt(
        self, expression: bytearray, start: int, operations: list[DWARFExprOp], entry_values: bool
    ) -> bool:
        """Operands keep their sizes, because branches and nested expressions count bytes."""
        for operation in operations:
            operands = Reader.over("an expression", bytes(expression))
            operands.skip(start + operation.offset + 1, "an operation")
            if operation.op in IMMOVABLE:
                return False
            if operation.op in ENTRY_VALUE:
                operands.uleb("a size")
                inner = operation.args[0]
                if not (entry_values and self._adapt(expression, operands.offset, inner, True)):
                    return False
            elif operation.op in TYPED:
                if operation.op in TYPE_AFTER_REGISTER:
                    operands.uleb("a register")
                operands.skip(operation.op in TYPE_AFTER_SIZE, "a size")
                first, old = operands.offset, operands.uleb("a type")
                new = old and self._copy_type(old)
                for at in range(first, operands.offset):
                    expression[at] = expression[at] & 0x80 | new & 0x7F
                    new >>= 7
                if new:
                    return False
        return True
