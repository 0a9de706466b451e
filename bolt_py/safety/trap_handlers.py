"""What a signal handler may compare with the program counter of a trap."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bolt_py.arch.x86.decode import TRAPS
from bolt_py.arch.x86.operands import (
    ARGUMENTS,
    RDX,
    RIP,
    SCRATCH,
    Memory,
    Operand,
    Register,
    read_operation,
)
from bolt_py.arrays import Bools, Ints, distinct, find, find_range, ints, joined, spread, windows
from bolt_py.elf.constants import PT_INTERP, SHF_WRITE
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.data_pointers import data_areas, within
from bolt_py.lift.program import Program
from bolt_py.lift.stored_labels import Links, is_chained
from bolt_py.lift.survey import TAKEN, References
from bolt_py.lift.traits import PC_FIELD, Trait
from bolt_py.safety.ranges import Range

HANDLER_DEPTH = 2  # Calls from a handler to the code that looks the program counter up.
MAX_LOOKUP_BYTES = 512  # A larger callee does other work, as for a crash report.
MAX_VARIABLE_USES = 8  # One that is used more widely is not there to tell a handler of an address.
MAX_STEPS = 5000  # Instructions along which its context is followed.
INSTALLERS = ("sigaction", "__sigaction", "sigaction@PLT")
# From the second argument, at once or after an unoptimized prologue has stored it.
READS_FAULT_ADDRESS = re.compile(
    rb"[\x48\x4c][\x39\x3b\x81\x8b][\x46\x4e\x56\x5e\x66\x6e\x76\x7e]\x10"
    rb"|\x48\x89\x75.*\x48\x8b[\x40\x48\x50]\x10",
    re.DOTALL,
)
PROLOGUE_BYTES, MAX_TABLE_BYTES, MAX_ANCHORS = 256, 1 << 12, 64


@dataclass(frozen=True)
class Handlers:
    """For each region, and last for none."""

    reads_context: Bools  # It is part of a handler that takes the program counter from its context.
    reads_address: Bools  # It is a handler that reads `si_addr`, which some signals set to that.


def may_handle_traps(program: Program) -> bool:
    """Only a dynamic executable shows by its imports that it does not."""
    imports = program.dynamic_symbols.strings
    return not program.binary.segment(PT_INTERP) or b"sigaction\0" in imports


def find_handlers(program: Program) -> Handlers:
    regions, survey = program.regions, program.survey
    calls = survey.relative[survey.relative.use < TAKEN]
    callers, callees = regions.locate(calls.end - 1), regions.locate(calls.target)
    reads_context, reads_address = np.zeros((2, len(regions.all) + 1), bool)
    names_field = survey.has(Trait.NAMES_PC_FIELD)
    is_small = np.append(regions.ends - regions.starts <= MAX_LOOKUP_BYTES, False)
    for index in _find_installed(program, callers, callees).tolist():
        region = regions.all[index]
        head = program.binary.read(region.start, min(PROLOGUE_BYTES, region.end - region.start))
        reads_address[index] = bool(READS_FAULT_ADDRESS.search(head))
        if _reaches_pc_field(program, region.start):
            reached = np.arange(len(reads_context)) == index
            for _ in range(HANDLER_DEPTH):
                reached[callees[reached[callers] & (callees >= 0)]] = True
            is_part = is_small | names_field | (np.arange(len(reached)) == index)
            reads_context |= reached & is_part
    return Handlers(reads_context, reads_address)


def _find_installed(program: Program, callers: Ints, callees: Ints) -> Ints:
    """The functions whose address is taken within one call of `sigaction`."""
    regions, symbols, relocations = (
        program.regions,
        program.dynamic_symbols,
        program.dynamic_relocations,
    )
    addresses = [regions.addresses[name] for name in INSTALLERS if name in regions.addresses]
    if len(symbols.entries) <= 1 and not addresses:  # Static and stripped: it may be any.
        held = find(regions.starts, distinct(program.taken_addresses, program.pointers.held))
        return np.asarray(held[program.survey.has(Trait.NAMES_PC_FIELD)[held]])
    imported = np.flatnonzero(~symbols.has_address).tolist()
    numbers = [index for index in imported if symbols.name(index) == INSTALLERS[0]]
    addresses += relocations.places[np.isin(relocations.symbols, numbers)].tolist()
    rows = program.survey.relative
    installing = regions.locate(rows.end[np.isin(rows.target, addresses)] - 1)
    installing = installing[
        [not regions.all[index].is_stub for index in installing.tolist()] or slice(0)
    ]
    is_near = np.zeros(len(regions.all) + 1, bool)
    is_near[joined([installing, callers[np.isin(callees, installing)]])] = True
    rows = _uses_by(program, is_near)
    words = program.pointers.words  # The handler is the first member of a `struct sigaction`.
    stored = words.target[np.isin(words.place, rows.target)]
    found = find(regions.starts, distinct(rows.target[rows.use == TAKEN], stored))
    return np.asarray(found[found >= 0])


def _reaches_pc_field(program: Program, entry: int) -> bool:
    """Whether its third argument comes to address the program counter, or is kept for later."""
    pending: list[tuple[int, Operand, int]] = [(entry, Register(RDX, 8), 0)]  # With an offset.
    seen = set()
    while pending and len(seen) < MAX_STEPS:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        address, holder, offset = state
        if offset == PC_FIELD:
            return True
        raw = program.instruction_at(address)
        mnemonic, operands, _, writes, _ = read_operation(raw)
        target, source, *_ = (*operands, None, None)
        end, number = address + len(raw), holder.number if isinstance(holder, Register) else None
        fields = [o.offset + offset for o in operands if isinstance(o, Memory) and o.base == number]
        if mnemonic == "lea" and fields and PC_FIELD not in fields:
            pending.append((end, target, fields[0]))
        elif PC_FIELD in fields or (source == holder and getattr(target, "base", None) == RIP):
            return True
        elif mnemonic == "mov" and source == holder:
            pending.append((end, target, offset))
        elif mnemonic == "add" and target == holder and isinstance(source, int):
            pending.append((end, target, offset + source))
        if isinstance(target, int) and (
            mnemonic[:1] == "j" or (mnemonic == "call" and number in ARGUMENTS)
        ):
            pending.append(((address + target) % (1 << 64), holder, offset))
        is_lost = target == holder if number is None else writes >> number & 1
        is_lost |= mnemonic == "call" and number in SCRATCH
        if raw and not is_lost and mnemonic not in ("ret", "jmp", *TRAPS):
            pending.append((end, holder, offset))
    return False


def _uses_by(program: Program, chosen: Bools) -> References:
    """The addresses that the chosen regions take or read."""
    both = (rows[rows.use >= TAKEN] for rows in (program.survey.relative, program.survey.absolute))
    return References.join([rows[chosen[program.regions.locate(rows.end - 1)]] for rows in both])


def _objects_of(program: Program, handlers: Handlers) -> tuple[Ints, Ints]:
    """The start and the end of each thing in data that such a handler refers to."""
    objects, used = program.labels.objects, _uses_by(program, handlers.reads_context).target
    following = distinct(
        np.searchsorted(objects, used[within(data_areas(program.binary), used)], "right")
    )
    starts, ends, runs = objects[following - 1], objects[following], program.labels.distances
    is_switch = np.isin(
        starts, runs.source[handlers.reads_context[program.regions.locate(runs.target)]]
    )
    return starts[~is_switch], ends[~is_switch]


def entries_that_handlers_see(program: Program, handlers: Handlers) -> Iterator[Range]:
    """A function's own address is a label too, if a handler takes it or may find it in memory."""
    if not (handlers.reads_context | handlers.reads_address).any():
        return
    regions, words, survey = program.regions, program.pointers.words, program.survey
    read = _uses_by(program, handlers.reads_context)
    variables = read.target[regions.locate(read.target) < 0]
    constants = [a for a in program.binary.areas if not a.flags & SHF_WRITE or ".got" in a.name]
    tellers = handlers.reads_context | handlers.reads_address  # Also whatever shares a variable.
    used, counts = np.unique(
        survey.relative.target[np.isin(survey.relative.target, variables)], return_counts=True
    )
    is_stored = np.isin(
        survey.relative.target, used[(counts <= MAX_VARIABLE_USES) & ~within(constants, used)]
    )
    tellers[regions.locate(survey.relative.end[is_stored] - 1)] = True
    rows = _uses_by(program, tellers)
    starts, ends = _objects_of(program, handlers)
    is_short = ends - starts <= MAX_TABLE_BYTES  # A longer one is a table of commands or the like.
    listed = words.target[find_range(starts[is_short], ends[is_short], words.place) >= 0]
    seen = distinct(rows.target[rows.use == TAKEN], listed)
    for entry in seen[find(regions.starts, seen) >= 0].tolist():
        yield entry, entry + 1, Pin(Reason.SEEN_BY_HANDLER, entry)


def labels_that_handlers_see(program: Program, handlers: Handlers) -> Links:
    """Every reading of every word that such a handler refers to, and any whole address."""
    binary, words = program.binary, program.pointers.words
    starts, ends = _objects_of(program, handlers)
    places = spread(starts, np.maximum(0, ends - starts - 3))
    values = windows(binary.data, "<i4")[binary.offsets_of(places, 4)].astype(np.int64)
    rows = _uses_by(program, handlers.reads_context)
    taken = distinct(rows.target[rows.use == TAKEN], ints([binary.loads[0].address]))
    is_word = (places % 4 == 0) & (values != 0)
    readings = [(places, values)] * (not binary.is_position_independent)
    for origin in (places[is_word], *taken[:MAX_ANCHORS].tolist()):
        readings.append((places[is_word], origin + values[is_word]))
    pairs = [(words.place, words.target)]
    for sources, targets in readings:
        hits = np.flatnonzero(program.survey.is_instruction(targets))
        hits = hits[is_chained(sources[hits], program.labels.objects, 4)]
        pairs.append((sources[hits], targets[hits]))
    return Links.of(*pairs)
