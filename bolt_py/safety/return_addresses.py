"""Code whose place the program learns, or changes, through a return address."""

from collections.abc import Iterator
from enum import IntFlag

import numpy as np

from bolt_py.arch.x86.decode import TRAPS
from bolt_py.arch.x86.operands import (
    ANY_SCRATCH,
    ARGUMENTS,
    RAX,
    RBP,
    RSP,
    Memory,
    Operand,
    Register,
    read_operation,
)
from bolt_py.arrays import Bools, Ints, distinct, find, joined
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.program import Program
from bolt_py.lift.survey import CALLED, TAKEN
from bolt_py.lift.traits import Trait
from bolt_py.safety.ranges import Range

MAX_STEPS = 500  # Instructions along which a return address is followed.
WALKER_DEPTH = 2  # Calls from a function to one that may replace its return address.


class Use(IntFlag):
    """What becomes of a return address."""

    NONE = 0
    RECORDED = 1  # It is stored or passed on, as for a log.
    RETURNED = 2
    USED = 4  # It is changed, read through, compared or computed with.


def callers_of_return_users(program: Program) -> Iterator[Range]:
    """Such a callee may read what follows the call, return past it, or look the address up.

    If the address is only recorded, the caller is free unless the program could compare the two.
    """
    regions, rows = program.regions, program.survey.relative
    rows = rows[rows.use == CALLED]
    uses = _find_uses(program)[regions.locate(rows.target)]
    held = distinct(program.taken_addresses, program.pointers.held, program.labels.listed.target)
    callers, symbols = regions.starts[program.owners_of(rows.end - 1)], program.dynamic_symbols
    # An exported function's address is taken for `dlsym`, and `dladdr` names its copy too.
    is_held = (find(held, callers) >= 0) & ~np.isin(callers, symbols.values)
    for end, use, is_comparable in zip(*(c[uses > 0].tolist() for c in (rows.end, uses, is_held))):
        if use & Use.RETURNED:
            use = use & ~Use.RETURNED | _follow(program, end, Register(RAX, 8))
        if use & Use.USED or (use and is_comparable):
            yield end - 1, end, Pin(Reason.RETURN_ADDRESS_USED, end)


def _find_uses(program: Program) -> Ints:
    """For each region, by itself or by way of tail calls."""
    regions, survey = program.regions, program.survey
    uses = np.zeros(len(regions.all) + 1, np.int64)
    for site, owner in zip(
        survey.return_uses.tolist(), program.owners_of(survey.return_uses).tolist()
    ):
        if not uses[owner] & Use.USED:
            raw = program.instruction_at(site)
            mnemonic, operands, *_ = read_operation(raw)
            is_load = (
                mnemonic == "mov" and isinstance(operands[1], Memory) and operands[1].size == 8
            )
            found = _follow(program, site + len(raw), operands[0]) if is_load else Use.USED
            uses[owner] |= found
    for index in np.flatnonzero(uses).tolist():
        if stub := regions.addresses.get(f"{regions.all[index].name}@PLT"):
            uses[regions.index_at(stub)] = uses[index]
    rows = survey.relative[find(survey.tail_calls, survey.relative.end) >= 0]
    sources, targets = program.owners_of(rows.end - 1), regions.locate(rows.target)
    while (grows := uses[targets] & ~uses[sources] != 0).any():
        np.bitwise_or.at(uses, sources[grows], uses[targets[grows]])
    return uses


def _follow(program: Program, start: int, holder: Operand) -> Use:
    """What the code from `start` on does with the value in a register or a stack slot."""
    pending, seen, found = [(start, holder)], set(), Use.NONE
    while pending:
        address, holder = state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        raw = program.instruction_at(address)
        mnemonic, operands, reads, writes, _ = read_operation(raw)
        target, source, *_ = (*operands, None, None)
        bit = 1 << holder.number if isinstance(holder, Register) else 0
        if mnemonic == "mov" and source == holder:
            if isinstance(target, Register) or (
                isinstance(target, Memory) and target.base in (RSP, RBP)
            ):
                pending.append((address + len(raw), target))
        elif (
            len(seen) > MAX_STEPS
            or reads & bit
            or (not bit and holder in operands and mnemonic != "mov")
        ):
            return Use.USED
        is_passed = (
            mnemonic in ("call", "jmp")
            and isinstance(holder, Register)
            and holder.number in ARGUMENTS
        )
        if is_passed or (source == holder and isinstance(target, Memory)):
            found |= Use.RECORDED
        if mnemonic == "ret" and bit == 1 << RAX:
            found |= Use.RETURNED
        if mnemonic.startswith("j") and isinstance(target, int):
            following = (address + target) % (1 << 64)
            if program.regions.at(following) is program.regions.at(address):
                pending.append((following, holder))
        is_lost = writes & bit or target == holder or (mnemonic == "call" and bit & ANY_SCRATCH)
        if not is_lost and mnemonic not in ("ret", "jmp", *TRAPS):
            pending.append((address + len(raw), holder))
    return found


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
