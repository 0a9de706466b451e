"""Lifting functions: decoding, and basic blocks."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, count, pairwise

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.flags import flag_effects
from bolt_py.arrays import between
from bolt_py.ir.function import Block, Function
from bolt_py.ir.reasons import Doubt, Reason
from bolt_py.lift.jump_tables import resolve_jumps
from bolt_py.lift.program import Program
from bolt_py.lift.traits import Trait
from bolt_py.lift.unwind import read_unwind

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
    columns = (code.kind, code.size, code.opcode, flag_effects(code.id))
    small = [column.astype(np.uint8).tobytes() for column in columns]
    has_operand = ((code.field > 0) & (code.kind == x86.PLAIN)).tobytes()
    done = 0
    for index, parts in zip(indices, families):
        low, done = done, done + len(parts)
        try:
            for part, size in zip(parts, decoded[low:done]):
                if part.pin:
                    raise Doubt(*part.pin)
                if size < part.end - part.start:
                    raise Doubt(Reason.DATA_IN_CODE, part.start + size)
            own = slice(firsts[low], firsts[done])
            addresses = code.address[own].tolist()
            kinds, sizes, opcodes, effects = (column[own] for column in small)
            function = Function(
                index=index,
                parts=parts,
                code=b"".join(piece for _, piece in pieces[low:done]),
                addresses=addresses,
                targets=code.target[own].tolist(),
                kinds=kinds,
                sizes=sizes,
                opcodes=opcodes,
                effects=effects,
                operands=list(compress(count(), has_operand[own])),
                positions=dict(zip(addresses, count())),
                unwind=read_unwind(program, parts),
            )
            _lift(program, function, (seen_targets or {}).get(index, ()))
            if program.has_trait(index, Trait.UNSOUND):
                raise Doubt(Reason.DATA_IN_CODE)
            yield index, function
        except Doubt as doubt:
            yield index, doubt


def _lift(program: Program, function: Function, seen: Iterable[int]) -> None:
    parts = function.parts
    positions = function.positions
    kinds = function.kinds
    unwind = function.unwind
    leaders, indirect = _follow_branches(function)
    if unwind:
        pads = {site.landing_pad for site in unwind.sites}
        function.landing_pads = {pad for pad in pads if function.contains(pad)}
        if stray := function.landing_pads - positions.keys():
            raise Doubt(
                Reason.BAD_LSDA, detail=f"the landing pad {min(stray):#x} is inside an instruction"
            )
    if indirect:
        resolve_jumps(program, function, indirect)
    labels = {target for table in function.tables if table.jumps for target in table.targets}
    entered = [between(program.branch_targets, part.start, part.end) for part in parts]
    for group in (function.landing_pads, labels, seen, *entered):
        leaders.update(positions[address] for address in group if address in positions)
    is_unresolved = any(jump.unresolved for jump in function.jumps.values())
    if is_unresolved:
        leaders.update(_skip_padding(kinds, leader) for leader in list(leaders))
    for row in leaders if bytes([1, x86.LOCK]) in function.code else ():
        if (
            row
            and function.kinds[row - 1] == x86.PLAIN
            and function.opcodes[row - 1] & 0xF0 == 0x70
        ):
            raise Doubt(Reason.JUMP_INTO_INSTRUCTION, function.addresses[row] + 1)  # Over a lock.
    _form_blocks(program, function, sorted(leaders))
    if is_unresolved:
        _link_orphans(function)


def _skip_padding(kinds: bytes, row: int) -> int:
    while kinds[row] == x86.NOP and row + 1 < len(kinds):
        row += 1
    return row


def _follow_branches(function: Function) -> tuple[set[int], list[int]]:
    """The indices at which direct control flow starts a block, and those of indirect jumps."""
    kinds, targets, positions = function.kinds, function.targets, function.positions
    leaders, indirect = {positions[part.start] for part in function.parts}, []
    for row in compress(count(), kinds.translate(IS_CONTROL)):
        kind, target = kinds[row], targets[row]
        if kind in DIRECT_JUMPS:
            if target in positions:
                leaders.add(positions[target])
            elif function.contains(target):
                raise Doubt(Reason.JUMP_INTO_INSTRUCTION, target)
        elif kind in CALLS:
            function.calls.append(row)
            continue
        elif kind == x86.INDIRECT_JMP:
            indirect.append(row)
        elif kind == x86.RIGID:
            raise Doubt(Reason.RIGID, function.addresses[row])
        elif kind == x86.XBEGIN:
            continue
        leaders.add(row + 1)
    leaders.discard(len(kinds))
    return leaders, indirect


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
    padding = {n for n, b in enumerate(blocks) if b.is_padding}
    reached = {target for source, target in function.edges() if source not in padding} | {0}
    orphans = {b.start for n, b in enumerate(blocks) if n not in reached} - function.landing_pads
    for jump in function.jumps.values():
        if jump.unresolved:
            jump.targets = sorted({*jump.targets, *orphans})
