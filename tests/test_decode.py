"""Both instruction readers against iced-x86, which shares nothing with Capstone."""

import random
from pathlib import Path

import pytest
from iced_x86 import Decoder, FlowControl, Mnemonic, OpKind, Register
from toolchain import run, tool

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86 import disassembly
from bolt_py.arch.x86.sweep import sweep_pieces, sweep_slowly
from bolt_py.elf.binary import read_binary
from bolt_py.elf.eh_frame import read_eh_frame

SAMPLE_BYTES = 200_000
COUNTED = (Mnemonic.LOOP, Mnemonic.LOOPE, Mnemonic.LOOPNE, Mnemonic.JRCXZ, Mnemonic.JECXZ)
UNSETTLED = (Mnemonic.INVALID, Mnemonic.RESERVEDNOP)
FORMS = {
    "a 16-bit store after %rip": "66 c7 05 10203040 3412",
    "a 32-bit immediate after %rip": "48 81 3d f0ffffff 78563412",
    "an 8-bit immediate after %rip": "66 0f 3a 0f 05 10000000 04",
    "VEX": "c5 fd 6f 05 10000000  c4 e3 7d 18 05 10000000 01  c5 f8 77",
    "EVEX": "62 f1 fd 48 6f 05 10000000  62 f3 7d 48 25 05 10000000 ff  62 f1 fd 48 6f 40 01",
    "XOP and 3DNow": "8f e8 78 c0 05 10000000 01  0f 0f 05 10000000 9e",
    "a TLS call": "66 48 8d 3d 10000000  66 66 48 e8 10000000",
    "prefixed branches": "f2 e9 10000000  3e 74 f0  2e 0f 85 10000000  3e ff e0  f2 c3  f3 c3",
    "branches without a long form": "e2 f0  e3 10  67 e3 10",
    "xbegin": "c7 f8 10000000  c6 f8 01",
    "an operand relative to %eip": "67 8b 05 10000000",
    "absolute addresses": "8b 04 25 10203040  48 a1 1020304050607080  48 b8 1020304050607080",
    "no-ops and their likes": "90  66 90  41 90  f3 90  66 2e 0f 1f 84 00 00000000  f3 0f 1e fa",
    "indirect branches": "ff 15 10000000  ff 25 10000000  41 ff 14 c4  ff 24 c5 10203040  c2 0800",
}


def kind_of(instruction):
    if instruction.mnemonic in COUNTED or instruction.memory_base == Register.EIP:
        return x86.RIGID
    kinds = {
        x86.JCC: instruction.is_jcc_short_or_near,
        x86.JMP: instruction.is_jmp_short_or_near,
        x86.CALL: instruction.is_call_near,
        x86.INDIRECT_CALL: instruction.is_call_near_indirect,
        x86.INDIRECT_JMP: instruction.is_jmp_near_indirect,
        x86.XBEGIN: instruction.mnemonic == Mnemonic.XBEGIN,
        x86.RET: instruction.mnemonic == Mnemonic.RET,
        x86.NOP: instruction.mnemonic == Mnemonic.NOP and not instruction.is_ip_rel_memory_operand,
    }
    return next((kind for kind, holds in kinds.items() if holds), x86.PLAIN)


def expected_row(instruction, places):
    """Size, kind, condition, target, and the place of the 32-bit displacement that gives it."""
    kind, target, field = kind_of(instruction), -1, 0
    if instruction.op0_kind == OpKind.NEAR_BRANCH64:
        target = instruction.near_branch_target
        field = places.immediate_offset * (places.immediate_size == 4)
    elif instruction.is_ip_rel_memory_operand:
        target, field = instruction.ip_rel_memory_address, places.displacement_offset
    if kind == x86.RIGID:
        return instruction.len, kind
    return instruction.len, kind, kind == x86.JCC and instruction.condition_code - 1, target, field


def compare(pieces):
    """Returns the number of instructions, and the share of the bytes that could be decoded."""
    code, firsts, decoded = x86.decode(pieces)
    columns = (code.address, code.size, code.kind, code.opcode, code.target, code.field)
    rows = list(zip(*(c.tolist() for c in (*columns, code.displacement, code.immediate))))
    listed = disassembly.list_instructions(pieces)
    assert listed.address.tolist() == code.address.tolist()
    has_target, movable = listed.is_branch | listed.uses_rip, code.kind != x86.RIGID
    assert (has_target == (code.target != -1))[movable].all()
    assert (listed.target == code.target)[has_target & movable].all()
    for (start, content), first, last in zip(pieces, firsts, firsts[1:]):
        decoder = Decoder(64, content, ip=start)
        for address, size, kind, opcode, target, field, displacement, immediate in rows[first:last]:
            instruction = decoder.decode()
            places, where = decoder.get_constant_offsets(instruction), f"{instruction}"
            assert instruction.ip == address
            rest = () if kind == x86.RIGID else (kind == x86.JCC and opcode, target, field)
            assert (size, kind, *rest) == expected_row(instruction, places), where
            if places.immediate_size >= 4 and instruction.op0_kind != OpKind.NEAR_BRANCH64:
                assert immediate == places.immediate_offset, where
            if places.displacement_size == 4 and target == -1 and kind != x86.NOP:
                assert (displacement or immediate) == places.displacement_offset, where
    return len(rows), sum(decoded) / sum(len(content) for _, content in pieces)


@pytest.mark.parametrize("name", ["libc.so.6", "libm.so.6", "libstdc++.so.6"])
def test_real_code(name):
    path = Path(run(tool("g++"), f"-print-file-name={name}").stdout.strip())
    binary, pieces, size = read_binary(path), [], 0
    text, fdes = binary.section(".text"), read_eh_frame(binary).fdes
    for fde in random.Random(1).sample(fdes, len(fdes)):
        # The FDE of a signal trampoline starts inside the padding before it.
        if size < SAMPLE_BYTES and fde.start >= text.address and b"S" not in fde.cie.augmentation:
            pieces.append((fde.start, binary.read(fde.start, fde.end - fde.start)))
            size += fde.end - fde.start
    count, share = compare(pieces)
    assert count > 30_000 and share > 0.9


@pytest.mark.parametrize("form", FORMS)
def test_rare_forms(form):
    assert compare([(0x401000, bytes.fromhex(FORMS[form]))])[1] == 1


def test_random_instructions():
    """Left out: branches with a 0x66 prefix, on which Intel and AMD differ, and UNSETTLED."""
    rng, pieces = random.Random(1), []
    leads = [b"", b"\x0f", b"\x0f\x38", b"\x0f\x3a", b"\xc5", b"\xc4\xe2", b"\x62\xf1"]
    while len(pieces) < 20_000:
        prefix = rng.choice([b"", b"", b"\x66", b"\xf2", b"\xf3", b"\x67", b"\x64"])
        content = prefix + rng.choice([b"", b"\x48", b"\x41"]) + rng.choice(leads)
        content += rng.randbytes(1) + rng.choice([b"", b"\x05"]) + rng.randbytes(12)
        instruction = Decoder(64, content).decode()
        is_narrow = 0x66 in content[:3] and instruction.flow_control != FlowControl.NEXT
        if instruction.mnemonic not in UNSETTLED and not is_narrow:
            pieces.append(((1 << 32) + 16 * len(pieces), content[: instruction.len]))
    assert compare(pieces)[1] > 0.8


def test_the_trap_of_clangs_sanitizers():
    assert compare([(0x401000, bytes.fromhex("90 67 0f b9 40 02 0f ff c0 c3"))]) == (4, 1)


def test_predicted_lengths_are_capstones():
    rng = random.Random(1)
    pieces = [rng.randbytes(rng.randrange(1, 12)) for _ in range(20_000)]
    for piece, (ids, sizes) in zip(pieces, sweep_pieces(pieces)):
        assert (ids.tolist(), sizes.tolist()) == tuple(c.tolist() for c in sweep_slowly(piece))


def test_decoding_stops_at_what_is_not_an_instruction():
    pieces = [
        (0x1000, b"\x90\x06\x90"),
        (0x2000, b""),
        (0x3000, b"\xc3\xe8\0\0"),
        (0x4000, b"\xc3"),
    ]
    code, firsts, decoded = x86.decode(pieces)
    assert code.address.tolist() == [0x1000, 0x3000, 0x4000]
    assert (firsts, decoded) == ([0, 1, 1, 2, 3], [1, 0, 1, 1])
