"""What callees do with their return address, by a walk along their paths."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from bolt_py.arch.x86 import disassembly
from bolt_py.arch.x86.operands import NO_REGISTER, RBP, RSP, Memory, Register
from bolt_py.arrays import distinct
from bolt_py.elf import address_map as maps
from bolt_py.elf.cfi import DEF_CFA_OFFSET, DEF_CFA_REGISTER
from bolt_py.verify.flow import Flow
from bolt_py.verify.old_instructions import ENDS_FLOW, Instruction, OldInstructions
from bolt_py.verify.subject import read_integers

Cases = Mapping[int, Set[int]]  # Where indirect jumps are known to lead.
STACK, FRAME = Register(RSP, 8), Register(RBP, 8)
BOTH_POINTERS = 1 << RSP | 1 << RBP
DATA_ONLY = ("mov", "cmp", "test", "lea", "add", "sub", "and", "or", "xor", "sh", "set", "cmov")
SMALL = 48  # Bytes. Such a function may be a thunk, and is always walked.
ON_STACK = re.compile(
    rb"[\x04\x0c\x14\x1c\x24\x2c\x34\x3c\x44\x4c\x54\x5c\x64\x6c\x74\x7c]\x24|[\x48\x49]\x89[\xe0-\xe7]"
)
AT_FRAME = re.compile(rb"[\x01\x83\x8b\x8d\xff][\x45\x4d\x55\x5d\x65\x6d\x75\x7d]\x08")
OFFSETS = re.compile(bytes([DEF_CFA_OFFSET]) + rb"([\x80-\xff]?[\0-\x7f])")


@dataclass
class StackWalk:
    depths: dict[int, int | None] = field(default_factory=dict)  # None: not known.
    touch: int = 0  # An instruction that touches the return address.
    use: int = 0  # One that changes it, or loads it for more than a record.
    is_regular: bool = True  # Paths agree on each depth, and the stack is never switched.
    tail_calls: set[int] = field(default_factory=set)


def walk_stack(old: OldInstructions, entry: int, cases: Cases) -> StackWalk:
    """A depth is the distance from %rsp to the return address."""
    walk, has_frame = StackWalk(), False
    start, end = old.bounds(entry)
    is_whole = entry == start and old.is_entry(entry)  # Else another function may follow a call.
    changes = old.frame_changes(entry)
    pending: list[tuple[int, int | None]] = [(entry, 0)]
    returns: list[tuple[int, int | None]] = []  # Last, since a call may never return.
    while pending or returns:
        is_return = not pending
        address, depth = (pending or returns).pop()
        while start <= address < end and address not in walk.depths:
            walk.depths[address] = depth
            here = old.at(address)
            is_return &= here.mnemonic == "nop"
            operation = here.operation
            is_idle = not (operation.reads | operation.writes) & BOTH_POINTERS
            if is_idle and here.end < end and here.mnemonic.startswith(DATA_ONLY):  # Most are.
                address = here.end
                continue
            has_frame |= depth == 8 and operation[:2] == ("mov", (FRAME, STACK))
            if _touches(here, depth, has_frame):
                walk.touch = address
                if not walk.use and _is_more_than_read(old, here):
                    walk.use = address
            walk.is_regular &= here.mnemonic != "syscall"  # It may come back on another stack.
            if here.end == end and depth == 0 and _runs_on(here):
                walk.tail_calls.add(end)
            if operation.writes >> RSP & 1 and here.mnemonic not in ("call", "ret"):
                depth = _depth_after(here, depth, has_frame, walk)
            if here.mnemonic == "call":
                if here.target == here.end and depth is not None:
                    returns.append((here.end, depth + 8))
                elif is_whole and _returns(old, here, changes):
                    returns.append((here.end, depth))
                break
            if (target := here.target) is not None:
                pending.append((target, depth))
                if depth == 0 and not start <= target < end:
                    walk.tail_calls.add(target)
            if here.mnemonic in ENDS_FLOW:
                pending += [(case, depth) for case in cases.get(address, ())]
                break
            address = here.end
        else:
            walk.is_regular &= is_return or has_frame or walk.depths.get(address, depth) == depth
    return walk


def _returns(old: OldInstructions, call: Instruction, frame_changes: set[int]) -> bool:
    """Code that has another frame than the call before it is not reached from that call."""
    here = call
    while here.end not in frame_changes:
        if not frame_changes or (here := old.at(here.end)).mnemonic != "nop":
            return True
    return False


def _runs_on(here: Instruction) -> bool:
    return here.mnemonic not in (*ENDS_FLOW, "call", "nop", "int3")


def _touches(here: Instruction, depth: int | None, has_frame: bool) -> bool:
    is_fence = here.mnemonic in ("or", "add") and here.second == 0
    if here.first == STACK or here.mnemonic == "nop" or is_fence:
        return False
    is_copy = here.mnemonic == "mov" and here.second == STACK and isinstance(here.first, Register)
    if depth == 0 and (here.mnemonic == "pop" or is_copy):
        return True
    slots = (RSP, NO_REGISTER, depth), (RBP, NO_REGISTER, 8 if has_frame else None)
    is_slot = any(
        isinstance(o, Memory) and o.size in (4, 8) and (o.base, o.indexer, o.offset) in slots
        for o in here.operation.operands
    )
    return is_slot and (depth is None or depth >= 0)


def _is_more_than_read(old: OldInstructions, here: Instruction) -> bool:
    holder = here.first
    if here.mnemonic != "mov" or not isinstance(holder, Register) or here.second == STACK:
        return True
    while (here := old.at(here.end)).mnemonic not in (*ENDS_FLOW, "call"):
        is_copy = here.mnemonic == "mov" and here.second == holder
        if here.operation.reads >> holder.number & 1 and not is_copy:
            return True
        if here.operation.writes >> holder.number & 1 or here.first == holder:
            return False
    return here.first == holder


def _depth_after(
    here: Instruction, depth: int | None, has_frame: bool, walk: StackWalk
) -> int | None:
    mnemonic, source = here.mnemonic, here.second
    base, offset = None, 0
    if mnemonic == "lea" and isinstance(source, Memory) and source.indexer == NO_REGISTER:
        base, offset = source.base, source.offset
    if mnemonic.startswith(("push", "pop")) and here.first != STACK:
        step = 8 if mnemonic.startswith("push") else -8
    elif mnemonic in ("add", "sub") and isinstance(source, int):
        amount = source - (1 << 64) if source >= 1 << 63 else source
        step = amount if mnemonic == "sub" else -amount
    elif base == RSP:
        step = -offset
    elif has_frame and base == RBP:
        return 8 - offset
    elif has_frame and (mnemonic == "leave" or (mnemonic == "mov" and source == FRAME)):
        return 0 if mnemonic == "leave" else 8
    else:
        walk.is_regular &= has_frame and mnemonic in ("and", "sub", "or", "xor", "add")
        return None
    return None if depth is None else depth + step


def check_callees(flow: Flow, old: OldInstructions) -> None:
    """No call has moved whose callee could tell."""
    subject, code = flow.subject, flow.code
    rows = (code.role == maps.COPY) & (code.listing.kind == disassembly.CALL)
    ends = code.old[rows] + code.old_size[rows]
    targets = ends + read_integers(subject.original, ends - 4, "<i4")
    for callee in distinct(targets).tolist():
        pending, seen = [callee], {callee}
        while pending:
            entry = pending.pop()
            if _may_touch(flow, old, entry, entry == callee):
                if (walk := walk_stack(old, entry, {})).use:
                    site = int(code.listing.address[rows][targets == callee][0])
                    problem = f"its callee uses the return address (at {walk.use:#x})"
                    raise subject.error_at(site, problem)
                pending += walk.tail_calls - seen
                seen |= walk.tail_calls


def _may_touch(flow: Flow, old: OldInstructions, entry: int, is_called: bool) -> bool:
    """Walking every callee is slow. Its FDE tells which offset from %rsp to seek in its bytes."""
    functions = flow.subject.functions
    start, end = old.bounds(entry)
    fde = functions.index.by_start.get(entry)
    if start != entry:
        return is_called
    code = flow.subject.original.read(start, end - start)
    program = functions.frame.data[slice(*fde.program)] if fde else b""
    if len(code) <= SMALL or (bytes([DEF_CFA_REGISTER, 6]) in program and AT_FRAME.search(code)):
        return True
    offsets = [
        each[0] & 0x7F | each[-1] << 7 * (len(each) - 1) for each in OFFSETS.findall(program)
    ]
    if (depth := max(offsets, default=8) - 8) <= 0:
        return bool(ON_STACK.search(code)) or 0x58 <= code[0] < 0x60
    return b"\x24" + depth.to_bytes(1 if depth < 0x80 else 4, "little") in code
