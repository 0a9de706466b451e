"""The source position of each instruction of a function, with the calls it was inlined through."""

from typing import NamedTuple

import numpy as np
from elftools.dwarf.die import DIE

from bolt_py.arch.x86.decode import decode
from bolt_py.arrays import Ints, between
from bolt_py.dwarf.inventory import is_live
from bolt_py.dwarf.lines import LineTable
from bolt_py.dwarf.unit import Range, Unit
from bolt_py.elf.headers import text


class Frame(NamedTuple):
    function: str  # The linkage name, if it has one.
    line_offset: int  # From the line on which the function is declared. May be negative.
    discriminator: int


Stack = tuple[Frame, ...]  # The outermost frame first.


class SourceFunction(NamedTuple):
    name: str
    entry: int
    addresses: Ints  # Of its instructions, in order.
    sizes: Ints
    stacks: list[Stack]
    producer: str  # The compiler of its unit.


class _Scope(NamedTuple):
    callers: Stack
    function: str
    first_line: int

    def stack(self, line: int, discriminator: int) -> Stack:
        return (*self.callers, Frame(self.function, line - self.first_line, discriminator))


def map_functions(unit: Unit, addresses: Ints) -> list[SourceFunction]:
    """The unit's functions that hold any of the sorted `addresses`."""
    table, found = LineTable(unit), dict[int, SourceFunction]()
    for die in unit.functions():
        ranges = [each for each in unit.ranges(die) if is_live(unit.sections, each[0])]
        if any(between(addresses, *each) for each in ranges) and ranges[0][0] not in found:
            scope = _open_scope(unit, die, ())
            if scope.function:
                found[ranges[0][0]] = _map_function(unit, table, die, scope, ranges)
    return list(found.values())


def _open_scope(unit: Unit, die: DIE, callers: Stack) -> _Scope:
    name = unit.inherited(die, "DW_AT_linkage_name", "DW_AT_MIPS_linkage_name")
    name = name or unit.inherited(die, "DW_AT_name") or b""
    return _Scope(callers, text(name), unit.inherited(die, "DW_AT_decl_line") or 0)


def _map_function(
    unit: Unit, table: LineTable, function: DIE, outermost: _Scope, ranges: list[Range]
) -> SourceFunction:
    binary = unit.sections.binary
    code = decode([(start, binary.read(start, end - start)) for start, end in sorted(ranges)])[0]
    scopes, owners = [outermost], np.zeros(len(code.address), np.int64)

    def visit(parent: DIE, scope: _Scope) -> None:
        for die in unit.children(parent):
            if die.tag == "DW_TAG_lexical_block":
                visit(die, scope)
            elif die.tag == "DW_TAG_inlined_subroutine":
                line = unit.value(die, "DW_AT_call_line") or 0
                callers = scope.stack(line, unit.value(die, "DW_AT_GNU_discriminator") or 0)
                inner = _open_scope(unit, die, callers)
                if inner.function:
                    for bounds in unit.ranges(die):
                        owners[slice(*code.address.searchsorted(bounds))] = len(scopes)
                    scopes.append(inner)
                    visit(die, inner)

    visit(function, outermost)
    stacks, shared = [], dict[Stack, Stack]()
    for address, owner in zip(code.address.tolist(), owners.tolist()):
        row = table.row_at(address)
        stack = scopes[owner].stack(*((row.line, row.discriminator) if row else (0, 0)))
        stacks.append(shared.setdefault(stack, stack))
    producer = text(unit.value(unit.root, "DW_AT_producer") or b"")
    return SourceFunction(
        outermost.function, ranges[0][0], code.address, code.size, stacks, producer
    )
