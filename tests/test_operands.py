"""The registers that an instruction uses, against iced-x86. Ours may only err on the safe side."""

import random
from pathlib import Path

from iced_x86 import (
    Decoder,
    FlowControl,
    InstructionInfoFactory,
    Mnemonic,
    OpAccess,
    Register,
    RegisterExt,
)
from toolchain import run, tool

from bolt_py.arch.x86.operands import read_operation
from bolt_py.elf.binary import read_binary

READS = (OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
UNSETTLED = (Mnemonic.INVALID, Mnemonic.RESERVEDNOP, Mnemonic.SYSENTER)
HINTS = (Mnemonic.PREFETCHIT0, Mnemonic.PREFETCHIT1)  # Capstone takes them for no-ops.
FACTORY = InstructionInfoFactory()


def used_registers(instruction):
    """Those that are read; written; and always written in whole."""
    reads = writes = overwrites = 0
    for used in FACTORY.info(instruction).used_registers():
        if RegisterExt.is_gpr(used.register):
            bit = 1 << RegisterExt.full_register(used.register) - Register.RAX
            is_whole = RegisterExt.size(used.register) >= 4
            reads |= bit * (used.access in READS)
            writes |= bit * (used.access in WRITES)
            overwrites |= bit * (is_whole and used.access in (OpAccess.WRITE, OpAccess.READ_WRITE))
    return reads, writes, overwrites


def find_errors(instructions):
    """One instruction of each mnemonic on which we are too bold, and the share that is exact."""
    errors, exact = {}, 0
    for code, instruction in instructions.items():
        ours, (reads, writes, overwrites) = read_operation(code), used_registers(instruction)
        if (
            instruction.mnemonic == Mnemonic.SBB
            and instruction.op0_register == instruction.op1_register
        ):
            reads &= ours.reads  # The result is 0 or -1, whatever the register held.
        if reads & ~ours.reads or writes & ~ours.writes or ours.overwrites & ~overwrites:
            errors[instruction.mnemonic] = f"{instruction}"
        exact += (ours.reads, ours.writes) == (reads, writes)
    return list(errors.values()), exact / len(instructions)


def test_the_instructions_of_libc():
    """One of each form and choice of registers."""
    libc = read_binary(Path(run(tool("gcc"), "-print-file-name=libc.so.6").stdout.strip()))
    text, forms = libc.content(libc.section(".text")), {}
    for each in Decoder(64, text):
        forms[each.code, each.op0_register, each.op1_register, each.memory_base] = each
    errors, exact = find_errors({text[each.ip : each.next_ip]: each for each in forms.values()})
    assert len(forms) > 5000 and errors == [] and exact > 0.9


def is_ordinary(instruction):
    """Far transfers and entries into the kernel use the stack in ways that no walk follows."""
    is_far = instruction.is_call_far_indirect or instruction.flow_control == FlowControl.RETURN
    return not (is_far or instruction.is_privileged or instruction.mnemonic in UNSETTLED + HINTS)


def test_random_instructions():
    """Of those that Capstone decodes: a function with any other stays."""
    rng, found = random.Random(1), {}
    leads = [b"", b"\x0f", b"\x0f\x38", b"\x0f\x3a", b"\xc5", b"\xc4\xe2", b"\x62\xf1"]
    while len(found) < 10_000:
        code = rng.choice([b"", b"", b"\x66", b"\xf2", b"\xf3"]) + rng.choice(
            [b"", b"\x48", b"\x41"]
        )
        code += rng.choice(leads) + rng.randbytes(12)
        each = Decoder(64, code).decode()
        if is_ordinary(each) and read_operation(code[: each.len]).mnemonic:
            found[code[: each.len]] = each
    assert find_errors(found)[0] == []
