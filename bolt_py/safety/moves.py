"""Whether a function may move: no address inside it may be used for anything but a jump."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import between
from bolt_py.elf.pointers import OMIT
from bolt_py.ir.function import Function, Table
from bolt_py.ir.reasons import Doubt, Pin, Reason
from bolt_py.lift.cfg import lift_functions
from bolt_py.safety.permits import Permits

MAX_MEMBERS_BEFORE = 64  # Bytes, where no symbol shows the structure.
# The no-ops of -fpatchable-function-entry and -mnop-mcount, and XRay's jump over its own.
PATCH_ROOM = re.compile(
    rb"(?:\xf3\x0f\x1e\xfa)?(?:\x90{5}|\x0f\x1f\x44\0[\0\x08]|\xeb\x09\x66\x0f\x1f)"
)


def lift_movable(
    permits: Permits, indices: list[int], seen_targets: Mapping[int, Iterable[int]] | None = None
) -> Iterator[tuple[int, Function | Pin]]:
    """Each function, or why it stays."""
    for index, function in lift_functions(permits.program, indices, seen_targets):
        if isinstance(function, Doubt):
            yield index, function.pin
        else:
            yield index, find_pin(permits, function) or function


def find_pin(permits: Permits, function: Function) -> Pin | None:
    for rule in RULES:
        if pin := rule(permits, function):
            return pin
    return None


def lies_in_pinned_range(permits: Permits, function: Function) -> Pin | None:
    """The whole program shows that it depends on the place of this code."""
    indices = (function.index, *permits.program.cold_parts.get(function.index, ()))
    return next((permits.pins[index] for index in indices if index in permits.pins), None)


def has_open_end(permits: Permits, function: Function) -> Pin | None:
    """Without an FDE, only its last instruction shows that the bytes are all code."""
    ends_well = function.kinds[-1] > x86.NOP or function.code.endswith(x86.UD2)
    return None if function.unwind or ends_well else Pin(Reason.OPEN_END)


def is_patched_at_run_time(permits: Permits, function: Function) -> Pin | None:
    """A tracer that writes into the old body would miss the copy."""
    program = permits.program
    if program.fixed_probes and any(map(function.contains, program.probe_sites)):
        return Pin(Reason.FIXED_PROBE)
    return Pin(Reason.PATCH_ROOM) if PATCH_ROOM.match(function.code) else None


def makes_its_address_a_value(permits: Permits, function: Function) -> Pin | None:
    """A call of its own inside leaves that address on the stack, and so may a skipping callee."""
    for row in function.calls:
        if function.kinds[row] == x86.INDIRECT_CALL:
            if permits.has_skipping_pointer:
                return Pin(Reason.RETURN_ADDRESS_USED, function.addresses[row])
        elif function.targets[row] != function.start and function.contains(function.targets[row]):
            return Pin(Reason.YIELDS_ADDRESS, function.addresses[row])
    return None


def has_private_lsda(permits: Permits, function: Function) -> Pin | None:
    """Any bytes may read as an LSDA without call sites, and hold offsets that a copy lacks.

    Compilers write an action only for a type, so without one it may mean anything.
    """
    for fde in (part.fde for part in function.parts if part.fde):
        is_handled = fde.lsda or fde.cie.personality
        if is_handled and fde.cie.personality not in permits.proven_personalities:
            return Pin(Reason.PRIVATE_LSDA, fde.lsda)
    unwind = function.unwind
    if unwind and unwind.types.encoding == OMIT and any(site.filters for site in unwind.sites):
        return Pin(Reason.PRIVATE_LSDA)
    return None


def code_takes_a_label(permits: Permits, function: Function) -> Pin | None:
    """A label that code holds may be compared with a program counter, or read as data."""
    for start, end in _insides(permits, function):
        for _, target in permits.taken.between(start, end):
            if function.is_label(target):
                return Pin(Reason.LABEL_TAKEN, target)
        for target in between(permits.exports, start, end):
            return Pin(Reason.LABEL_EXPORTED, target)
    for row in function.operands:
        if function.opcodes[row] != x86.LEA and function.contains(target := function.targets[row]):
            return Pin(Reason.DATA_IN_CODE, target)
    return None


def table_escapes(permits: Permits, function: Function) -> Pin | None:
    """So may the labels in its tables, unless nothing but its own dispatch gets at them."""
    references = permits.program.labels.references
    for table in function.tables:
        if _is_number(permits, table):
            continue
        if table.leak:
            return Pin(Reason.TABLE_ESCAPES, table.leak)
        own = {function.addresses[row] + function.sizes[row] - 1 for row in table.users}
        for source, _ in references.between(_enclosing_start(permits, function, table), table.end):
            if source not in own:
                return Pin(Reason.TABLE_ESCAPES, source or table.address)
    return None


def data_lists_a_label(permits: Permits, function: Function) -> Pin | None:
    """A label that data lists outside those tables is there to be looked up."""
    starts = [table.address for table in function.tables]
    for start, end in _insides(permits, function):
        for place, target in permits.listed.between(start, end):
            index = bisect_right(starts, place) - 1
            if function.is_label(target) and (index < 0 or place >= function.tables[index].end):
                return Pin(Reason.LABEL_LISTED, target)
    return None


def data_lists_a_return_address(permits: Permits, function: Function) -> Pin | None:
    """A garbage collector finds a frame's layout by it, as OCaml's does, in rows of any size."""
    holders = permits.program.pointers.held, permits.program.labels.distances.target
    insides = _insides(permits, function)
    inside = {at for held in holders for start, end in insides for at in between(held, start, end)}
    inside.difference_update(*(table.targets for table in function.tables))
    for row in function.calls if inside else ():
        if (address := function.addresses[row] + function.sizes[row]) in inside:
            return Pin(Reason.LABEL_LISTED, address)
    return None


RULES = (
    lies_in_pinned_range,
    has_open_end,
    is_patched_at_run_time,
    makes_its_address_a_value,
    has_private_lsda,
    code_takes_a_label,
    table_escapes,
    data_lists_a_label,
    data_lists_a_return_address,
)


def _insides(permits: Permits, function: Function) -> list[tuple[int, int]]:
    """All but its entry, and also the address after each part, unless other code starts there."""
    regions = permits.program.regions
    return [
        (part.start + (part.start == function.start), part.end + (not regions.at(part.end)))
        for part in function.parts
    ]


def _is_number(permits: Permits, table: Table) -> bool:
    """One word that the function reads and never jumps to, and that no relocation fills."""
    if len(table.targets) > 1 or table.jumps:
        return False
    words = permits.program.pointers.words.between(table.targets[0], table.targets[0] + 1)
    return not words.proven[words.place == table.address].any()


def _enclosing_start(permits: Permits, function: Function, table: Table) -> int:
    """A table of addresses may be a member of a structure, and get out with that."""
    if table.entry_size == 4:
        return table.address
    program, near = permits.program, table.address - MAX_MEMBERS_BEFORE
    starts, ends = permits.variables
    if (index := bisect_right(starts.data, table.address) - 1) >= 0 and table.address < ends[index]:
        return int(starts[index])
    if not program.binary.is_position_independent or len(starts):
        return table.address
    first = max([near, *(other.end for other in function.tables if other.end <= table.address)])
    own = (
        at
        for source, at in program.labels.references.between(first, table.address)
        if function.contains(source)
    )
    return min(own, default=table.address)
