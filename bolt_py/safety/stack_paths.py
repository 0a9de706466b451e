"""Finding return addresses path by path, in the few functions where the bulk sweep cannot.

These have no bounds, hold data, are entered in the middle, run on into the next, or reach the stack
through some register other than %rsp and %rbp.
"""

from collections import deque
from typing import NamedTuple

from bolt_py.arch.x86.decode import TRAPS
from bolt_py.arch.x86.operands import NO_REGISTER, RBP, RSP, SCRATCH, Memory, Operand, Register
from bolt_py.arch.x86.stack import WORD
from bolt_py.lift.program import Program
from bolt_py.safety.holders import Step, read_step

MAX_STEPS = 2000


class Place(NamedTuple):
    """An address on the stack."""

    level: int  # 0 in the function's own frame, 1 in its caller's, and so on.
    offset: int  # From that frame's return address.


class Touch(NamedTuple):
    step: Step
    level: int


class Paths(NamedTuple):
    touches: list[Touch]  # What reads, writes or takes the address of a return address.
    is_code: bool  # Everything on the way could be decoded.


Places = dict[int, Place]  # What each register is known to point at.
TOP, SAVED_FRAME = Place(0, 0), Place(0, -WORD)


def walk_paths(program: Program, entry: int) -> Paths:
    touches, is_code, seen = list[Touch](), True, set[int]()
    pending = deque([(entry, {RSP: TOP})])
    while pending and len(seen) < MAX_STEPS:
        address, places = pending.popleft()
        if address in seen or not places:
            continue
        seen.add(address)
        step = read_step(program, address)
        if not step.mnemonic:
            is_code = False
            continue
        touches += [Touch(step, at.level) for at in _used_places(step, places) if at.offset == 0]
        following, after = _successors(program, step), _places_after(step, places)
        pending += [(each, after) for each in following]
    return Paths(touches, is_code)


def _successors(program: Program, step: Step) -> list[int]:
    if step.mnemonic == "call":
        is_last = program.regions.at(step.end) is not program.regions.at(step.address)
        return [] if is_last or step.destination in program.dead_ends else [step.end]
    onward = [] if step.mnemonic in ("ret", "jmp", "int3", *TRAPS) else [step.end]
    return [*onward, step.destination] if step.destination else onward


def _place_of(operand: Operand, places: Places) -> Place | None:
    if not isinstance(operand, Memory) or operand.indexer != NO_REGISTER:
        return None
    base = places.get(operand.base)
    return base and Place(base.level, base.offset + operand.offset)


def _used_places(step: Step, places: Places) -> list[Place]:
    is_fence = step.mnemonic in ("or", "add") and step.source == 0
    if step.mnemonic == "nop" or is_fence or step.target == Register(RSP, WORD):
        return []
    found = [_place_of(operand, places) for operand in step.operation.operands]
    if step.mnemonic == "pop" or (step.mnemonic == "mov" and step.source == Register(RSP, WORD)):
        found.append(places.get(RSP))
    return [place for place in found if place]


def _places_after(step: Step, places: Places) -> Places:
    mnemonic, target = step.mnemonic, step.target
    after = {r: place for r, place in places.items() if not step.operation.writes >> r & 1}
    top = places.get(RBP if mnemonic == "leave" else RSP)
    if mnemonic == "call":
        after = {register: place for register, place in places.items() if register not in SCRATCH}
    if top and mnemonic.startswith(("push", "pop", "leave")) and mnemonic != "popcnt":
        after[RSP] = Place(top.level, top.offset + (-WORD if "push" in mnemonic else WORD))
    elif top and mnemonic == "call" and step.destination == step.end:
        after[RSP] = Place(top.level, top.offset - WORD)  # It only pushes the next address.
    elif isinstance(target, Register) and (result := _result(step, target, places)):
        after[target.number] = result
    return after


def _result(step: Step, target: Register, places: Places) -> Place | None:
    mnemonic, source = step.mnemonic, step.source
    if target.size != WORD:
        return None
    if mnemonic in ("add", "sub") and isinstance(source, int) and target.number in places:
        level, offset = places[target.number]
        amount = source - (1 << 64) if source >> 63 > 0 else source
        return Place(level, offset + (amount if mnemonic == "add" else -amount))
    if mnemonic == "mov" and isinstance(source, Register):
        return places.get(source.number)
    place = _place_of(source, places)
    if mnemonic == "mov" and place and place.offset == -WORD:
        has_frame = place.level > 0 or places.get(RBP) == SAVED_FRAME
        return Place(place.level + 1, -WORD) if has_frame else None
    return place if mnemonic == "lea" else None
