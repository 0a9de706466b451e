"""What a signal handler may compare with the program counter of a trap."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bolt_py.arch.x86.decode import TRAPS
from bolt_py.arch.x86.operands import ARGUMENTS, RDX, RIP, SCRATCH, Memory, Operand, Register
from bolt_py.arch.x86.stack import WORD
from bolt_py.arrays import Bools, Ints, distinct, find, find_range, ints, spread, windows
from bolt_py.elf.binary import within
from bolt_py.elf.constants import PT_INTERP, SHF_WRITE
from bolt_py.elf.library import never_returns
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.data_pointers import data_areas
from bolt_py.lift.program import Program
from bolt_py.lift.stored_labels import Links, is_chained
from bolt_py.lift.survey import TAKEN
from bolt_py.lift.traits import PC_FIELD, Trait
from bolt_py.safety.holders import read_step
from bolt_py.safety.neighbours import Neighbours
from bolt_py.safety.ranges import MAX_MEASURED, NEARBY, Range

HANDLER_DEPTH = 2  # Calls from a handler to the code that looks the program counter up.
MAX_STEPS = 5000  # Instructions along which its context is followed.
INSTALLERS = ("sigaction", "__sigaction")
# Linux passes the context to every handler, however it was installed.
OTHER_INSTALLERS = ("signal", "__sysv_signal", "sigset", "syscall")
RT_SIGACTION = re.compile(rb"\xb8\x0d\0\0\0.{0,32}\x0f\x05", re.DOTALL)
# From the second argument, at once or after an unoptimized prologue has stored it.
READS_FAULT_ADDRESS = re.compile(
    rb"[\x48\x4c][\x39\x3b\x81\x8b][\x46\x4e\x56\x5e\x66\x6e\x76\x7e]\x10"
    rb"|\x48\x89\x75.*\x48\x8b[\x40\x48\x50]\x10",
    re.DOTALL,
)
PROLOGUE_BYTES = 256
MAX_ANCHORS = 64  # Addresses from which a table's distances may count.


@dataclass(frozen=True)
class Handlers:
    """For each region, and last for none."""

    reads_context: Bools  # It is part of a handler that takes the program counter from its context.
    reads_address: Bools  # It is a handler that reads `si_addr`, which some signals set to that.
    registers: Bools  # It may tell such a handler of addresses, through a variable.
    is_installed: Bools  # It may be a handler of any kind.


def may_handle_traps(program: Program, handlers: Handlers) -> bool:
    """Only a dynamic executable shows by its imports that it does not."""
    if handlers.reads_context.any() or not program.binary.segment(PT_INTERP):
        return True
    return b"sigaction\0" in program.dynamic_symbols.strings


def find_handlers(neighbours: Neighbours) -> Handlers:
    program, installed = neighbours.program, _find_installed(neighbours)
    reads_context, reads_address = np.zeros((2, len(program.regions.all) + 1), bool)
    for index in installed.tolist():
        region = program.regions.all[index]
        head = program.binary.read(region.start, min(PROLOGUE_BYTES, region.end - region.start))
        reads_address[index] = bool(READS_FAULT_ADDRESS.search(head))
        reads_pc, passed_in = _follow_context(program, region.start, RDX)
        if reads_pc:
            reads_context |= _parts_of(neighbours, index)
        for hook in _find_hooks(neighbours, index).tolist() if passed_in else ():
            start = program.regions.all[hook].start
            if any(_follow_context(program, start, register)[0] for register in passed_in):
                reads_context |= _parts_of(neighbours, hook)
    registers = _with_callers(neighbours, neighbours.sharers_of(reads_context) & ~reads_context)
    return Handlers(reads_context, reads_address, registers, neighbours.mask(installed))


def _with_callers(neighbours: Neighbours, chosen: Bools) -> Bools:
    return chosen | neighbours.callers_of(chosen & neighbours.is_small)


def _parts_of(neighbours: Neighbours, handler: int) -> Bools:
    """It, and the helpers that it calls."""
    reached = own = neighbours.mask(ints([handler]))
    for _ in range(HANDLER_DEPTH):
        reached = reached | neighbours.callees_of(reached)
    names_field = neighbours.program.survey.has(Trait.NAMES_PC_FIELD)
    for index in np.flatnonzero(reached).tolist():
        reached[index] = not never_returns(neighbours.program.regions.all[index].name)
    return own | (reached & (neighbours.is_small | names_field))


def _find_installed(neighbours: Neighbours) -> Ints:
    """The functions whose address is taken within one call of `sigaction`, or is in its table."""
    program, installing = neighbours.program, neighbours.calling(INSTALLERS)
    others = [neighbours.taken_by(neighbours.calling(OTHER_INSTALLERS))]
    if neighbours.is_nameless:
        installing = _find_system_callers(neighbours)
        others = [program.taken_addresses, program.pointers.held]
    rows = neighbours.uses_by(installing | neighbours.callers_of(installing))
    words = program.pointers.words  # The handler is the first member of a `struct sigaction`.
    stored = words.target[np.isin(words.place, rows.target)]
    listed = neighbours.entries_among(neighbours.listed_for(installing).target)
    return distinct(
        neighbours.entries_among(rows.target[rows.use == TAKEN], stored),
        listed[(neighbours.is_small | program.survey.has(Trait.NAMES_PC_FIELD))[listed]],
        _naming_pc_field(neighbours, *others),
    )


def _find_system_callers(neighbours: Neighbours) -> Bools:
    """The callers of `sigaction`, which is known by its system call, and may wrap that once."""
    program, sites = neighbours.program, list[int]()
    for area in program.binary.code_areas:
        code = program.binary.content(area)
        sites += [area.address + found.start() for found in RT_SIGACTION.finditer(code)]
    callers = neighbours.callers_of(neighbours.mask(program.regions.locate(ints(sites))))
    return _with_callers(neighbours, callers)


def _find_hooks(neighbours: Neighbours, handler: int) -> Ints:
    """The functions that its variables may point at."""
    parts = _parts_of(neighbours, handler)
    taken = neighbours.taken_by(_with_callers(neighbours, neighbours.sharers_of(parts)))
    return _naming_pc_field(neighbours, taken, neighbours.listed_for(parts).target)


def _naming_pc_field(neighbours: Neighbours, *addresses: Ints) -> Ints:
    found = neighbours.entries_among(*addresses)
    return np.asarray(found[neighbours.program.survey.has(Trait.NAMES_PC_FIELD)[found]])


def _follow_context(program: Program, entry: int, register: int) -> tuple[bool, set[int]]:
    """Whether an argument comes to address the program counter, or is kept for later.

    Also the registers in which calls through pointers get it.
    """
    pending: list[tuple[int, Operand, int]] = [(entry, Register(register, WORD), 0)]
    seen: set[tuple[int, Operand, int]] = set()
    passed_in: set[int] = set()
    while pending and len(seen) < MAX_STEPS:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        address, holder, offset = state
        step = read_step(program, address, holder)
        mnemonic, target, source, number = step.mnemonic, step.target, step.source, step.register
        field = memory.offset + offset if (memory := step.addressed) else None
        is_kept = step.copies and isinstance(target, Memory) and target.base == RIP
        if PC_FIELD in (offset, field) or is_kept:
            return True, passed_in
        if mnemonic == "lea" and field is not None:
            pending.append((step.end, target, field))
        elif step.copies:
            pending.append((step.end, target, offset))
        elif mnemonic == "add" and target == holder and isinstance(source, int):
            pending.append((step.end, target, offset + source))
        if step.destination:
            if mnemonic != "call" or number in ARGUMENTS:
                pending.append((step.destination, holder, offset))
        elif step.passes and number is not None and not _is_stub(program, address):
            passed_in.add(number)
        is_lost = target == holder if number is None else step.operation.writes >> number & 1
        is_lost |= mnemonic == "call" and number in SCRATCH
        if not is_lost and mnemonic not in ("", "ret", "jmp", *TRAPS):
            pending.append((step.end, holder, offset))
    return False, passed_in


def _is_stub(program: Program, address: int) -> bool:
    region = program.regions.at(address)
    return bool(region and region.is_stub)


def _objects_of(neighbours: Neighbours, handlers: Handlers) -> tuple[Ints, Ints]:
    """The start and the end of each thing in data that such a handler refers to."""
    program, runs = neighbours.program, neighbours.program.labels.distances
    starts, ends = neighbours.objects_at(neighbours.uses_by(handlers.reads_context).target)
    is_own = handlers.reads_context[program.regions.locate(runs.target)]
    is_switch = np.isin(starts, runs.source[is_own])
    return starts[~is_switch], ends[~is_switch]


def code_that_handlers_see(neighbours: Neighbours, handlers: Handlers) -> Iterator[Range]:
    """A function's own address is a label too, if a handler takes it or may find it in memory.

    Two such addresses that are stored or taken together may be the bounds of the code between them.
    """
    tellers = handlers.reads_context | handlers.reads_address | handlers.registers
    if not tellers.any():
        return
    regions = neighbours.program.regions
    listed = neighbours.words_in(*_objects_of(neighbours, handlers))
    for index in neighbours.entries_among(neighbours.taken_by(tellers), listed.target).tolist():
        entry = regions.all[index].start
        yield entry, entry + 1, Pin(Reason.SEEN_BY_HANDLER, entry)
    stores = [(listed.place, listed.target, WORD)]
    taken = neighbours.uses_by(handlers.registers)
    taken = taken[taken.use == TAKEN]
    takers = regions.locate(taken.end - 1)
    stores += [
        (taken.end[takers == i], taken.target[takers == i], NEARBY) for i in distinct(takers)
    ]
    for places, targets, gap in stores:
        is_bound = _may_be_bound(neighbours, handlers, targets)
        for low, high in _pair_up(places[is_bound].tolist(), targets[is_bound].tolist(), gap):
            yield low, high, Pin(Reason.SEEN_BY_HANDLER, low)


def _may_be_bound(neighbours: Neighbours, handlers: Handlers, addresses: Ints) -> Bools:
    """It lies between functions, and is not a handler's own."""
    regions, code = neighbours.program.regions, neighbours.program.binary.code_areas
    started = find(regions.starts, addresses)
    is_between = (started >= 0) | (regions.locate(addresses) < 0)
    return np.asarray(is_between & ~handlers.is_installed[started] & within(code, addresses - 1))


def _pair_up(places: list[int], targets: list[int], gap: int) -> Iterator[list[int]]:
    row = 0
    while row + 1 < len(places):
        is_pair = places[row + 1] - places[row] <= gap
        if is_pair and abs(targets[row + 1] - targets[row]) <= MAX_MEASURED:
            yield sorted(targets[row : row + 2])
        row += 1 + is_pair


def _find_anchors(neighbours: Neighbours, handlers: Handlers) -> list[int]:
    """What a handler's distances may count from. That is never a string, or another table."""
    binary, words = neighbours.program.binary, neighbours.program.pointers.words
    uses = neighbours.uses_by(handlers.reads_context)
    loaded = words.target[np.isin(words.place, uses.target)]
    anchors = distinct(uses.target[uses.use == TAKEN], loaded, ints([binary.loads[0].address]))
    constants = [area for area in data_areas(binary) if not area.flags & SHF_WRITE]
    found: list[int] = anchors[~within(constants, anchors)][:MAX_ANCHORS].tolist()
    return found


def labels_that_handlers_see(neighbours: Neighbours, handlers: Handlers) -> Links:
    """Every reading of every word that such a handler refers to, and any whole address."""
    program = neighbours.program
    binary, words = program.binary, program.pointers.words
    starts, ends = _objects_of(neighbours, handlers)
    places = spread(starts, np.maximum(0, ends - starts - 3))
    values = windows(binary.data, "<i4")[binary.offsets_of(places, 4)].astype(np.int64)
    readings = [] if binary.is_position_independent else [(places, values)]
    is_word = (places % 4 == 0) & (values != 0)
    places, values = places[is_word], values[is_word]
    anchors = _find_anchors(neighbours, handlers)
    own_starts = starts[find_range(starts, ends, places)]
    readings += [(places, origin + values) for origin in (places, own_starts, *anchors)]
    pairs = [(words.place, words.target)]
    for sources, targets in readings:
        hits = np.flatnonzero(program.survey.is_instruction(targets))
        hits = hits[is_chained(sources[hits], program.labels.objects, 4)]
        pairs.append((sources[hits], targets[hits]))
    return Links.of(*pairs)
