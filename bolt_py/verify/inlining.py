"""Inlined calls: each pushes a true return address, and only its own callee's `ret` skips it.

Code in a context relies on the word at its callee's frame being that call's return address. So a
context is entered only by its call, and is left only for its caller's or for context 0, which
relies on nothing.
"""

import re
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from bolt_py.arch.x86 import disassembly
from bolt_py.arch.x86.operands import R11, RIP, RSP, Memory, Operand, Register
from bolt_py.arrays import Ints, ints, joined
from bolt_py.elf import address_map as maps
from bolt_py.verify.flow import Flow, runs_on
from bolt_py.verify.old_instructions import (
    ENDS_FLOW,
    Instruction,
    OldInstructions,
    read_instructions,
)
from bolt_py.verify.return_addresses import Cases, walk_stack
from bolt_py.verify.subject import Subject, read_integers
from bolt_py.workers import Workers

CALL_WEIGHT = 200  # As much work as so many bytes of code.
DROP_WORD, NOP = bytes.fromhex("488d642408"), 0x90
# It saves %rax below the stack, and computes the address there. The distance is left out here.
SPILLING_PUSH = bytes.fromhex("48894424f0 488d05 48894424f8 488b4424f0 ff7424f8")
MAYBE_BELOW_STACK = re.compile(rb"(?=[\x40-\x7f]\x24[\x80-\xff]|[\x80-\xbf]\x24...\xff)", re.DOTALL)
FEATURES, SHADOW_STACK = (0xC0000002).to_bytes(4, "little") + (4).to_bytes(4, "little"), 2
MAX_STEPS, LOOK_AHEAD = 2000, 8
GUARDED = Register(R11, 8)


def check_resumes(flow: Flow, old: OldInstructions) -> None:
    """Each no-op then stands for its call's last byte, which is where unwinders look."""
    subject, code = flow.subject, flow.code
    rows = np.flatnonzero(code.role == maps.RESUME)
    places = code.listing.address[rows]
    is_nop = (read_integers(subject.output, places, "u1") == NOP) & (code.listing.size[rows] == 1)
    subject.require(is_nop, places, "the no-op before a return address is not one")
    code.old[rows] = ints([old.at(site).end - 1 for site in code.old[rows].tolist()])


def check_inlining(flow: Flow, old: OldInstructions, cases: Cases, workers: Workers) -> None:
    subject, (kinds, _, olds) = flow.subject, flow.subject.map.pieces.T
    enters, starts = np.flatnonzero(kinds == maps.ENTER), subject.piece_starts
    if len(enters) and _is_marked_for_shadow_stack(subject):
        raise subject.error_at(
            int(starts[enters[0]]), "a call is inlined in a file that is marked for shadow stacks"
        )
    is_free = cache(partial(_is_overwritten_first, old))

    def read(batch: list[int]) -> Ints:
        return ints([n for piece in batch for n in _read_call(flow, old, piece, is_free)])

    callees = np.append(olds, 0)[enters + 1]  # So that a callee's sites fall into one batch.
    enters = enters[np.argsort(callees, kind="stable")]
    found = workers.map(
        "Checking inlined calls", read, enters.tolist(), [CALL_WEIGHT] * len(enters)
    )
    callees, pushed, returns, ends = joined(list(found)).reshape(-1, 4).T
    sites, own = starts[enters], subject.map.contexts[enters]
    flow.require(sites, ends, callees, "the inlined call", is_local=True)
    flow.require(sites, pushed, returns, "the return address", is_local=True)
    resumes = subject.pieces_at(pushed - 1)
    sound = (
        (kinds[resumes] == maps.RESUME)
        & (olds[resumes] == olds[enters])
        & (flow.context_at(pushed) == own)
    )
    subject.require(sound, sites, "the return address does not follow its call's no-op")

    inner = flow.context_at(ends)
    table = np.vstack([[0, 0], subject.map.inlined])
    sound = (inner == 0) | ((table[inner, 0] == own) & (table[inner, 1] == olds[enters]))
    subject.require(sound, sites, "the inlined call enters another call's context")
    callee_of, return_of = np.zeros((2, len(table)), np.int64)
    callee_of[inner], return_of[inner] = callees, returns
    subject.require(
        (callee_of[inner] == callees) | (inner == 0), sites, "two callees share a context"
    )
    _check_returns(flow, old, cases, callee_of, return_of, workers)
    _check_contexts(flow, table[:, 0])


def _is_marked_for_shadow_stack(subject: Subject) -> bool:
    notes = (n.description for n in subject.original.notes if (n.owner, n.type) == (b"GNU", 5))
    return any(sum(note.partition(FEATURES)[2][:1]) & SHADOW_STACK for note in notes)


def _read_call(
    flow: Flow, old: OldInstructions, piece: int, is_free: Callable[[int, int], bool]
) -> tuple[int, int, int, int]:
    """The callee, the address that is pushed, the old return address, and the piece's end."""
    subject = flow.subject
    start, (_, size, site) = int(subject.piece_starts[piece]), subject.map.pieces[piece].tolist()
    call, raw = old.at(site), subject.read_piece(piece)
    callee = call.target if call.target is not None else _read_guard(flow, old, piece - 1, call)
    register, pushed = None, int.from_bytes(raw[1:], "little", signed=True)
    if size in (8, 9) and raw[0] & 0xFB == 0x48 and raw[1] == 0x8D and raw[2] & 0xC7 == 5:
        register = raw[2] >> 3 | raw[0] << 1 & 8
        pushed = start + 7 + int.from_bytes(raw[3:7], "little", signed=True)
        is_push = (
            raw[7:] == b"\x41" * (register >> 3) + bytes([0x50 | register & 7]) and register != RSP
        )
    elif raw[:8] + raw[12:] == SPILLING_PUSH:
        is_push, pushed = True, start + 12 + int.from_bytes(raw[8:12], "little", signed=True)
        if _names_red_zone(old, site):
            raise subject.error_at(start, "the inlined call overwrites memory that may be in use")
    else:
        is_push = size == 5 and raw[0] == 0x68 and not subject.original.is_position_independent
    if call.mnemonic != "call" or not is_push:
        raise subject.error_at(start, "the instruction does not push the return address of a call")
    is_guarded = register == R11 and call.target is None
    if register is not None and not is_guarded and not is_free(callee, register):
        raise subject.error_at(start, "the inlined call overwrites a register that may be in use")
    return callee, pushed, call.end, start + size


def _names_red_zone(old: OldInstructions, site: int) -> bool:
    start, code = old.function_at(site)
    holders = (old.holding(start + found.start()) for found in MAYBE_BELOW_STACK.finditer(code))
    operands = (operand for each in holders if each for operand in each.operation.operands)
    return any(isinstance(o, Memory) and o.base == RSP and o.offset < 0 for o in operands)


def _read_guard(flow: Flow, old: OldInstructions, piece: int, call: Instruction) -> int:
    """The callee, in the input's terms, that an indirect call is compared with."""
    subject = flow.subject
    start, (kind, _, site) = int(subject.piece_starts[piece]), subject.map.pieces[piece].tolist()
    code = (
        read_instructions(subject.read_piece(piece), start)
        if kind == maps.GUARD and site == call.address
        else []
    )
    shape = [each.mnemonic for each in code]
    value: Operand = None
    operand: Operand = None
    if (
        shape == ["lea", "cmp", "jne"]
        and code[0].first == GUARDED == code[1].first
        and not call.operation.reads >> R11 & 1
    ):
        value, operand = code[0].from_rip, code[1].second
    elif shape == ["cmp", "jne"] and not subject.original.is_position_independent:
        value, operand = code[0].second, code[0].first
    if isinstance(operand, Memory) and operand.base == RIP and operand.size == 8:
        is_same = code[-2].from_rip == call.from_rip
    else:
        is_same = operand == call.first and getattr(operand, "size", 0) == 8
    if not isinstance(value, int) or not is_same:
        raise subject.error_at(start, "the guard does not compare the target of its call")
    following = call
    for _ in range(LOOK_AHEAD):
        operation = (following := old.at(following.end)).operation
        if operation.reads >> R11 & 1:
            raise subject.error_at(start, "the guard overwrites a register that is in use")
        if operation.writes >> R11 & 1 or operation.mnemonic in ("call", *ENDS_FLOW):
            break
    callee = flow.redirected.get(value, value)
    if shape[0] == "lea" and _takes_r11(old, callee):
        raise subject.error_at(start, "the guard overwrites an argument of its callee")
    return callee


def _takes_r11(old: OldInstructions, entry: int) -> bool:
    here = old.at(entry)
    for _ in range(LOOK_AHEAD):
        is_base = isinstance(here.second, Memory) and R11 in here.second[:2]
        if here.mnemonic in ("mov", "lea", "add") and is_base:
            return True
        if here.operation.writes >> R11 & 1 or here.mnemonic in ("call", *ENDS_FLOW):
            break
        here = old.at(here.end)
    return False


def _is_overwritten_first(old: OldInstructions, entry: int, register: int) -> bool:
    pending, seen = [entry], set[int]()
    while pending and len(seen) < MAX_STEPS:
        if (address := pending.pop()) in seen:
            continue
        seen.add(address)
        here = old.at(address)
        if here.operation.reads >> register & 1:
            return False
        if here.operation.overwrites >> register & 1:
            continue
        if here.mnemonic in ("call", "jmp") and here.target is None:
            if register != R11:  # The ABI leaves that one free at any call through a pointer.
                return False
            continue
        if here.mnemonic in ENDS_FLOW and here.target is None:
            return False
        pending += filter(None, [here.target, here.mnemonic not in ("call", "jmp") and here.end])
    return not pending


def _check_returns(
    flow: Flow,
    old: OldInstructions,
    cases: Cases,
    callee_of: Ints,
    return_of: Ints,
    workers: Workers,
) -> None:
    subject, walk_of = flow.subject, cache(partial(walk_stack, old, cases=cases))
    pieces = np.flatnonzero(subject.map.pieces[:, 0] == maps.RETURN)
    starts, contexts = subject.piece_starts[pieces], subject.map.contexts[pieces]
    subject.require(
        (contexts > 0) & (return_of[contexts] > 0), starts, "a return is inlined outside any call"
    )
    flow.require(
        starts, starts + len(DROP_WORD), return_of[contexts], "the inlined return", is_local=True
    )
    columns = (pieces, starts, subject.map.pieces[pieces, 2], callee_of[contexts])

    def check(batch: list[list[int]]) -> None:
        for piece, start, site, callee in batch:
            if subject.read_piece(piece) != DROP_WORD or old.at(site).operation[:2] != ("ret", ()):
                raise subject.error_at(start, "the instruction does not stand for a plain return")
            walk = walk_of(callee)
            if walk.touch or not walk.is_regular or walk.depths.get(site) != 0:
                raise subject.error_at(start, "the inlined callee may return to another address")

    returns = np.column_stack(columns)[np.argsort(columns[3], kind="stable")].tolist()
    list(workers.map("Checking inlined returns", check, returns, [CALL_WEIGHT] * len(returns)))
    code, contexts = flow.code, flow.code.context.astype(np.int64)
    rows = np.flatnonzero((contexts > 0) & (code.role != maps.JUMP) & (code.role != maps.PADDING))
    sound = subject.functions.locate(code.old[rows]) == subject.functions.locate(
        callee_of[contexts[rows]]
    )
    subject.require(sound, code.listing.address[rows], "the code in a context is not its callee's")


def _check_contexts(flow: Flow, callers: Ints) -> None:
    """Every way on stays in its context, or drops it."""
    code, listing = flow.code, flow.code.listing
    problem = "execution enters a context other than by its call"
    if len(callers) == 1:
        return
    rows = np.flatnonzero(runs_on(code, np.arange(len(code.old))) & (code.role != maps.ENTER))
    reached, own = flow.context_at(listing.end[rows]), code.context[rows]
    own = np.where(code.role[rows] == maps.RETURN, callers[own], own)
    flow.subject.require((reached == 0) | (reached == own), listing.address[rows], problem)
    rows = np.flatnonzero(listing.is_branch)
    reached = flow.context_at(listing.target[rows])
    own = np.where(listing.kind[rows] == disassembly.CALL, 0, code.context[rows])
    flow.subject.require((reached == 0) | (reached == own), listing.address[rows], problem)
