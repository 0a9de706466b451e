"""What each instruction does with the stack pointer and the frame pointer, in bulk."""

from typing import Any, NamedTuple

import numpy as np

from bolt_py.arch.x86.decode import LEA, NOP, Instructions
from bolt_py.arch.x86.operands import RBP, RSP
from bolt_py.arch.x86.sweep import byte_set
from bolt_py.arrays import Bools, Ints, windows

WORD = 8  # Of a return address, and of a saved frame pointer.
NO_OFFSET = -(1 << 40)

_WRITES_RM = byte_set(0x01, 0x09, 0x11, 0x19, 0x21, 0x29, 0x31, 0x81, 0x83, 0x87, 0x89, 0xC7, 0xFF)
_WRITES_REG = byte_set(0x03, 0x0B, 0x13, 0x1B, 0x23, 0x2B, 0x33, 0x87, 0x8B, LEA)
_USES_STACK = byte_set(
    range(0x50, 0x60), 0x68, 0x6A, 0x8F, 0x94, 0x9C, 0x9D, 0xBC, 0xC8, 0xC9, 0xE8, 0xFF
)
# ModRM bytes that may name %rsp or %rbp, as an operand or as a base.
_NAMES_STACK = np.array(
    [m & 7 == RSP or (m & 7 == RBP and m >= 0x40) or m >> 3 & 6 == RSP for m in range(256)]
)


class StackUse(NamedTuple):
    """Parallel arrays. A depth is the number of bytes from %rsp up to the return address."""

    growth: Ints  # Of the depth.
    restores: Bools  # It sets %rsp from the frame pointer; `growth` then counts from there.
    unsettles: Bools  # It changes %rsp by an amount that the code does not show.
    switches: Bools  # It gives %rsp a value that need not be of this stack.
    sets_frame: Bools  # It copies %rsp to %rbp.
    stack_copy: Ints  # One more than the number of the register that it copies %rsp to, or 0.
    stack_offset: Ints  # From %rsp, of what it reads, writes or takes the address of.
    frame_offset: Ints  # The same from %rbp.
    stores: Bools  # It writes its operand.
    copies_frame: Bools  # It makes a value of %rbp.


def find_stack_use(data: bytes, offsets: Ints, code: Instructions) -> StackUse:
    """`offsets` says where each instruction lies in `data`."""
    modrm = np.frombuffer(data, np.uint8).take(offsets + code.modrm, mode="clip")
    is_operand = _NAMES_STACK[modrm] & (code.modrm > 0)
    rows = np.flatnonzero(is_operand | _USES_STACK[code.opcode])
    columns: list[Any] = []
    for column in _find_use(data, offsets[rows], code[rows]):
        columns.append(np.zeros(len(offsets), column.dtype))
        columns[-1][rows] = column
    use = StackUse(*columns)
    is_other = np.ones(len(offsets), bool)
    is_other[rows] = False
    use.stack_offset[is_other] = use.frame_offset[is_other] = NO_OFFSET
    return use


def read_bases(data: bytes, offsets: Ints, code: Instructions) -> tuple[Ints, Ints]:
    """The base register of each memory operand that has a displacement, or -1; and that."""
    byte, word, at = np.frombuffer(data, np.uint8), windows(data, "<i4"), offsets + code.modrm
    mode, has_sib = byte[at] >> 6, byte[at] & 7 == RSP
    base = byte.take(at + has_sib, mode="clip") & 7 | (code.rex & 1) << 3
    after = np.minimum(at + 1 + has_sib, len(word) - 1)
    number = np.where(mode == 1, byte[after].view(np.int8), word[after]).astype(np.int64)
    return np.where((code.modrm > 0) & (mode > 0) & (mode < 3), base, -1), number


def _find_use(data: bytes, offsets: Ints, code: Instructions) -> StackUse:
    byte, word = np.frombuffer(data, np.uint8), windows(data, "<i4")
    opcode, rex, at = code.opcode, code.rex, offsets + code.modrm
    modrm = np.where((code.modrm > 0) & (code.kind != NOP), byte.take(at, mode="clip"), 0xC0)
    mode, extension, sib = modrm >> 6, modrm >> 3 & 7, byte.take(at + 1, mode="clip")
    is_low, has_sib = rex & 1 == 0, (mode != 3) & (modrm & 7 == RSP)
    after = np.minimum(at + 1 + has_sib, len(word) - 1)
    is_byte = (mode == 1) | ((mode == 3) & (opcode == 0x83))
    number = np.where(is_byte, byte[after].view(np.int8), word[after] * (mode > 0)).astype(np.int64)
    is_plain = is_low & (opcode != 0x62)  # EVEX scales its displacements.
    on_stack = is_plain & has_sib & (sib == 0x24) & (rex & 2 == 0)
    on_frame = is_plain & (modrm & 7 == RBP) & (mode > 0) & (mode < 3)

    is_group = (opcode == 0x81) | (opcode == 0x83)
    writes = _WRITES_RM[opcode] & ~(is_group & (extension == 7))
    writes &= (opcode != 0xFF) | (extension < 2)
    operand = np.where(mode == 3, modrm & 7 | (rex & 1) << 3, -1)
    is_move = ((opcode == 0x89) | (opcode == 0x8B)) & (rex & 8 != 0)
    source = np.where(opcode == 0x89, code.register, operand)
    target = np.where(opcode == 0x89, operand, code.register)
    changes = (writes & (operand == RSP)) | (_WRITES_REG[opcode] & (code.register == RSP))
    changes |= is_low & byte_set(0x5C, 0x94, 0xBC, 0xC8)[opcode]
    pushes = (opcode & 0xF8 == 0x50) | byte_set(0x68, 0x6A, 0x9C)[opcode]
    pushes |= (opcode == 0xFF) & (extension == 6)
    pushes |= (opcode == 0xE8) & (code.target == code.address + code.size)
    pops = (opcode & 0xF8 == 0x58) | (opcode == 0x9D) | ((opcode == 0x8F) & (extension == 0))
    adds, subtracts = (changes & is_group & (extension == wanted) for wanted in (0, 5))
    is_lea, leaves = changes & (opcode == LEA), opcode == 0xC9
    shifts = adds | (is_lea & (on_stack | on_frame))
    restores = leaves | (is_lea & on_frame) | (changes & is_move & (source == RBP))
    unsettles = changes & ~(shifts | subtracts | restores)
    is_local = is_group | (opcode == 0x29) | (opcode == 0x2B)  # Aligning, or alloca.

    copies = is_move & (source == RSP)
    is_fence = is_group & (byte[offsets] == 0xF0)  # Compilers lock a no-op on the top word.
    return StackUse(
        growth=WORD * (pushes.astype(np.int64) - (pops | leaves))
        + number * subtracts
        - number * shifts,
        restores=restores,
        unsettles=unsettles,
        switches=unsettles & ~is_local,
        sets_frame=copies & (target == RBP),
        stack_copy=(target + 1) * copies,
        stack_offset=np.select(
            [on_stack & ~changes & ~is_fence, pops | copies], [number, 0], NO_OFFSET
        ),
        frame_offset=np.where(on_frame & ~changes, number, NO_OFFSET),
        stores=writes & (mode != 3),
        copies_frame=is_move & (source == RBP) & (target != RSP),
    )
