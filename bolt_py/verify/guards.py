"""Guards, and dispatch through cloned tables: whatever a guard turns away is done as before."""

import numpy as np

from bolt_py.arch.x86 import disassembly
from bolt_py.arch.x86.operands import NO_REGISTER, RSP, Memory, Register
from bolt_py.arrays import ints
from bolt_py.elf import address_map as maps
from bolt_py.elf import constants as c
from bolt_py.verify.flow import Flow
from bolt_py.verify.old_instructions import Instruction, OldInstructions, read_instructions
from bolt_py.verify.subject import read_integers

SPILL = Memory(RSP, NO_REGISTER, 1, -0x80, 8)
MAX_ENTRIES = 1 << 20


def check_guards(flow: Flow, old: OldInstructions) -> None:
    """Before the flow is checked, since it learns here which code must not be jumped into."""
    subject, code, (kinds, sizes, olds) = flow.subject, flow.code, flow.subject.map.pieces.T
    for piece in np.flatnonzero(kinds == maps.DISPATCH).tolist():
        _check_dispatch(flow, old, piece)
    guards = np.flatnonzero(kinds == maps.GUARD)
    starts, following = subject.piece_starts[guards], np.minimum(guards + 1, len(kinds) - 1)
    sound = np.isin(kinds[following], (maps.GUARD, maps.ENTER, maps.DISPATCH)) & (
        olds[following] == olds[guards]
    )
    sound &= ints([old.at(site).target is None for site in olds[guards].tolist()]) == 1
    sound &= (kinds[following] != maps.GUARD) | (
        kinds[np.minimum(guards + 2, len(kinds) - 1)] == maps.DISPATCH
    )
    subject.require(sound & (guards < following), starts, "the guard guards nothing")
    jumps = code.listing[np.searchsorted(code.listing.address, starts + sizes[guards]) - 1]
    is_plain = (jumps.kind == disassembly.JCC) & (
        kinds[subject.pieces_at(jumps.target)] == maps.COPY
    )
    subject.require(is_plain, starts, "the guard does not fall back on a plain copy")
    flow.require(starts, jumps.target, olds[guards], "the guard", is_local=True)


def _check_dispatch(flow: Flow, old: OldInstructions, piece: int) -> None:
    subject, code = flow.subject, flow.code
    start, site = int(subject.piece_starts[piece]), int(subject.map.pieces[piece, 2])
    before, (load,) = old.at(site), read_instructions(subject.read_piece(piece), start)
    was, now = before.operation.operands[-1:], load.operation.operands[-1:]
    memory = was[0] if was and isinstance(was[0], Memory) else SPILL
    is_alike = (
        load.mnemonic == before.mnemonic
        and load.operation.operands[:-1] == before.operation.operands[:-1]
    )
    is_alike &= subject.read_piece(piece)[0] == subject.original.read(site, 1)[0]
    is_alike &= (
        memory.size == memory.scale == {"movsxd": 4, "mov": 8, "jmp": 8}.get(before.mnemonic)
    )
    if (
        not is_alike
        or not now
        or not isinstance(now[0], Memory)
        or now[0]._replace(offset=memory.offset) != memory
    ):
        raise subject.error_at(
            start, "the instruction is not its old load with another displacement"
        )
    code.old_size[np.searchsorted(code.listing.address, start)] = before.end - site
    length = _read_length(flow, piece - 1, memory)
    base = _read_base(flow, piece, before, memory) if memory.base != NO_REGISTER else 0
    table, clone, size = base + memory.offset, base + now[0].offset, memory.size * length
    is_fixed = any(
        0 <= table - s.address <= s.file_size - size and not s.flags & c.PF_W
        for s in subject.original.loads
    )
    is_fixed &= memory.size == 4 or not subject.original.is_position_independent
    if not is_fixed or not 0 <= clone - subject.tables.address <= subject.tables.file_size - size:
        raise subject.error_at(start, "the table or its clone is not constant")
    steps, origin = memory.size * np.arange(length), table * (memory.size == 4)
    olds = origin + read_integers(subject.original, table + steps, f"<i{memory.size}")
    news = origin + read_integers(subject.output, clone + steps, f"<i{memory.size}")
    flow.defer(np.full(length, start), news, olds, "the cloned table's entry")
    onward = news if load.mnemonic == "jmp" else ints([load.end])
    subject.require(
        ~flow.reads_flags(onward),
        np.full(len(onward), start),
        "the guard overwrites flags that are in use",
    )


def _read_guard(flow: Flow, piece: int) -> list[Instruction]:
    subject = flow.subject
    is_guard = subject.map.pieces[piece, 0] == maps.GUARD
    return (
        read_instructions(subject.read_piece(piece), int(subject.piece_starts[piece]))
        if is_guard
        else []
    )


def _read_length(flow: Flow, piece: int, memory: Memory) -> int:
    code = _read_guard(flow, piece)
    is_check = [each.mnemonic for each in code] == ["cmp", "jae"]
    length = code[0].second if is_check and code[0].first == Register(memory.indexer, 8) else None
    if isinstance(length, int) and 0 < length <= MAX_ENTRIES:
        return length
    raise flow.subject.error_at(
        int(flow.subject.piece_starts[piece + 1]), "no guard keeps the index inside the clone"
    )


def _read_base(flow: Flow, piece: int, load: Instruction, memory: Memory) -> int:
    """The value of the base register: a guard compares it, or a `lea` has just set it."""
    subject, code, base = flow.subject, flow.code, Register(memory.base, 8)
    if guard := _read_guard(flow, piece - 2):
        spare = guard[-3].first if len(guard) > 2 else None
        is_free = load.mnemonic != "jmp" and spare == load.first
        if [each.mnemonic for each in guard] == ["mov", "lea", "cmp", "mov", "jne"]:
            spare = guard[1].first
            is_free = (guard[0].operation.operands, guard[3].operation.operands) == (
                (SPILL, spare),
                (spare, SPILL),
            )
            guard = [guard[1], guard[2], guard[4]]
        is_free &= (
            isinstance(spare, Register) and spare.size == 8 and spare.number not in memory[:2]
        )
        is_check = [each.mnemonic for each in guard] == ["lea", "cmp", "jne"] and guard[
            1
        ].operation.operands == (base, spare)
        if is_free and is_check and (table := guard[0].from_rip):
            return table
    else:
        row = int(np.searchsorted(code.listing.address, subject.piece_starts[piece - 1]))
        while (
            row > 0
            and code.role[row - 1] == maps.COPY
            and code.listing.kind[row - 1] <= disassembly.LEA
        ):
            code.is_inner[row], row = True, row - 1
            at, size = int(code.listing.address[row]), int(code.listing.size[row])
            (here,) = read_instructions(subject.output.read(at, size), at)
            if here.operation.writes >> memory.base & 1:
                if here.mnemonic == "lea" and here.first == base and (table := here.from_rip):
                    return table
                break
    raise subject.error_at(int(subject.piece_starts[piece]), "nothing shows which table is cloned")
