"""Mutation tests: each kind of fault is put into a sound output, and the verifier must name it.

Victims are found through the address map and with iced-x86, so no test depends on a layout.
"""

import io
import random
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pytest
from elftools.dwarf.callframe import FDE, CallFrameInfo
from elftools.dwarf.structs import DWARFStructs
from iced_x86 import Decoder, FlowControl, Mnemonic
from mutants import Mutant, roomy_maps
from toolchain import PROGRAMS, build, optimize, run, tool

from bolt_py import pipeline
from bolt_py.elf import address_map as maps
from bolt_py.elf import constants as c
from bolt_py.elf.symbols import SYMBOL, read_symbols
from bolt_py.errors import BadInputError, VerificationError
from bolt_py.options import OptimizeOptions
from bolt_py.verify.values import holds_immediate

LINKS = {"pie": ["-fPIE", "-pie"], "fixed": ["-fno-pie", "-no-pie", "-Wl,--emit-relocs"]}
PT_GNU_STACK = 0x6474E551
OMIT, PCREL = 0xFF, 0x10
FLIPS = 150


@pytest.fixture(scope="module", params=LINKS)
def sound(request, tmp_path_factory):
    """Its calls stay calls. test_evidence.py has the faults of inlined ones."""
    path = tmp_path_factory.mktemp("sound") / "app"
    with roomy_maps():
        return optimize(build(PROGRAMS / "assorted.cpp", path, *LINKS[request.param]), inline=False)


@pytest.fixture
def mutant(sound, tmp_path):
    return Mutant(sound, tmp_path)


@pytest.fixture
def inlined(sound, tmp_path):
    with roomy_maps():
        return Mutant(
            optimize(Path(shutil.copy(sound.original, tmp_path)), sound.profile), tmp_path
        )


def is_conditional(instruction):
    return instruction.flow_control == FlowControl.CONDITIONAL_BRANCH


def is_call(instruction):
    return instruction.is_call_near


def test_a_sound_output_is_accepted_whole(mutant):
    result = mutant.check()
    assert result.instructions == sum(kind != maps.PADDING for _, kind, _ in mutant.code)
    assert result.patches == len(mutant.map.patches)
    mutant.sound.assert_same()


def test_a_stripped_output_is_accepted(sound, tmp_path):
    run(tool("strip"), sound.path, "-o", tmp_path / "stripped")
    assert pipeline.check(sound.original, tmp_path / "stripped") == sound.result.checked


def test_changed_immediate(mutant):
    victim = mutant.first("twig", lambda i: i.mnemonic == Mnemonic.IMUL)
    mutant.add(victim.next_ip - 4, 4, 1)
    old = mutant.symbols["twig"] + victim.ip - mutant.entry("twig")
    mutant.assert_refused(rf"\(from {old:#x}\): the instruction differs", "twig", victim.ip)


def test_changed_opcode(mutant):
    victim = mutant.first("pick", lambda i: i.mnemonic == Mnemonic.RET)
    mutant.write(victim.ip, b"\x90")
    mutant.assert_refused("the instruction differs", "pick", victim.ip)


def test_changed_rip_relative_operand(mutant):
    victim = mutant.first("twig", lambda i: i.is_ip_rel_memory_operand)
    mutant.add(victim.next_ip - 4, 4, mutant.symbols["total"] - victim.ip_rel_memory_address)
    mutant.assert_refused("RIP-relative operand has another address", "twig", victim.ip)


@pytest.mark.parametrize("miss", ["another block", "inside an instruction"])
def test_wrong_branch_target(mutant, miss):
    victim = mutant.first("pick", is_conditional)
    mutant.aim(victim, victim.next_ip if miss == "another block" else victim.ip + 1)
    mutant.assert_refused("the branch leads to", "pick", victim.ip)


@pytest.mark.parametrize(("bit", "problem"), [(1, "leads to"), (2, "tests another condition")])
def test_wrong_condition(mutant, bit, problem):
    victim = mutant.first("pick", is_conditional)
    opcode = victim.ip + (victim.len > 2)
    mutant.write(opcode, bytes([mutant.read(opcode, 1)[0] ^ bit]))
    mutant.assert_refused(problem, "pick", victim.ip)


def test_wrong_fall_through(mutant):
    """An instruction is dropped, and the map says so: all that remains is a true copy."""
    branch = mutant.first("pick", is_conditional)
    dropped = next(i for i, kind, _ in mutant.code if i.ip > branch.ip and kind == maps.COPY)
    index = mutant.map.new_addresses.tolist().index(dropped.ip)
    mutant.keep_pieces([*range(index + 1), *range(index, len(mutant.map.pieces))])
    pieces = mutant.map.pieces
    pieces[index, :2] = maps.PADDING, dropped.len
    pieces[index + 1, 1:] += -dropped.len, dropped.len
    mutant.write(dropped.ip, b"\x90" * dropped.len)
    mutant.assert_refused("the fall-through leads to", "pick", branch.ip)


def test_wrong_jump_target(mutant):
    victim = next(i for i in mutant.copies("_start") if i.is_jmp_short_or_near)
    mutant.aim(victim, mutant.entry("_start"))
    mutant.assert_refused("leads to", "_start", victim.ip - 15, 16)


def test_wrong_call_target(mutant):
    victim = mutant.first("catcher", is_call)
    mutant.aim(victim, mutant.entry("leaf"))
    mutant.assert_refused("the call leads to", "catcher", victim.ip)


def test_wrong_got_slot(mutant):
    victim = next(
        i for i, kind, _ in mutant.code if kind == maps.GOT_CALL and i in mutant.copies("main")
    )
    mutant.add(victim.next_ip - 4, 4, 8)
    mutant.assert_refused("GOT slot", "main", victim.ip)


def test_wrong_jump_table_entry(mutant):
    distances, inside = mutant.patches(maps.TABLE_ENTRY), {i.ip for i in mutant.copies("dispatch")}
    table = distances or [(place, 0) for place, _ in mutant.patches(maps.POINTER)]
    size = 4 if distances else 8
    entries = {
        mutant.read(place, size): place
        for place, base in table
        if base + int.from_bytes(mutant.read(place, size), "little", signed=True) in inside
    }
    (_, victim), (other, _), *_ = entries.items()
    mutant.write(victim, other)
    mutant.assert_refused("leads to", "dispatch", victim)


def test_wrong_entry_patch(mutant):
    victim = next(at for at, _ in mutant.patches(maps.ENTRY) if at >= mutant.symbols["leaf"])
    mutant.add(victim + 1, 4, mutant.entry("twig") - mutant.entry("leaf"))
    mutant.assert_refused("the entry patch leads to", "leaf", victim)


def test_wrong_patched_call(mutant):
    victim = next(
        at for at, _ in mutant.patches(maps.DISPLACEMENT) if at > mutant.symbols["unused"]
    )
    mutant.add(victim, 4, mutant.entry("twig") - mutant.entry("pick"))
    mutant.assert_refused("the patched branch leads to", "unused", victim)


def test_wrong_unwind_row(mutant):
    call = mutant.first("catcher", is_call)
    frame, fde = mutant.fde_at(call.ip)
    def_cfa_offset = frame.data.index(b"\x0e", *fde.program)
    mutant.add(frame.address + def_cfa_offset + 1, 1, 8)
    mutant.assert_refused("the unwind row differs", "catcher", fde.start, call.next_ip - fde.start)


def test_shortened_fde(mutant):
    frame, fde = mutant.fde_at(mutant.entry("leaf"))
    mutant.add(frame.address + fde.offset + 12, 4, -1)
    mutant.assert_refused("lost its FDE", "leaf", fde.end - 1)


def test_changed_copy_of_an_old_fde(mutant):
    frame, fde = mutant.fde_at(mutant.symbols["unused"])
    mutant.add(frame.address + fde.program[0], 1, 1)
    mutant.assert_refused("old unwind record differs", "unused", frame.address + fde.program[0])


def test_wrong_search_table_entry(mutant):
    header = mutant.output.section(".eh_frame_hdr")
    at = mutant.output.content(header).index(
        struct.pack("<i", mutant.entry("leaf") - header.address)
    )
    mutant.add(header.address + at, 4, 1)
    mutant.assert_refused("search table entry", "leaf", mutant.entry("leaf"))


class Lsda:
    """An LSDA as the optimizer writes it, with the address of each field that a test changes."""

    def __init__(self, read, address, start):
        self.read, self.base, self.at = read, start, address + 2
        no_base, self.encoding = read(address, 2)
        assert no_base == OMIT
        self.types = self.number() + self.at if self.encoding != OMIT else None
        self.at += 1
        self.actions = self.number() + self.at
        self.sites = []  # Start, size, pad and action, each as its address and its value.
        while self.at < self.actions:
            self.sites.append([(self.at, self.number()) for _ in range(4)])

    def number(self):
        value = shift = 0
        while True:
            (byte,) = self.read(self.at, 1)
            value, shift, self.at = value | (byte & 0x7F) << shift, shift + 7, self.at + 1
            if byte < 0x80:
                return value

    def pointer(self, address):
        (value,) = struct.unpack("<i", self.read(address, 4))
        return value + address * bool(self.encoding & PCREL)

    def handling(self, offset):
        """The landing pad, and the types that it catches in order."""
        for (_, start), (_, size), (_, pad), (_, action) in self.sites:
            if start <= offset < start + size:
                types, step, self.at = [], action, self.actions + action - 1
                while step:
                    number, step = self.number(), self.number()
                    types.append((number, number and self.pointer(self.types - 4 * number)))
                    self.at += step - 1
                return pad and self.base + pad, types
        return "terminate"


@pytest.mark.parametrize("fault", ["pad", "no action", "filter", "type", "no call site"])
def test_wrong_exception_handling(mutant, fault):
    call = mutant.first("catcher", is_call)
    _, fde = mutant.fde_at(call.ip)
    lsda = Lsda(mutant.read, fde.lsda, fde.start)
    start, size, pad, action = next(
        site for site in lsda.sites if 0 <= call.ip - fde.start - site[0][1] < site[1][1]
    )
    if fault == "pad":
        mutant.write(pad[0], bytes([mutant.read(pad[0], 1)[0] ^ 0x40]))
    elif fault == "no action":
        mutant.write(action[0], b"\0")
    elif fault == "filter":
        mutant.write(lsda.actions + action[1] - 1, b"\2")
    elif fault == "type":
        mutant.add(lsda.types - 4, 4, lsda.pointer(lsda.types - 8) - lsda.pointer(lsda.types - 4))
    else:
        mutant.add(size[0], 1, -1)
    problem = "the landing pad leads to" if fault == "pad" else "pad or its actions differ"
    mutant.assert_refused(problem, "catcher", fde.start + start[1], size[1])


def test_wrong_personality(mutant):
    frame, fde = mutant.fde_at(mutant.first("catcher", is_call).ip)
    mutant.add(frame.address + fde.cie.program[0] - 6, 4, 8)
    mutant.assert_refused("personality routine differs", "catcher", fde.start)


@pytest.mark.parametrize("name", ["unused", "_IO_stdin_used"])
def test_unlisted_change_in_the_old_image(mutant, name):
    victim = mutant.symbols[name]
    mutant.add(victim, 1, 1)
    mutant.assert_refused("changed outside any patch", name, victim)


def test_a_sound_patch_that_is_not_listed(mutant):
    victim = next(at for at, _ in mutant.patches(maps.ENTRY) if at >= mutant.symbols["leaf"])
    mutant.drop_patch(victim)
    mutant.assert_refused("changed outside any patch", "leaf", victim)


@pytest.mark.parametrize("source", ["jump", "lea", "symbol"])
def test_known_target_inside_a_patch(mutant, source):
    inside = 2 + next(at for at, _ in mutant.patches(maps.ENTRY) if at >= mutant.symbols["leaf"])
    if source == "symbol":
        table = read_symbols(mutant.original, c.SHT_SYMTAB)
        index = table.values.tolist().index(mutant.symbols["total"])
        struct.pack_into("<QQ", mutant.old, table.offset + SYMBOL.itemsize * index + 8, inside, 0)
    else:
        site, opcode = mutant.symbols["spare"], b"\xe9" if source == "jump" else b"\x48\x8d\x05"
        mutant.write_both(site, opcode + struct.pack("<i", inside - site - len(opcode) - 4))
    mutant.assert_refused("lands inside the entry patch", "leaf", inside)


def test_a_patch_that_is_not_an_operand(mutant):
    """The bytes of a call, inside the immediate of another instruction."""
    site, old, new = mutant.symbols["spare"], mutant.symbols["leaf"], mutant.entry("leaf")
    mutant.write_both(site, b"\x48\xb8\xe8" + struct.pack("<i", old - site - 7))
    mutant.add(site + 3, 4, new - old)
    added = [maps.DISPLACEMENT, site + 3, 0, maps.Evidence.INSTRUCTION]
    mutant.list_patches([*mutant.listed_patches(), added])
    mutant.assert_refused("not the displacement of a branch", "spare", site + 3)


def test_code_in_padding(mutant):
    index = next(
        n for n, (i, kind, _) in enumerate(mutant.code) if kind == maps.PADDING and i.len == 1
    )
    before, victim = mutant.code[index - 1][2], mutant.code[index][0]
    name = max((address, name) for name, address in mutant.symbols.items() if address <= before)[1]
    mutant.write(victim.ip, b"\xc3")
    mutant.assert_refused("padding holds something", name.removesuffix(".cold"), victim.ip)


def test_code_that_the_map_leaves_out(mutant):
    mutant.keep_pieces(mutant.map.new_addresses < mutant.entry("_start"))
    mutant.assert_refused(f"{mutant.entry('_start'):#x} is neither in the map nor padding")


@pytest.mark.parametrize("name", [".bolt.text", ".bolt.map", ".text", ".data"])
def test_writable_and_executable_segment(mutant, name):
    address = mutant.output.section(name).address
    victim = next(load for load in reversed(mutant.output.loads) if load.address <= address)
    mutant.change_segment(victim, flags=c.PF_R | c.PF_W | c.PF_X)
    mutant.assert_refused(f"segment at {victim.address:#x} has .*flags")


@pytest.mark.parametrize(
    ("kind", "changes", "problem"),
    [
        (PT_GNU_STACK, {"flags": 7}, "type 0x6474e551 has changed"),
        (PT_GNU_STACK, {"type": 0}, "added or lost"),
        (c.PT_GNU_EH_FRAME, {"type": c.PT_NOTE, "file_size": 0}, "PT_GNU_EH_FRAME was lost"),
        (c.PT_GNU_EH_FRAME, {"file_size": 20}, "search table .* bad header"),
        (c.PT_GNU_EH_FRAME, {"offset": 0}, "wrong file offset"),
        (c.PT_PHDR, {"file_size": 56}, "PT_PHDR does not describe"),
        (c.PT_DYNAMIC, {"memory_size": 16}, "type 0x2 has changed"),
        (c.PT_LOAD, {"alignment": 3}, "has the alignment"),
        (c.PT_LOAD, {"memory_size": 1 << 20}, "not mapped from the file"),
    ],
)
def test_broken_program_header(mutant, kind, changes, problem):
    mutant.change_segment([s for s in mutant.output.segments if s.type == kind][-1], **changes)
    mutant.assert_refused(problem)


def test_changed_entry_point(mutant):
    struct.pack_into("<Q", mutant.new, 24, mutant.entry("main"))
    mutant.assert_refused("field 'entry' has changed")


def surviving_flips(mutant, sections, count):
    """Yields the address of each flip that the verifier accepts, while it is in the file."""
    spans = [mutant.output.section(name) for name in sections]
    bits = [bit for span in spans for bit in range(8 * span.address, 8 * span.end)]
    for bit in random.Random(1).sample(bits, min(count, len(bits))):
        offset = mutant.output.offset_of(bit // 8)
        mutant.new[offset] ^= 1 << bit % 8
        try:
            mutant.check()
        except VerificationError:
            pass
        else:
            yield bit // 8
        mutant.new[offset] ^= 1 << bit % 8


def test_bit_flips_in_new_code(inlined):
    """A flip may survive in three ways only.

    The processor ignores the bit; padding is still no-ops or traps, and leads where it led; or a
    direct branch has another way, through no-ops and jumps, to the same instruction or its twin.
    """
    mutant = inlined
    origins = {i.ip: old for i, kind, old in mutant.code if kind != maps.PADDING}

    def decode(address):
        return Decoder(64, mutant.read(address, 15), ip=address).decode()

    def destination(address):
        while (i := decode(address)).mnemonic == Mnemonic.NOP or i.is_jmp_short_or_near:
            address = i.near_branch_target or i.next_ip
        return origins.get(address, address)

    before = {i.ip: destination(i.near_branch_target or i.ip) for i, _, _ in mutant.code}
    for address in surviving_flips(mutant, [".bolt.text"], FLIPS):
        was, kind, _ = next(row for row in mutant.code if row[0].next_ip > address)
        now = decode(was.ip)
        assert (now.code, now.len) == (was.code, was.len), hex(address)
        assert kind == maps.PADDING or was.near_branch_target or now == was, hex(address)
        assert destination(now.near_branch_target or now.ip) == before[was.ip], hex(address)


def test_bit_flips_in_new_unwind_data(inlined):
    """A flip may survive only if other readers see the same unwinding at every instruction."""
    mutant = inlined
    mutant.check()
    before = unwinding(mutant)
    assert len(before) > 100 and any(handling for _, handling in before.values())
    sections = [".eh_frame", ".eh_frame_hdr", ".bolt.gcc_except_table"]
    for address in surviving_flips(mutant, sections, FLIPS):
        assert unwinding(mutant) == before, hex(address)


def unwinding(mutant):
    """For each byte of new code that can run: its row by pyelftools, and what an exception does."""
    live = {
        at
        for i, _, _ in mutant.code
        if i.mnemonic != Mnemonic.INT3
        for at in range(i.ip, i.next_ip)
    }
    section, found = mutant.output.section(".eh_frame"), {}
    stream = io.BytesIO(mutant.read(section.address, section.size))
    structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
    for fde in CallFrameInfo(stream, section.size, section.address, structs, True).get_entries():
        if not isinstance(fde, FDE):
            continue
        start, rows = fde["initial_location"], fde.get_decoded().table
        has_lsda = fde.lsda_pointer and any(fde.augmentation_bytes) and start in live
        lsda = Lsda(mutant.read, fde.lsda_pointer, start) if has_lsda else None
        for at in live.intersection(range(start, start + fde["address_range"])):
            row = [row for row in rows if row["pc"] <= at][-1]
            rules = {key: repr(rule) for key, rule in row.items() if key != "pc"}
            found[at] = rules, lsda and lsda.handling(at - start)
    return found


def test_nothing_is_written_when_verification_fails(sound, tmp_path, monkeypatch):
    def build_badly(*arguments):
        built = build_optimized(*arguments)
        head, _, tail = built.binary.data.rpartition(struct.pack("<I", 0x54321))
        damaged = head + struct.pack("<I", 0x54300) + tail
        return replace(built, binary=replace(built.binary, data=damaged))

    build_optimized = pipeline.build_optimized
    monkeypatch.setattr(pipeline, "build_optimized", build_badly)
    (tmp_path / "kept").write_text("an earlier output")
    for name in ("kept", "new"):
        options = OptimizeOptions(report=tmp_path / "report.html")
        with pytest.raises(VerificationError, match=r"twig: at 0x\w+ .*differs"):
            pipeline.optimize(sound.original, sound.profile, tmp_path / name, options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier output"]


def test_the_wrong_original(sound, tmp_path):
    other = tmp_path / "other"
    other.write_bytes(sound.original.read_bytes() + b"\0")
    with pytest.raises(BadInputError, match=r"made from another input than .*other"):
        pipeline.check(other, sound.path)
    with pytest.raises(BadInputError, match="no address map"):
        pipeline.check(sound.path, sound.original)


def test_a_distance_from_rip_is_not_an_address():
    assert holds_immediate(bytes.fromhex("48 8d b8 f0c17a00"), 0x401000, 0x7AC1F0)
    assert not holds_immediate(bytes.fromhex("48 8d 3d f0c17a00"), 0x401000, 0x7AC1F0)
