"""The listed changes to the old image: each leads to a copy of what it led to before."""

import numpy as np

from bolt_py.arch.x86 import disassembly
from bolt_py.arrays import Ints, find, ints, joined
from bolt_py.elf import address_map as maps
from bolt_py.elf import constants as c
from bolt_py.elf.lsda import TypeTable, parse_lsda
from bolt_py.elf.pointers import OMIT
from bolt_py.elf.probes import read_probes
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.elf.symbols import SYMBOL
from bolt_py.errors import BadInputError
from bolt_py.verify.flow import Flow
from bolt_py.verify.image import Evictions
from bolt_py.verify.subject import Subject, read_integers
from bolt_py.verify.values import Redirections, relocation_targets
from bolt_py.verify.walk import ENDBR64

JMP_REL32 = 0xE9
JUMP_SIZE = maps.PATCH_SIZES[maps.ENTRY]
LONGEST_INSTRUCTION = 15


def check_entries(flow: Flow) -> None:
    subject = flow.subject
    places, functions = subject.entry_patches, subject.functions
    is_jump = read_integers(subject.output, places, "u1") == JMP_REL32
    subject.require(is_jump, places, "the entry patch is not a jump")
    after_mark = read_integers(subject.original, places - 4, "<u4") == ENDBR64
    at_entry = find(functions.entries, places) >= 0
    at_entry |= after_mark & (find(functions.entries, places - 4) >= 0)
    tiles = functions.locate(places)
    subject.require(at_entry & (tiles >= 0), places, "the entry patch is not at a function's entry")
    targets = places + JUMP_SIZE + read_integers(subject.output, places + 1, "<i4")
    flow.require(places, targets, places, "the entry patch")
    overruns = places + JUMP_SIZE > functions.ends[tiles]
    for place, end in zip(places[overruns].tolist(), functions.ends[tiles[overruns]].tolist()):
        if not _ends_before_padding(subject, place, end):
            raise subject.error_at(place, "the entry patch runs over the function's end")


def _ends_before_padding(subject: Subject, place: int, end: int) -> bool:
    offset = subject.original.offset_of(place) or 0
    raw = subject.original.data[offset : offset + JUMP_SIZE + LONGEST_INSTRUCTION]
    code = disassembly.list_instructions([(place, raw)])
    code = code[code.address < place + JUMP_SIZE]
    return bool(
        np.isin(code.kind[code.end == end], (disassembly.EXIT, disassembly.JMP)).any()
        and np.isin(code.kind[code.address >= end], (disassembly.NOP, disassembly.TRAP)).all()
        and code.end[-1] >= place + JUMP_SIZE
    )


def check_table_entries(flow: Flow, evictions: Evictions) -> None:
    subject = flow.subject
    _, places, bases = subject.map.patches[subject.map.patches[:, 0] == maps.TABLE_ENTRY].T
    old = bases + read_integers(subject.original, places, "<i4")
    new = bases + read_integers(subject.output, evictions.translate(places), "<i4")
    flow.require(places, new, old, "the jump-table entry", indirect=True)
    refuse_landing(subject, old, "a jump-table entry")


def read_pointer_patches(subject: Subject, evictions: Evictions) -> Redirections:
    original, places = subject.original, subject.patched(maps.POINTER)
    if original.is_position_independent and len(places):
        rows, symbols = read_dynamic_relocations(original), subject.functions.dynamic_symbols
        own = np.isin(rows.types, (c.R_X86_64_RELATIVE, c.R_X86_64_IRELATIVE))
        values = symbols.offset + 8 + SYMBOL.itemsize * np.flatnonzero(symbols.has_address)
        fields = [rows.addend_offsets[own], original.offsets_of(rows.places[own]), values]
        is_address = np.isin(original.offsets_of(places), joined(fields))
        subject.require(is_address, places, "the patched word is not a relocated address")
    new = read_integers(subject.output, evictions.translate(places), "<i8")
    return Redirections(places, read_integers(original, places, "<i8"), new)


def check_listed_targets(flow: Flow) -> None:
    """No entry patch hides an address that the input's tables or the new code refer to."""
    subject, new = flow.subject, flow.code.listing
    original, functions = subject.original, subject.functions
    starts = [original.header.entry, *(original.dynamic.get(t, 0) for t in (c.DT_INIT, c.DT_FINI))]
    places, _, targets = relocation_targets(original, functions.dynamic_symbols)
    for table in (functions.symbols, functions.dynamic_symbols):
        refuse_landing(subject, table.values[table.has_address], "a symbol")
    refuse_landing(subject, functions.entries, "a function's entry")
    refuse_landing(subject, ints([start % (1 << 63) for start in starts]), "an entry point")
    refuse_landing(subject, joined([places, targets]), "a relocation")
    refuse_landing(subject, ints([probe.address for probe in read_probes(original)]), "a probe")
    refuse_landing(subject, new.target[new.uses_rip], "an operand of the new code")
    refuse_landing(subject, _old_landing_pads(subject), "a landing pad")


def refuse_landing(subject: Subject, targets: Ints, what: str) -> None:
    inside = subject.inside_entry_patch(targets)
    subject.require(~inside, targets, f"{what} lands inside the entry patch")


def _old_landing_pads(subject: Subject) -> Ints:
    """An LSDA without a base of its own has its pads in its own function."""
    original, index = subject.original, subject.functions.index
    patched, pads = set(index.locate(subject.entry_patches).tolist()), []
    for number, fde in enumerate(index.fdes):
        if fde.lsda and (number in patched or original.read(fde.lsda, 1) != bytes([OMIT])):
            try:
                reader = original.reader(fde.lsda, "the LSDA")
                sites = parse_lsda(reader, fde.start, fde.end, TypeTable(), False, index.lsdas)
            except BadInputError:
                continue  # A damaged LSDA names no target. Moving its code fails elsewhere.
            pads += [site.landing_pad % (1 << 63) for site in sites]
    return ints(pads)
