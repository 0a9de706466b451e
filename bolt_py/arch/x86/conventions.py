"""Which instructions name %r11, in bulk. The ABI passes nothing in it, but other conventions do."""

import numpy as np

from bolt_py.arch.x86.decode import LEA, Instructions
from bolt_py.arch.x86.operands import R11, RSP
from bolt_py.arch.x86.sweep import byte_set
from bolt_py.arrays import Bools, Ints

LOW_BITS = R11 & 7
PUSH, POP, LOAD_NUMBER = (opcode + LOW_BITS for opcode in (0x50, 0x58, 0xB8))
XOR = 0x31
_SETS_REGISTER = byte_set(0x0F, 0x63, 0x69, 0x6B, 0x8B, LEA)
_SETS_OPERAND = byte_set(0x0F, 0x88, 0x89, 0xC7)


def find_r11_uses(data: bytes, offsets: Ints, code: Instructions) -> tuple[Bools, Bools]:
    """Whether each names %r11, and whether it may read it. `offsets` says where each lies."""
    byte, opcode = np.frombuffer(data, np.uint8), code.opcode
    modrm, sib = (byte.take(offsets + code.modrm + step, mode="clip") for step in (0, 1))
    has_modrm, is_high = code.modrm > 0, code.rex & 1 == 1
    has_sib = has_modrm & (modrm < 0xC0) & (modrm & 7 == RSP)
    is_register = has_modrm & (code.register == R11)
    is_operand = has_modrm & is_high & (np.where(has_sib, sib, modrm) & 7 == LOW_BITS)
    is_index = has_sib & (code.rex & 2 != 0) & (sib >> 3 & 7 == LOW_BITS)
    is_cleared = (opcode == XOR) & is_register & is_operand & (modrm >= 0xC0)
    reads = is_register & ~_SETS_REGISTER[opcode]
    reads |= is_operand & ((modrm < 0xC0) | ~_SETS_OPERAND[opcode])
    reads = (reads & ~is_cleared) | is_index | (is_high & (opcode == PUSH))
    return reads | is_register | is_operand | (is_high & np.isin(opcode, (POP, LOAD_NUMBER))), reads
