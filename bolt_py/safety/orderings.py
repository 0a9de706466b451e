"""Addresses of functions that a program orders or subtracts, where it can see a program counter.

A pointer keeps its value when its function moves, but the program counters inside it do not. So
`pc - function < size` would fail, wherever `pc` came from: a signal, a stack walk or a call.
"""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice, pairwise

import numpy as np

from bolt_py.arch.x86.operands import Memory, Register
from bolt_py.arch.x86.orderings import is_ordering, may_be_ordered
from bolt_py.arch.x86.stack import WORD
from bolt_py.arrays import Bools, Ints, find
from bolt_py.elf.binary import within
from bolt_py.elf.constants import PT_INTERP
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.data_pointers import is_limit
from bolt_py.lift.program import Program
from bolt_py.lift.survey import READ, TAKEN, References
from bolt_py.safety.holders import Step, follow, read_step
from bolt_py.safety.neighbours import Neighbours
from bolt_py.safety.ranges import Range
from bolt_py.safety.return_addresses import ReturnUses
from bolt_py.safety.trap_handlers import Handlers

MAX_STEPS = 64  # Instructions along which an address is followed.
MAX_SPAN = 256 << 10  # Bytes between two bounds for a program counter.
MAX_ROW_HEAD = 32  # Bytes from one column that code refers to, to the next.
MAX_POINTERS = 8  # Into a table, that are derived from its address.
CALLER_DEPTH = 3  # Calls from the code that looks at a program counter to the code that finds it.
FLAG_STEPS = 4  # Instructions from a comparison to the one that reads its flags.
# These give the start of the function that holds a program counter.
FINDERS = ("_Unwind_GetRegionStart", "_Unwind_FindEnclosingFunction")
GNU_WALKERS = ("backtrace", "getcontext", "_Unwind_Backtrace", "_Unwind_GetIP", "_Unwind_GetIPInfo")
LIBUNWIND_WALKERS = ("unw_backtrace", "unw_get_reg", "_ULx86_64_get_reg", "_Ux86_64_get_reg")
WALKERS = FINDERS + GNU_WALKERS + LIBUNWIND_WALKERS


class Role(Enum):
    """Of an address in an instruction."""

    EQUATED = auto()
    ORDERED = auto()
    SUBTRACTED = auto()
    REDUCED = auto()  # Something is subtracted from it.


MEASURING = frozenset([Role.ORDERED, Role.SUBTRACTED])


def ordered_code(
    neighbours: Neighbours, handlers: Handlers, returns: ReturnUses
) -> Iterator[Range]:
    """The function at such an address stays, and so does all that two of them enclose."""
    program, walkers = neighbours.program, neighbours.calling(WALKERS)
    observers = walkers | handlers.reads_context | handlers.reads_address
    has_handlers = "sigaction" in neighbours.imports or not program.binary.segment(PT_INTERP)
    if not (observers.any() or has_handlers or returns.are_seen):
        return
    is_near = _surroundings(neighbours, observers | returns.users)
    finds = neighbours.calling(FINDERS)
    finds |= neighbours.few_callers_of(finds)
    if neighbours.is_nameless:
        finds = is_near
    for user, found in _find_roles(neighbours, is_near).items():
        for address, roles in found.items():
            if finds[user] or not MEASURING.isdisjoint(roles.values()):
                yield address, address + 1, Pin(Reason.ORDERED, min(roles))
        yield from _enclosed_code(found)
    yield from _code_below_last_bound(neighbours, handlers)
    yield from _ordered_tables(neighbours, is_near)


def _surroundings(neighbours: Neighbours, observers: Bools) -> Bools:
    """The regions that a program counter is likely to reach."""
    found = observers | neighbours.sharers_of(observers)
    for _ in range(CALLER_DEPTH):
        found |= neighbours.few_callers_of(found)
    callbacks = neighbours.mask(neighbours.entries_among(neighbours.taken_by(found)))
    found |= neighbours.sharers_of(found)
    return found | ((callbacks | neighbours.callees_of(found)) & neighbours.is_small)


Roles = dict[int, dict[int, Role]]  # For each address of code, its role in each instruction.


def _find_roles(neighbours: Neighbours, is_near: Bools) -> dict[int, Roles]:
    """By the region that takes the addresses. Far from any observer, a quick look must find it."""
    program, uses = neighbours.program, neighbours.uses
    regions, words = program.regions, program.words_by_place
    loaded = np.append(words.target, 0)[find(words.place, uses.target)]
    values = np.where(uses.use == READ, loaded, uses.target)
    rows = np.flatnonzero((values >= regions.starts[0]) & (values <= regions.code_ends[-1]))
    rows = rows[within(program.binary.code_areas, values[rows] - 1)]
    is_entry = find(regions.starts, values[rows]) >= 0
    rows = rows[is_entry | (regions.locate(values[rows]) < 0)]
    fields = program.binary.offsets_of(uses.field[rows], 4)
    rows = rows[is_near[neighbours.users[rows]] | may_be_ordered(program.binary.data, fields)]
    found: dict[int, Roles] = defaultdict(lambda: defaultdict(dict))
    for first, user, value in zip(
        _first_steps(program, uses[rows]), neighbours.users[rows].tolist(), values[rows].tolist()
    ):
        for step in _steps_from(program, first):
            if role := _role_in(program, step):
                found[user][value][step.address] = role
    return found


def _first_steps(program: Program, uses: References) -> Iterator[Step]:
    """Each instruction, with the operand that has the address as the holder."""
    starts = uses.field - 1
    while (is_inside := ~program.survey.is_instruction(starts)).any():
        starts = starts - is_inside
    for start, use in zip(starts.tolist(), uses.use.tolist()):
        step = read_step(program, start)
        in_memory = [each for each in step.operation.operands if isinstance(each, Memory)]
        yield step._replace(holder=in_memory[0] if use == READ and in_memory else step.source)


def _steps_from(program: Program, first: Step) -> Iterator[Step]:
    is_copy = first.mnemonic in ("lea", "mov", "movabs")
    return _steps_after(program, first) if is_copy else iter([first])


def _steps_after(program: Program, first: Step) -> Iterator[Step]:
    """Those that its result reaches."""
    holder = first.target
    if isinstance(holder, Register):
        holder = Register(holder.number, WORD)
    return islice(follow(program, first.end, holder, into_callees=True), MAX_STEPS)


def _role_in(program: Program, step: Step) -> Role | None:
    if step.holder not in step.operation.operands:
        return None
    if step.mnemonic in ("sub", "neg", "not") and step.reads:
        is_first = step.mnemonic == "sub" and step.target == step.holder
        return Role.REDUCED if is_first else Role.SUBTRACTED
    if step.mnemonic != "cmp" or (isinstance(step.source, int) and step.source != step.holder):
        return None
    for _ in range(FLAG_STEPS):
        step = read_step(program, step.end)
        if (verdict := is_ordering(step.mnemonic)) is not None:
            return Role.ORDERED if verdict else Role.EQUATED
    return Role.EQUATED


def _enclosed_code(found: Roles) -> Iterator[Range]:
    """An upper bound is ordered against the value, or has the lower one subtracted from it."""
    bounds = sorted(at for at, roles in found.items() if set(roles.values()) != {Role.EQUATED})
    for low, high in pairwise(bounds):
        is_upper = Role.ORDERED in found[high].values() or found[low].keys() & found[high].keys()
        if is_upper and high - low <= MAX_SPAN:
            yield low, high, Pin(Reason.ORDERED, min(found[high]))


def _code_below_last_bound(neighbours: Neighbours, handlers: Handlers) -> Iterator[Range]:
    """A handler may test whether a trap is the program's own. Every copy lies beyond `end`."""
    program, uses = neighbours.program, neighbours.uses_by(handlers.reads_context)
    etext, last = program.binary.code_areas[-1].end, program.binary.loads[-1]
    is_bound = is_limit(program.binary, uses.target)
    is_bound |= uses.target >= last.address + last.memory_size
    for first in _first_steps(program, _getting(uses, is_bound, program.pointers.limit_places)):
        if any(_role_in(program, step) for step in _steps_from(program, first)):
            yield 0, etext, Pin(Reason.ORDERED, first.address)
    if site := find_data_end_ordering(program, uses):
        yield 0, etext, Pin(Reason.ORDERED, site)


def find_data_end_ordering(program: Program, uses: References) -> int:
    """An instruction that measures some other value against `edata` or `__bss_start`, or 0.

    To take them shows nothing: a variable starts there, and so may an empty table, whose length
    start-up code finds by subtracting the address from itself.
    """
    is_bound = np.isin(uses.target, program.binary.data_ends)
    roles: dict[int, set[Role]] = defaultdict(set)
    for first in _first_steps(program, _getting(uses, is_bound, program.pointers.data_end_places)):
        for step in _steps_from(program, first):
            if (role := _role_in(program, step)) and role != Role.EQUATED:
                roles[step.address].add(role)
    return min((site for site, found in roles.items() if len(found) == 1), default=0)


def _getting(uses: References, is_bound: Bools, places: Ints) -> References:
    """Those that take a bound, or load it from one of the places that hold it."""
    is_loaded = (uses.use == READ) & np.isin(uses.target, places)
    return uses[(is_bound & (uses.use == TAKEN)) | is_loaded]


def _ordered_tables(neighbours: Neighbours, is_near: Bools) -> Iterator[Range]:
    """A program may name its frames by the nearest function in a table."""
    program, uses = neighbours.program, neighbours.uses_by(is_near)
    listed = neighbours.listed_for(is_near)
    listed = listed[find(program.regions.starts, listed.target) >= 0]
    starts, ends = neighbours.objects_at(uses.target)
    # In a fixed-address program, code refers to each column, and so seems to split the first row.
    is_first = ~np.isin(starts, ends[ends - starts <= MAX_ROW_HEAD])
    for start, end in zip(starts[is_first].tolist(), ends[np.roll(is_first, -1)].tolist()):
        words = listed[(listed.place >= start) & (listed.place < end)]
        own = uses[(uses.target >= start) & (uses.target < end)]
        if len(words.place) and (site := _find_ordering(program, own, set(words.place.tolist()))):
            for entry in words.target.tolist():
                yield entry, entry + 1, Pin(Reason.ORDERED, site)


def _find_ordering(program: Program, uses: References, places: set[int]) -> int:
    """An instruction by way of which one of the words is ordered or subtracted, or 0."""
    for first, use, target in zip(_first_steps(program, uses), uses.use, uses.target.tolist()):
        loads = _loads_from(program, first, target) if use == TAKEN else [(first, target)]
        if any(place in places and _is_ordered_word(program, load) for load, place in loads):
            return first.address
    return 0


def _loads_from(program: Program, first: Step, address: int) -> Iterator[tuple[Step, int]]:
    """What reads through the address that an instruction takes, and where if each index is 0."""
    pointers = [(first, address)]  # Each with the instruction that makes it.
    for made, base in islice(pointers, MAX_POINTERS):
        for step in _steps_after(program, made):
            if step.mnemonic == "add" and step.holder in step.operation.operands:
                pointers.append((step, base + (step.source if isinstance(step.source, int) else 0)))
            elif (memory := step.addressed) and step.mnemonic == "lea":
                pointers.append((step, base + memory.offset))
            elif memory:
                yield step._replace(holder=memory), base + memory.offset


def _is_ordered_word(program: Program, load: Step) -> bool:
    if load.mnemonic == "mov" and not load.copies:
        return False
    roles = (_role_in(program, step) for step in _steps_from(program, load))
    return not MEASURING.isdisjoint(roles)
