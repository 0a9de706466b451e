"""Short runs of new instructions, with the places of the fields that are filled in later."""

import re
from functools import cache
from typing import NamedTuple

from bolt_py.arch.x86.encode import assemble
from bolt_py.arch.x86.engine import disassemble
from bolt_py.arch.x86.operands import NAMES, NO_REGISTER, RAX, RCX, RDX, RIP, Memory, Register

PLACEHOLDER = 0x11111111
FIELD = re.compile(PLACEHOLDER.to_bytes(4, "little"))
UNLOCKED = 0x3E  # A segment prefix with no other effect.
EQUAL, NOT_EQUAL, NOT_BELOW = 4, 5, 3  # Condition codes.
RED_ZONE = 0x80


class Snippet(NamedTuple):
    code: bytes
    fields: tuple[tuple[int, int], ...] = ()  # Each field's offset, and what it counts from.
    locks: tuple[int, ...] = ()
    depths: tuple[tuple[int, int], ...] = ((0, 0),)  # From each offset on, how far %rsp has moved.


@cache
def make_snippet(source: str, depth: int = 0) -> Snippet:
    """Assemble code whose stack depth can be read from top to bottom.

    `[rip+@]` and `call @` are filled in later, and `atomic` marks an increment of a counter.
    """
    source = source.replace("call @", f".byte 0xe8; .long {PLACEHOLDER:#x}")
    source = source.replace("@", hex(PLACEHOLDER)).replace("atomic", f".byte {UNLOCKED:#x};")
    code = assemble(source.replace("notrack", ".byte 0x3e;"))
    fields, locks, depths = [], [], [(0, depth)]
    for offset, size, mnemonic, operands in disassemble(code, 0):
        end = offset + size
        found = FIELD.finditer(code[offset:end][::-1])  # A ModRM byte may look like part of one.
        fields += sorted((end - each.end(), end) for each in found)
        if mnemonic == "inc" and code[offset] == UNLOCKED:
            locks.append(offset)
        if mnemonic.startswith(("push", "pop")):
            depth += 8 if mnemonic.startswith("push") else -8
        elif mnemonic == "lea" and operands.startswith("rsp, [rsp"):
            depth -= int(operands[9:-1].replace(" ", ""), 0)
        if depth != depths[-1][1] and end < len(code):
            depths.append((end, depth))
    return Snippet(code, tuple(fields), tuple(locks), tuple(depths))


def through_slot(is_jump: bool) -> Snippet:
    return make_snippet(f"{'jmp' if is_jump else 'call'} qword ptr [rip+@]")


def push_immediate() -> Snippet:
    return make_snippet("push @")


def push_address(register: int | None) -> Snippet:
    """With no register free, one waits below the stack, where a call leaves nothing in use."""
    if register is None:
        stored = "mov [rsp-0x10], rax; lea rax, [rip+@]; mov [rsp-0x8], rax; mov rax, [rsp-0x10]"
        return make_snippet(f"{stored}; push qword ptr [rsp-0x8]")
    return make_snippet(f"lea {NAMES[register]}, [rip+@]; push {NAMES[register]}")


def drop_word() -> Snippet:
    """It leaves the flags alone."""
    return make_snippet("lea rsp, [rsp+0x8]")


def one_byte_nop() -> Snippet:
    return make_snippet("nop")


def compare_callee(operand: Register | Memory, is_immediate: bool) -> Snippet:
    """Against a function's address. An operand that counts from %rip has a field too."""
    text = _text(operand)
    return make_snippet(f"cmp {text}, @" if is_immediate else f"lea r11, [rip+@]; cmp r11, {text}")


def compare_target(operand: Register | Memory, borrowed: int | None) -> Snippet:
    """Against a label: an immediate, or in a register that then gets its own address back."""
    if borrowed is None:
        return compare_callee(operand, True)
    load = f"lea {NAMES[borrowed]}, [rip+@]"
    return make_snippet(f"{load}; cmp {NAMES[borrowed]}, {_text(operand)}; {load}")


def compare_index(memory: Memory, length: int) -> Snippet:
    return make_snippet(f"cmp {NAMES[memory.indexer]}, {length:#x}")


def compare_base(memory: Memory, free: int | None) -> Snippet:
    """Against a table's address. With no register free, one waits at the red zone's far end."""
    spare = next(r for r in (RAX, RCX, RDX) if r not in memory[:2]) if free is None else free
    name, slot = NAMES[spare], f"[rsp-{RED_ZONE:#x}]"
    source = f"lea {name}, [rip+@]; cmp {NAMES[memory.base]}, {name}"
    return make_snippet(
        source if free is not None else f"mov {slot}, {name}; {source}; mov {name}, {slot}"
    )


def displaced(code: bytes) -> Snippet:
    """An instruction with a scaled index, with a 32-bit displacement that is filled in later."""
    at = next(i for i, byte in enumerate(code) if byte in (0x63, 0x8B, 0xFF)) + 1
    has_base = code[at] >> 6 != 0 or code[at + 1] & 7 != 5
    head = code[:at] + bytes([code[at] & 0x3F | 0x80 * has_base, code[at + 1]])
    return Snippet(head + bytes(4), ((len(head), len(head) + 4),))


def _text(operand: Register | Memory) -> str:
    if isinstance(operand, Register):
        return NAMES[operand.number]
    if operand.base == RIP:
        return "qword ptr [rip+@]"
    terms = [NAMES[operand.base]] * (operand.base != NO_REGISTER)
    terms += [f"{NAMES[operand.indexer]}*{operand.scale}"] * (operand.indexer != NO_REGISTER)
    return f"qword ptr [{'+'.join(terms)}{operand.offset:+#x}]"
