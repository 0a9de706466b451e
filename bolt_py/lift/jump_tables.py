"""A function's tables of labels, and where its indirect jumps lead.

A table is first recognized by its content: a run of entries, from an address that the function
uses up to the next object, that name code. `tracing` then finds which jumps use it, and whether
anything else does. The run may be longer or shorter than the table; no edit relies on it alone.
"""

from bisect import bisect_right

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.ir.function import Function, IndirectJump, Table
from bolt_py.lift.program import Program
from bolt_py.lift.tracing import is_computed, trace_tables

MAX_ENTRIES = 1 << 20


def resolve_jumps(program: Program, function: Function, rows: list[int]) -> None:
    """Fill in the function's tables, and its jumps, which are the instructions at `rows`."""
    function.jumps = {function.addresses[row]: IndirectJump() for row in rows}
    for address, users in sorted(_used_addresses(program, function).items()):
        table = _read_pointers(program, address) or _read_distances(program, function, address)
        if table and any(map(function.is_label, table.targets)):
            table.exits = _find_exits(program, function, table)
            while table.entry_size == 8 and not function.is_label(table.targets[-1]):
                table.targets.pop()  # Constants that point at functions may follow.
            function.tables.append(table)
            table.users = users
    _add_inner_users(program, function)
    trace_tables(program, function)
    for row in rows:
        jump = function.jumps[function.addresses[row]]
        jump.unresolved = not jump.targets and is_computed(function, row)


def _find_exits(program: Program, function: Function, table: Table) -> list[int]:
    """A run of distances goes on by chance, so there only an entry that takes flags counts."""
    foreign = {at for at in table.targets if not function.contains(at) and program.regions.at(at)}
    return sorted(foreign if table.entry_size == 8 else foreign & program.flag_passers)


def _used_addresses(program: Program, function: Function) -> dict[int, list[int]]:
    """Addresses outside the function, each with the instructions that produce it or index it."""
    found: dict[int, list[int]] = {}
    for row in function.operands:
        if function.opcodes[row] == x86.LEA:
            found.setdefault(function.targets[row], []).append(row)
    absolute = program.survey.absolute
    for part in function.parts if len(absolute.end) else ():
        own = slice(*absolute.end.searchsorted((part.start, part.end), side="right"))
        for end, target in zip(absolute.end[own].tolist(), absolute.target[own].tolist()):
            found.setdefault(target, []).append(function.row_before(end))
    code_start, code_end = program.regions.all[0].start, program.regions.all[-1].end
    return {at: rows for at, rows in found.items() if not code_start <= at < code_end}


def _add_inner_users(program: Program, function: Function) -> None:
    """A constant index is folded into the address."""
    starts = [table.address for table in function.tables]
    jumps = map(function.positions.__getitem__, function.jumps)
    for row in (*function.operands, *jumps) if starts else ():
        table = function.tables[bisect_right(starts, function.targets[row]) - 1]
        if table.address <= function.targets[row] < table.end and function.opcodes[row] != x86.LEA:
            table.users.append(row)


def _room(program: Program, address: int, entry_size: int) -> int:
    objects = program.labels.objects.data
    following = bisect_right(objects, address)
    size = objects[following] - address if 0 < following < len(objects) else 0
    return min(size // entry_size, MAX_ENTRIES)


def _read_pointers(program: Program, address: int) -> Table | None:
    words = program.words_by_place
    first = bisect_right(words.place.data, address) - 1
    if first < 0 or words.place.data[first] != address:
        return None
    places = words.place[first : first + _room(program, address, 8)]
    count = int(np.argmin(np.append(places == address + 8 * np.arange(len(places)), False)))
    return Table(address, 8, words.target[first : first + count].tolist())


def _read_distances(program: Program, function: Function, address: int) -> Table | None:
    binary, regions = program.binary, program.regions
    first = address + int.from_bytes(binary.read(address, 4), "little", signed=True)
    if not regions.all[0].start <= first <= regions.all[-1].end:
        return None
    ends, targets = {part.end for part in function.parts}, []
    content = binary.read(address, 4 * _room(program, address, 4))
    for distance in memoryview(content).cast("i"):
        target = address + distance
        is_own = target in function.positions or target in ends
        if not is_own and (function.contains(target) or not regions.at(target)):
            break
        targets.append(target)
    return Table(address, 4, targets)
