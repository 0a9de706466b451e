"""Code whose place the program learns at run time: by a return address, or in a signal handler."""

from collections.abc import Iterator

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, ints, joined
from bolt_py.elf.constants import PT_INTERP
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.program import Program
from bolt_py.lift.survey import CALLED, TAKEN
from bolt_py.lift.traits import Trait
from bolt_py.safety.ranges import Range

HANDLER_DEPTH = 2  # Calls from a signal handler to the code that looks the program counter up.
INSTALLERS = ("sigaction", "__sigaction", "sigaction@PLT")


def find_return_users(program: Program) -> Ints:
    """The entries from which a callee comes to touch its return address. Sorted."""
    regions, survey = program.regions, program.survey
    rows = survey.relative[find(survey.tail_calls, survey.relative.end) >= 0]
    sources, targets = regions.locate(rows.end - 1), regions.locate(rows.target)
    is_entry = np.append(program.parents == np.arange(len(program.parents)), False)
    sees = survey.has(Trait.SEES_RETURN) & is_entry
    for index in np.flatnonzero(sees).tolist():
        if stub := regions.addresses.get(f"{regions.all[index].name}@PLT"):
            sees[regions.index_at(stub)] = True
    while len(added := sources[sees[targets] & ~sees[sources] & is_entry[sources]]):
        sees[added] = True
    return np.asarray(regions.starts[sees[:-1]])


def callers_of_return_users(program: Program) -> Iterator[Range]:
    """Such a callee may read what follows the call, return past it, or look the address up."""
    rows = program.survey.relative
    users = find_return_users(program)
    for end in rows.end[(rows.use == CALLED) & (find(users, rows.target) >= 0)].tolist():
        yield end - 1, end, Pin(Reason.RETURN_ADDRESS_USED, end)


def has_pointer_to_return_changer(program: Program) -> bool:
    """Any indirect call may then return somewhere other than the next instruction."""
    survey = program.survey
    is_entry = program.parents == np.arange(len(program.parents))
    changes = (survey.has(Trait.CHANGES_RETURN) & survey.has(Trait.BALANCED))[:-1] & is_entry
    return bool(np.isin(program.regions.starts[changes], _held_entries(program)).any())


def may_handle_traps(program: Program) -> bool:
    """Only a dynamic executable shows by its imports that it does not."""
    symbols = program.dynamic_symbols
    return not program.binary.segment(PT_INTERP) or b"sigaction\0" in symbols.strings


def find_trap_handlers(program: Program) -> Bools:
    """For each region, whether it is part of a signal handler that reads the program counter."""
    regions, survey = program.regions, program.survey
    calls = survey.relative[survey.relative.use < TAKEN]
    callers, callees = regions.locate(calls.end - 1), regions.locate(calls.target)
    installers = ints([regions.addresses.get(name, -1) for name in INSTALLERS])
    is_static = len(program.dynamic_symbols.entries) <= 1
    offered = _held_entries(program) if is_static and installers.max() < 0 else ints([])
    installing = callers[np.isin(calls.target, installers)]
    for rows in (survey.relative, survey.absolute):
        rows = rows[rows.use == TAKEN]
        offered = joined([offered, rows.target[np.isin(regions.locate(rows.end - 1), installing)]])
    found = np.zeros(len(regions.all) + 1, bool)
    found[find(regions.starts, offered)] = True
    found &= survey.has(Trait.NAMES_PC_FIELD)
    for _ in range(HANDLER_DEPTH):
        found[callees[found[callers]]] = True
        found[-1] = False
    return found


def entries_that_handlers_take(program: Program, handlers: Bools) -> Iterator[Range]:
    """A function's own address may be a label too, if a handler can compare it with a trap's."""
    regions = program.regions
    for rows in (program.survey.relative, program.survey.absolute):
        rows = rows[(rows.use == TAKEN) & handlers[regions.locate(rows.end - 1)]]
        for target in rows.target[find(regions.starts, rows.target) >= 0].tolist():
            yield target, target + 1, Pin(Reason.SEEN_BY_HANDLER, target)


def _held_entries(program: Program) -> Ints:
    return distinct(program.taken_addresses, program.pointers.held)
