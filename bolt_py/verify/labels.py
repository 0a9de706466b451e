"""The evidence for moving a function and for editing its tables, derived again from the input.

A label here is an old instruction, other than an entry, that has a copy. No code may take one, and
data may list one only in a table that serves nothing but its own function's dispatch.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import product

import numpy as np

from bolt_py.arch.x86.operands import Register
from bolt_py.arrays import Bools, Ints, between, distinct, find, find_range, ints, joined, windows
from bolt_py.elf import address_map as maps
from bolt_py.elf.constants import PT_INTERP
from bolt_py.elf.relocations import read_static_relocations
from bolt_py.verify.flow import Flow
from bolt_py.verify.old_instructions import ENDS_FLOW, Instruction, OldInstructions
from bolt_py.verify.references import scan_leas, scan_numbers
from bolt_py.verify.subject import Subject, read_integers
from bolt_py.verify.table_uses import Table, follow_table
from bolt_py.verify.values import data_areas, relocation_targets
from bolt_py.workers import Workers

TABLE_WEIGHT = 2000  # As much work as so many bytes of code.
MAX_RUN = 1 << 12  # Entries that are read to find a table's cases.
NEARBY = 24  # Bytes from an address that code takes to its subtraction or comparison.
TAKES_NUMBER = ("and", "or", "test", "imul")
SUBTRACTS = (0x29, 0x2B)  # Opcodes.
ORDERS = re.compile(r"(j|set|cmov)[abgl]e?")
SHOWS_PC = ("sigaction", "backtrace", "_Unwind_Backtrace")


class _Labels:
    def __init__(self, flow: Flow, old: OldInstructions, words: Ints) -> None:
        self.subject, self.old, self.word_places = flow.subject, old, words
        subject, original = flow.subject, flow.subject.original
        self.entry_of: dict[int, int] = {part: entry for entry, part in subject.map.parts.tolist()}
        self.static = read_static_relocations(original, subject.functions.symbols)
        self.leas = scan_leas(original)
        self.places, self.targets, self.is_proven = self._read_words()
        is_fixed = not original.is_position_independent
        self.numbers = scan_numbers(original, distinct(*[old.copied, self.places] * is_fixed))
        self.starts = distinct(self.leas.target, self.numbers.target)

    def is_label(self, addresses: Ints) -> Bools:
        is_entry = find(self.subject.functions.starts, addresses) >= 0
        return (find(self.old.copied, addresses) >= 0) & ~is_entry

    def function_of(self, address: int) -> int:
        start = self.old.bounds(address)[0]
        return self.entry_of.get(start, start)

    def _read_words(self) -> tuple[Ints, Ints, Bools]:
        """The words of data that hold an address in code, by place."""
        original, functions = self.subject.original, self.subject.functions
        places, _, targets = relocation_targets(original, functions.dynamic_symbols)
        found = [(places, targets, np.ones(len(places), bool))]
        for area in () if original.is_position_independent else data_areas(original):
            skip = -area.address % 8
            aligned = slice(area.offset + skip, area.offset + area.size - 7, 8)
            values = windows(original.data, "<i8")[aligned]
            rows = np.flatnonzero((values >= functions.starts[0]) & (values <= functions.ends[-1]))
            at = area.address + skip + 8 * rows
            found.append((at, values[rows].astype(np.int64), find(self.static.absolute, at) >= 0))
        places, targets, proven = (np.concatenate(column) for column in zip(*found))
        rows = np.flatnonzero((targets >= functions.starts[0]) & (targets <= functions.ends[-1]))
        rows = rows[np.argsort(places[rows], kind="stable")]
        return places[rows], targets[rows], proven[rows]

    def user_of(self, field: int, target: int) -> Instruction | None:
        """The instruction, if the bytes at `field` really are its address of `target`."""
        here = self.old.holding(field)
        if here is None or here.target is not None or here.mnemonic in TAKES_NUMBER:
            return None
        numbers = [
            o if isinstance(o, int) else getattr(o, "offset", None) for o in here.operation.operands
        ]
        is_number = target in numbers and here.from_rip is None
        if self.static.present and not between(self.static.absolute, field, field + 1):
            is_number = False
        return here if is_number or (here.mnemonic == "lea" and here.from_rip == target) else None

    def takes(self, field: int, target: int) -> Instruction | None:
        """The same, if it is in a function and has the address itself as a value."""
        user = self.user_of(field, target)
        is_taken = user and (user.mnemonic == "lea" or target in user.operation.operands)
        return user if is_taken and _is_function(self.subject, field) else None


def check_labels(flow: Flow, old: OldInstructions, words: Ints, workers: Workers) -> None:
    """`words` has, for each patch, the address at which the program sees it."""
    found = _Labels(flow, old, words)
    _check_taken(found)
    _check_subtracted(found)
    _check_landings(found)
    _check_limits(found)
    runs = _find_distance_runs(found)
    tables = _find_tables(found, runs)
    edited = _group_edits(found)
    tables |= {table: (size, label) for table, (size, label, _) in edited.items()}
    by_function, others = defaultdict(list), defaultdict(list)
    for table, label in runs.tolist():  # A dispatch through one may lead to a use of another.
        others[found.function_of(label)].append((table, 4))
    for table, (size, label) in tables.items():
        by_function[found.function_of(label)].append((table, size))

    def check(functions: list[int]) -> None:
        for function in functions:
            own, holds = by_function[function], partial(_is_in, found, function)
            cases = cache(partial(_list_cases, found, {*own, *others[function]}))
            for table, size in own:
                length = edited[table][2] if table in edited else 0
                _check_table(found, Table(table, size, length, holds, cases), tables[table][1])

    weights = [TABLE_WEIGHT * len(own) for own in by_function.values()]
    list(workers.map("Checking tables", check, [*by_function], weights))


def _is_in(found: _Labels, function: int, address: int) -> bool:
    return found.function_of(address) == function


def _check_taken(found: _Labels) -> None:
    subject, symbols = found.subject, found.subject.functions.dynamic_symbols
    exported = symbols.values[symbols.has_address]
    subject.require(
        ~found.is_label(exported), exported, "an address inside a moved function is exported"
    )
    for mentions in (found.leas, found.numbers):
        rows = np.flatnonzero(found.is_label(mentions.target))
        for field, label in zip(mentions.field[rows].tolist(), mentions.target[rows].tolist()):
            if user := found.takes(field, label):
                problem = f"the instruction at {user.address:#x} takes a label of a moved function"
                raise subject.error_at(label, problem)


def _check_subtracted(found: _Labels) -> None:
    """Where a program counter can be had, it may be measured from a function's entry."""
    subject, symbols = found.subject, found.subject.functions.dynamic_symbols
    imported = np.flatnonzero(symbols.entries["section"] == 0).tolist()
    if not any(symbols.name(number) in SHOWS_PC for number in imported):
        return
    is_moved = find(found.old.copied, found.leas.target) >= 0
    fields, entries = found.leas.field[is_moved], found.leas.target[is_moved]
    following = [read_integers(subject.original, fields + 4 + at, "u1") for at in range(NEARBY)]
    rows = np.isin(following, SUBTRACTS).any(axis=0)
    for field, entry in zip(fields[rows].tolist(), entries[rows].tolist()):
        user = found.user_of(field, entry)
        if user and _is_function(subject, field) and _is_subtracted(found.old, user):
            problem = f"the instruction at {user.address:#x} measures from a moved function"
            raise subject.error_at(entry, problem)


def _is_subtracted(old: OldInstructions, lea: Instruction) -> bool:
    following = _while_held(old, lea)
    return any(i.mnemonic == "sub" and i.second == lea.first != i.first for i in following)


def _while_held(old: OldInstructions, user: Instruction) -> Iterator[Instruction]:
    """The next few instructions, as far as they find the address in its register."""
    here, holder = user, user.first
    while isinstance(holder, Register) and here.end < user.end + NEARBY:
        here = old.at(here.end)
        yield here
        if here.operation.writes >> holder.number & 1 or here.mnemonic in (*ENDS_FLOW, "call"):
            break


def _is_function(subject: Subject, address: int) -> bool:
    return bool(subject.functions.index.locate(ints([address]))[0] >= 0)


def _check_landings(found: _Labels) -> None:
    """No word of data, and no run of distances, leads into an entry jump."""
    subject, original = found.subject, found.subject.original
    lands = subject.inside_entry_patch(found.targets)
    subject.require(~lands, found.targets, "a word of data lands inside the entry patch")
    tables = _in_data(subject, distinct(found.leas.target))
    limits, places = np.append(tables[1:], 1 << 62), tables.copy()
    for _ in range(MAX_RUN):
        targets = tables + read_integers(original, places, "<i4")
        lands = subject.inside_entry_patch(targets)
        for table, target in zip(tables[lands].tolist(), targets[lands].tolist()):
            fields = found.leas.fields_between(table, table + 1)
            if any(found.user_of(field, table) for field in fields):
                problem = f"an entry of the table at {table:#x} lands inside the entry patch"
                raise subject.error_at(target, problem)
        goes_on = (subject.functions.locate(targets) >= 0) & (places + 8 <= limits)
        if not goes_on.any():
            break
        tables, limits, places = tables[goes_on], limits[goes_on], places[goes_on] + 4


def _check_limits(found: _Labels) -> None:
    """Every copy lies beyond the program's own bounds, and it may check a slot against them."""
    subject, original = found.subject, found.subject.original
    slots = subject.map.patches[subject.map.evidence == maps.Evidence.VTABLE, 1]
    if not len(slots):
        return
    limits = distinct(ints([original.code_areas[-1].end]), original.image_ends)
    held = [relocation_targets(original, subject.functions.dynamic_symbols)[2]]
    mentions = [found.leas]
    if not original.is_position_independent:
        held.append(read_integers(original, _in_data(subject, found.static.absolute, 8), "<i8"))
        mentions.append(scan_numbers(original, distinct(limits, original.data_ends)))

    def takers(addresses: Ints) -> Iterator[Instruction]:
        for each, address in product(mentions, addresses.tolist()):
            fields = each.fields_between(address, address + 1)
            yield from filter(None, (found.takes(field, address) for field in fields))

    problem = "a slot of a vtable is redirected, but the program"
    if np.isin(joined(held), limits).any() or any(takers(limits)):
        raise subject.error_at(int(slots[0]), f"{problem} uses `etext` or `end`")
    if any(_is_ordered(found.old, user) for user in takers(original.data_ends)):
        raise subject.error_at(int(slots[0]), f"{problem} orders a value against `edata`")


def _is_ordered(old: OldInstructions, user: Instruction) -> bool:
    tests = [user]
    if user.mnemonic in ("lea", "mov"):
        following = (i for i in _while_held(old, user) if not isinstance(i.second, int))
        tests = [i for i in following if user.first in i.operation.operands]
    return any(i.mnemonic == "cmp" and ORDERS.fullmatch(old.at(i.end).mnemonic) for i in tests)


def _in_data(subject: Subject, addresses: Ints, size: int = 4) -> Ints:
    areas = data_areas(subject.original)
    starts, ends = ints([a.address for a in areas]), ints([a.end for a in areas])
    is_word = (find_range(starts, ends - size + 1, addresses) >= 0) & (addresses % size == 0)
    return np.asarray(addresses[is_word])


def _find_distance_runs(found: _Labels) -> Ints:
    """Rows of an address that code takes and where its first distance leads, like its second."""
    subject = found.subject
    bases = _in_data(subject, distinct(found.leas.target))
    firsts = bases + read_integers(subject.original, bases, "<i4")
    seconds = bases + read_integers(subject.original, bases + 4, "<i4")
    tiles = subject.functions.locate(firsts)
    is_run = (tiles >= 0) & (tiles == subject.functions.locate(seconds))
    is_run &= find(found.places, bases) < 0
    return np.column_stack([bases[is_run], firsts[is_run]])


def _find_tables(found: _Labels, runs: Ints) -> dict[int, tuple[int, int]]:
    """By its address, the entry size and one label of each run that lists any."""
    subject = found.subject
    tables = {table: (4, label) for table, label in runs[found.is_label(runs[:, 1])].tolist()}
    is_start = find(found.starts, found.places) >= 0
    is_first = is_start | (np.diff(found.places, prepend=0) != 8)
    heads = np.maximum.accumulate(np.arange(len(is_first)) * is_first)
    is_address = found.is_proven | (is_start[heads] & (not found.static.present))
    rows = np.flatnonzero(found.is_label(found.targets) & is_address)
    problem = "data lists an address inside a moved function"
    subject.require(is_start[heads[rows]], found.targets[rows], problem)
    for table, label in zip(found.places[heads[rows]].tolist(), found.targets[rows].tolist()):
        tables.setdefault(table, (8, label))
    return tables


def _group_edits(found: _Labels) -> dict[int, tuple[int, int, int]]:
    """For each edited table: its entry size, a label, and how many entries a check must show."""
    subject, evidence = found.subject, found.subject.map.evidence
    kinds, addresses, bases = subject.map.patches.T
    is_wide = kinds == maps.POINTER
    is_word = (kinds == maps.TABLE_ENTRY) | (is_wide & (evidence != maps.Evidence.VTABLE))
    numbers, rest = np.divmod(found.word_places - bases, np.where(is_wide, 8, 4))
    rows, firsts = find(found.places, found.word_places), find(found.places, bases)
    is_relocated = (evidence == maps.Evidence.RELOCATION) & is_wide & (firsts >= 0)
    is_relocated &= np.append(found.is_proven, False)[rows] & (rows - firsts == numbers)
    sound = (numbers >= 0) & (rest == 0) & (is_relocated | (evidence == maps.Evidence.BOUNDS_CHECK))
    subject.require(
        sound | ~is_word, addresses, "nothing shows that the edited word is a table's entry"
    )
    words = (read_integers(subject.original, addresses, form) for form in ("<i8", "<i4"))
    labels = np.where(is_wide, *words) + bases * ~is_wide
    rows = np.column_stack([bases, 4 + 4 * is_wide, labels, (numbers + 1) * ~is_relocated])[is_word]
    rows = rows[np.argsort(rows[:, 3], kind="stable")]
    return {table: (size, label, length) for table, size, label, length in rows.tolist()}


def _read_run(found: _Labels, table: int, size: int) -> list[int]:
    """The targets, as far as they lie in code and no other address is used."""
    following = int(found.starts.searchsorted(table, side="right"))
    end = min(table + size * MAX_RUN, *found.starts[following : following + 1].tolist(), 1 << 62)
    if size == 8:
        targets = found.targets[slice(*found.places.searchsorted((table, end)))]
    else:
        targets = table + read_integers(found.subject.original, np.arange(table, end - 3, 4), "<i4")
    functions = found.subject.functions
    inside = (targets >= functions.starts[0]) & (targets <= functions.ends[-1])
    listed: list[int] = targets[: np.argmin(np.append(inside, False))].tolist()
    return listed


def _list_cases(found: _Labels, tables: set[tuple[int, int]]) -> list[int]:
    return sorted({target for table, size in tables for target in _read_run(found, table, size)})


def _check_table(found: _Labels, table: Table, label: int) -> None:
    subject, length = found.subject, table.edited
    where = f"the table at {table.address:#x}"
    bound = leak = foreign = 0
    is_dispatched = False
    for mentions in (found.leas, found.numbers):
        for field in mentions.fields_between(table.address, table.address + 1):
            if not (user := found.user_of(field, table.address)):
                continue
            if table.holds(field):
                uses = follow_table(found.old, table, user)
                leak = leak or uses.leak or (0 if uses.is_dispatched else uses.stray)
                bound = max(bound, uses.bound)
                is_dispatched |= uses.is_dispatched
            elif _is_function(subject, field):
                foreign = user.address
    if (leak or foreign) and (is_dispatched or not _may_be_numbers(found, table)):
        problem = f"the instruction at {leak or foreign:#x} uses {where} for more than its dispatch"
        raise subject.error_at(label, problem)
    if bound < length:
        raise subject.error_at(label, f"no bounds check shows that {where} has {length} entries")


def _may_be_numbers(found: _Labels, table: Table) -> bool:
    """For words that no jump uses: one alone, or distances in a program that handles no traps."""
    original, run = found.subject.original, _read_run(found, table.address, table.entry_size)
    (row,) = find(found.places, ints([table.address]))
    if row >= 0 and found.is_proven[row]:
        return False
    imports = found.subject.functions.dynamic_symbols.strings
    if table.entry_size == 4 and original.segment(PT_INTERP) and b"sigaction\0" not in imports:
        return True
    return len(run) < 2 or not table.holds(run[1]) or not found.old.is_instruction(run[1])
