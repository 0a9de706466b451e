"""Lifting functions: decoding, the reasons to leave one alone, and basic blocks."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, count, pairwise

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.flags import flag_effects
from bolt_py.arrays import between
from bolt_py.lift.function import Block, Doubt, Function
from bolt_py.lift.jump_tables import resolve_jumps
from bolt_py.lift.program import Program
from bolt_py.lift.unwind import read_unwind

DATA_IN_CODE = "data or unknown instructions inside its code"
# A comparison with the stack limit at %fs:0x70. __morestack then resumes one byte after its call.
SPLIT_STACK = re.compile(
    rb"(?:\xf3\x0f\x1e\xfa)?(?:\x4c\x8d.{3,6})?\x64[\x48\x4c]\x3b.\x25\x70\0\0\0", re.S
)
# The no-ops of -fpatchable-function-entry and -mnop-mcount, and XRay's jump over its own.
PATCH_ROOM = re.compile(
    rb"(?:\xf3\x0f\x1e\xfa)?(?:\x90{5}|\x0f\x1f\x44\0[\0\x08]|\xeb\x09\x66\x0f\x1f)"
)
IS_CONTROL = bytes(kind > x86.NOP for kind in range(256))
DIRECT_JUMPS, CALLS = (x86.JCC, x86.JMP), (x86.CALL, x86.INDIRECT_CALL)


def lift_functions(
    program: Program, indices: list[int], seen_targets: Mapping[int, Iterable[int]] | None = None
) -> Iterator[tuple[int, Function | Doubt]]:
    """Lift each function, given by its first region. A profile may add `seen_targets` for it."""
    families = [program.parts_of(index) for index in indices]
    read = program.binary.read
    pieces = [(p.start, read(p.start, p.end - p.start)) for parts in families for p in parts]
    code, firsts, decoded = x86.decode(pieces)
    columns = (code.kind, code.size, code.opcode, code.register, flag_effects(code.id))
    small = [column.astype(np.uint8).tobytes() for column in columns]
    has_operand = ((code.field > 0) & (code.kind == x86.PLAIN)).tobytes()
    done = 0
    for index, parts in zip(indices, families):
        low, done = done, done + len(parts)
        try:
            for part, size in zip(parts, decoded[low:done]):
                if part.problem:
                    raise Doubt(part.problem)
                if size < part.end - part.start:
                    raise Doubt(f"{DATA_IN_CODE} (at {part.start + size:#x})")
            own = slice(firsts[low], firsts[done])
            addresses = code.address[own].tolist()
            kinds, sizes, opcodes, registers, effects = (column[own] for column in small)
            function = Function(
                *(index, parts, addresses, code.target[own].tolist()),
                *(kinds, sizes, opcodes, registers, effects),
                operands=list(compress(count(), has_operand[own])),
                positions=dict(zip(addresses, count())),
                unwind=read_unwind(program, parts),
            )
            _lift(program, function, (seen_targets or {}).get(index, ()))
            if any(program.survey.unsound[i] for i in (index, *program.cold_parts.get(index, ()))):
                raise Doubt(DATA_IN_CODE)
            yield index, function
        except Doubt as doubt:
            yield index, doubt


def _lift(program: Program, function: Function, seen: Iterable[int]) -> None:
    parts, positions, kinds, unwind = (
        function.parts,
        function.positions,
        function.kinds,
        function.unwind,
    )
    leaders, indirect = _follow_branches(program, function)
    if unwind:
        pads = {site.landing_pad for site in unwind.sites}
        function.landing_pads = {pad for pad in pads if function.contains(pad)}
        if stray := function.landing_pads - positions.keys():
            raise Doubt(f"bad LSDA (the landing pad {min(stray):#x} is inside an instruction)")
    labels, own = resolve_jumps(program, function, indirect) if indirect else (set(), set())
    _check_inner_uses(program, function)
    _check_return_addresses(program, function, own)
    entered = [between(program.branch_targets, part.start, part.end) for part in parts]
    for group in (function.landing_pads, labels, seen, *entered):
        leaders.update(positions[address] for address in group if address in positions)
    is_unresolved = any(jump.unresolved for jump in function.jumps.values())
    if is_unresolved:
        leaders.update(_skip_padding(kinds, leader) for leader in list(leaders))
    _form_blocks(program, function, sorted(leaders))
    if is_unresolved:
        _link_orphans(function)


def _skip_padding(kinds: bytes, row: int) -> int:
    while kinds[row] == x86.NOP and row + 1 < len(kinds):
        row += 1
    return row


def _follow_branches(program: Program, function: Function) -> tuple[set[int], list[int]]:
    """The indices at which direct control flow starts a block, and those of indirect jumps."""
    kinds, targets, positions = function.kinds, function.targets, function.positions
    leaders, indirect = {positions[part.start] for part in function.parts}, []
    for row in compress(count(), kinds.translate(IS_CONTROL)):
        kind, target = kinds[row], targets[row]
        if kind in DIRECT_JUMPS:
            if target in positions:
                leaders.add(positions[target])
            elif function.contains(target):
                raise Doubt(f"a jump lands inside an instruction (at {target:#x})")
        elif kind in CALLS:
            function.calls.append(row)
            if kind == x86.CALL and (
                target in program.pc_thunks
                or (target != function.start and function.contains(target))
            ):
                at = function.addresses[row]
                raise Doubt(f"a call that yields the code's own address (at {at:#x})")
            continue
        elif kind == x86.INDIRECT_JMP:
            indirect.append(row)
        elif kind == x86.RIGID:
            raise Doubt(f"an instruction that cannot be moved (at {function.addresses[row]:#x})")
        elif kind == x86.XBEGIN:
            continue
        leaders.add(row + 1)
    leaders.discard(len(kinds))
    return leaders, indirect


def _check_inner_uses(program: Program, function: Function) -> None:
    """A copy is wrong for a program that patches its code, or looks up where it is running."""
    binary, kinds, positions = program.binary, function.kinds, function.positions
    offset = binary.offset_of(function.start) or 0
    if SPLIT_STACK.match(binary.data, offset):
        raise Doubt("it uses split stacks")
    if program.fixed_probes and any(map(function.contains, program.probe_sites)):
        raise Doubt("it has a USDT probe whose note cannot be added to")
    if PATCH_ROOM.match(binary.data, offset):
        raise Doubt("it starts with room for a patch at run time")
    ends_well = kinds[-1] > x86.NOP or binary.read(function.parts[0].end - 2, 2) == x86.UD2
    if not function.unwind and not ends_well:
        raise Doubt("it has no FDE and does not end like code")
    for part in function.parts:
        inner = part.start + (part.start == function.start), part.end
        for address in between(program.pointers.registered, *inner):
            if address in positions:
                raise Doubt(f"a special section lists an address inside it (at {address:#x})")
        for address in between(program.pointers.held, *inner):
            if address in positions and not function.jumps:
                raise Doubt(f"data holds an address inside it (at {address:#x})")
    for row in function.operands:
        target = function.targets[row]
        if target != function.start and function.contains(target):
            if function.opcodes[row] != x86.LEA:
                raise Doubt(f"{DATA_IN_CODE} (at {target:#x})")
            if not function.jumps:
                raise Doubt(f"it takes an address inside itself (at {target:#x})")


def _check_return_addresses(program: Program, function: Function, labels: set[int]) -> None:
    """A garbage collector finds a frame's layout by its return address, as OCaml's does."""
    held = {
        address
        for part in function.parts
        for address in between(program.pointers.held, part.start + 1, part.end + 1)
        if address not in labels and (address < part.end or not program.regions.at(address))
    }
    for row in function.calls if held else ():
        if (address := function.addresses[row] + function.sizes[row]) in held:
            raise Doubt(f"data holds the return address of one of its calls (at {address:#x})")


def _form_blocks(program: Program, function: Function, leaders: list[int]) -> None:
    addresses, kinds, targets = function.addresses, function.kinds, function.targets
    sizes, opcodes, probes = function.sizes, function.opcodes, program.probe_sites
    blocks = function.blocks
    for first, stop in pairwise([*leaders, len(addresses)]):
        row = stop - 1
        kind, last, target, condition = kinds[row], addresses[row], targets[row], opcodes[row]
        end = body_end = last + sizes[row]
        if kind in DIRECT_JUMPS:
            body_end = last
        elif kind < x86.JCC:
            kind = x86.PLAIN
            while row >= first and kinds[row] == x86.NOP and addresses[row] not in probes:
                body_end = addresses[row]
                row -= 1
        blocks.append(
            Block(addresses[first], end, body_end, last, kind, condition, target, first, stop)
        )
    function.block_at = dict(zip(map(addresses.__getitem__, leaders), count()))


def _link_orphans(function: Function) -> None:
    """A block that nothing else leads to is a likely target of an unresolved jump."""
    blocks = function.blocks
    padding = {n for n, b in enumerate(blocks) if b.exit == x86.PLAIN and b.body_end == b.start}
    reached = {target for source, target in function.edges() if source not in padding} | {0}
    orphans = {b.start for n, b in enumerate(blocks) if n not in reached} - function.landing_pads
    for jump in function.jumps.values():
        if jump.unresolved:
            jump.targets = sorted({*jump.targets, *orphans})
