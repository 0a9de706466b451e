"""Code whose place the program learns, or changes, through a return address."""

from collections.abc import Iterator

import numpy as np

from bolt_py.arrays import Bools, Ints, find, joined
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.program import Program
from bolt_py.lift.survey import CALLED, TAKEN
from bolt_py.lift.traits import Trait
from bolt_py.safety.ranges import Range

WALKER_DEPTH = 2  # Calls from a function to one that may replace its return address.


def find_return_users(program: Program) -> Ints:
    """The entries from which a callee comes to touch its return address. Sorted."""
    regions, survey = program.regions, program.survey
    rows = survey.relative[find(survey.tail_calls, survey.relative.end) >= 0]
    targets = regions.locate(rows.target)
    sees, sources = survey.has(Trait.SEES_RETURN), program.owners_of(rows.end - 1)
    sees[program.parents[sees[:-1]]] = True
    for index in np.flatnonzero(sees).tolist():
        if stub := regions.addresses.get(f"{regions.all[index].name}@PLT"):
            sees[regions.index_at(stub)] = True
    while len(added := sources[sees[targets] & ~sees[sources]]):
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
    return bool(
        np.isin(
            program.regions.starts[changes],
            joined([program.taken_addresses, program.pointers.held]),
        ).any()
    )


def find_walked_frames(program: Program) -> Bools:
    """For each region, whether a callee follows the frame pointers up to its return address."""
    calls = program.survey.relative[program.survey.relative.use < TAKEN]
    callers, callees = program.owners_of(calls.end - 1), program.regions.locate(calls.target)
    found = program.survey.has(Trait.WALKS_FRAMES)
    for _ in range(WALKER_DEPTH):
        found[callers[found[callees]]] = True
    return found
