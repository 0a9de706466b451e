"""Indirect jumps in instrumented code.

The jump's table is left as it is. The old address that it yields is looked up in a hash table of
the likely targets; a hit is counted and leads to the copy, and a miss leads where it always did.
So a wrong idea of the targets can lose counts, but cannot change what the program does.
"""

import struct
from dataclasses import dataclass

from bolt_py.arch.x86.engine import disassemble
from bolt_py.arch.x86.snippets import RED_ZONE, Snippet, make_snippet
from bolt_py.elf.address_map import LANDING, LOOKUP, TABLE
from bolt_py.emit.assembler import Assembler
from bolt_py.ir.fixups import Fixup, Space
from bolt_py.ir.function import Block, Function

MULTIPLIER = 0x61C88647
EMPTY = -(1 << 63)
PUSH_EXTENSION = 6 << 3
SAVE_FLAGS, RESTORE_FLAGS = "lahf; seto al", "add al, 0x7f; sahf"  # In %rax; popfq is slow.


@dataclass(frozen=True)
class Table:
    label: int
    bits: int
    slots: list[int]  # The target in each, or 0.
    keeps_flags: bool


def make_table(function: Function, targets: list[int], label: int, keeps_flags: bool) -> Table:
    """Open addressing that never wraps: the table runs on until there is an empty slot."""
    bits = (2 * len(targets) - 1).bit_length()
    slots = [0] * ((1 << bits) + len(targets) + 1)
    for target in targets:
        index = ((target - function.start) * MULTIPLIER & 0xFFFFFFFF) >> 32 - bits
        while slots[index]:
            index += 1
        slots[index] = target
    while len(slots) > (1 << bits) + 1 and not slots[-2]:
        slots.pop()
    return Table(label, bits, slots, keeps_flags)


def push_of_operand(jump: bytes) -> bytes | None:
    """`push X` for `jmp X`, or None if X depends on %rsp or %rip."""
    operand = disassemble(jump, 0)[0][3]
    if any(register in operand for register in ("sp", "ip")):
        return None
    at = jump.index(0xFF)
    prefixes = bytes(byte for byte in jump[:at] if byte not in (0x3E, 0xF2))
    return prefixes + bytes([0xFF, jump[at + 1] & ~0x38 | PUSH_EXTENSION]) + jump[at + 2 :]


def _restore(keeps_flags: bool) -> Snippet:
    flags = f"pop rax; {RESTORE_FLAGS};" * keeps_flags
    source = f"pop rdx; pop rcx; {flags} pop rax; lea rsp, [rsp+{RED_ZONE + 8:#x}]"
    return make_snippet(source, RED_ZONE + 32 + 8 * keeps_flags)


def emit_lookup(
    out: Assembler, function: Function, block: Block, push: bytes, table: Table, counter: int
) -> None:
    """In place of the block's last instruction. Slot i is counted in `counter` + i."""
    origin, saved = block.last, 0x18 + 8 * table.keeps_flags
    out.insert(LOOKUP, make_snippet(f"lea rsp, [rsp-{RED_ZONE:#x}]"), origin)
    out.insert(LOOKUP, Snippet(push, depths=((0, RED_ZONE),)), origin)
    source = f"""
        push rax; {f"{SAVE_FLAGS}; push rax;" * table.keeps_flags} push rcx; push rdx
        mov rax, [rsp+{saved:#x}]; lea rcx, [rip+@]; sub rax, rcx
        imul edx, eax, {MULTIPLIER:#x}; shr edx, {32 - table.bits:#x}; lea rcx, [rip+@]
    probe:
        cmp rax, [rcx+rdx*8]; jne other
        lea rax, [rip+@]; atomic inc qword ptr [rax+rdx*8]
        movsxd rax, dword ptr [rcx+rdx*4+{8 * len(table.slots):#x}]; add rax, rcx; notrack jmp rax
    other:
        inc edx; cmp dword ptr [rcx+rdx*8-0x4], {EMPTY >> 32 & 0xFFFFFFFF:#x}; jne probe
    """
    targets = [
        Fixup(Space.OLD, function.start),
        Fixup(Space.LABEL, table.label),
        Fixup(Space.COUNTERS, 8 * counter),
    ]
    out.insert(LOOKUP, make_snippet(source, RED_ZONE + 8), origin, targets)
    out.insert(LOOKUP, _restore(table.keeps_flags), origin)
    out.copy(block.last, block.end)


def emit_table(out: Assembler, function: Function, table: Table) -> None:
    """The keys, then the distance to each one's landing, then the landings."""
    keys = [target - function.start if target else EMPTY for target in table.slots]
    content = struct.pack(f"<{len(keys)}q", *keys) + bytes(4 * len(keys))
    used = [(index, out.new_label()) for index, target in enumerate(table.slots) if target]
    fields = tuple((8 * len(keys) + 4 * index, 0) for index, _ in used)
    out.label(table.label)
    out.insert(
        TABLE,
        Snippet(content, fields),
        function.start,
        [Fixup(Space.LABEL, label) for _, label in used],
    )
    for index, label in used:
        out.label(label)
        out.insert(LANDING, _restore(table.keeps_flags), table.slots[index])
        out.jump(table.slots[index], table.slots[index])
