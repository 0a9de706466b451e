"""The output's LSDAs, `.eh_frame` and `.eh_frame_hdr`.

Debuggers and profilers read the one section named `.eh_frame`, so the new one starts with a copy
of the old records. The old section then leaves the file, unless the program refers to it.
"""

import struct

import numpy as np

from bolt_py.arrays import Ints, between, find, ints, joined
from bolt_py.elf import cfi, old_unwind, pointers
from bolt_py.elf.eh_frame import read_search_table
from bolt_py.elf.old_unwind import OldUnwind, move_records
from bolt_py.elf.pointers import PCREL_SDATA4, pack_pointer, sleb, uleb
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.emit.fragment import Frame
from bolt_py.emit.linker import Placement
from bolt_py.emit.lsdas import add_lsdas
from bolt_py.errors import UnsupportedError
from bolt_py.lift.program import Program


def add_unwind_tables(
    program: Program, placement: Placement, segment: SegmentBuilder, drops_old: bool
) -> None:
    frames = placement.frames
    try:
        lsdas = add_lsdas(program, placement, segment)
        address = segment.next_address(8)
        records = move_records(program.frame, address)
        starts, places = ints([*frames]), _append_records(frames, lsdas, records, address)
    except OverflowError as error:
        raise UnsupportedError(
            f"{program.binary.path}: unwind data at {segment.address:#x} cannot reach its targets"
        ) from error
    segment.add(".eh_frame", records + bytes(4), 8)
    old_starts, old_places = _old_entries(program, address)
    entries = np.column_stack([joined([old_starts, starts]), joined([old_places, places])])
    entries = entries[np.argsort(entries[:, 0], kind="stable")] - segment.next_address(4)
    encodings = bytes([1, PCREL_SDATA4, pointers.UDATA4, pointers.DATAREL | pointers.SDATA4])
    header = encodings + pack_pointer(address, segment.next_address(4) + 4)
    table = struct.pack("<I", len(entries)) + entries.astype("<i4").tobytes()
    segment.add(".eh_frame_hdr", header + table, 4)
    if drops_old:
        segment.add(old_unwind.SECTION, OldUnwind.of(program.binary, program.frame).pack(), 4)


def _old_entries(program: Program, address: int) -> tuple[Ints, Ints]:
    """The input's search table, or one made for it, leading to the copies of the records."""
    frame = program.frame
    offsets = ints([fde.offset for fde in frame.fdes])
    base, table = read_search_table(program.binary)
    starts, places = np.frombuffer(table, "<i4").reshape(-1, 2).astype(np.int64).T + base
    if not table:
        starts, places = ints([fde.start for fde in frame.fdes]), offsets + frame.address
    end = frame.address + len(frame.data)
    if between(read_dynamic_relocations(program.binary).places, frame.address, end):
        return starts, places  # The loader completes these records, and not their copies.
    copied = (places >= frame.address) & (places < end)
    if frame.problems:
        copied = find(offsets, places - frame.address) >= 0  # The others could not be read.
    return starts, places + copied * (address - frame.address)


def _append_records(
    frames: dict[int, Frame], lsdas: dict[int, int], records: bytearray, address: int
) -> Ints:
    """Returns the address of each frame's FDE."""
    cies: dict[tuple[bool, int] | None, int] = {}
    places = []
    for start, frame in frames.items():
        personality = frame.personality
        if personality not in cies:
            cies[personality] = len(records)
            records += _record(_cie(personality, address + len(records)))
        here = address + len(records)
        body = struct.pack("<I", len(records) + 4 - cies[personality])
        body += pack_pointer(start, here + 8) + struct.pack("<I", frame.size)
        body += b"\4" + pack_pointer(lsdas.get(start, 0), here + 17) if personality else b"\0"
        records += _record(body + frame.program)
        places.append(here)
    return ints(places)


def _cie(personality: tuple[bool, int] | None, address: int) -> bytes:
    code_factor, data_factor, column = cfi.FACTORS
    body = bytes(4) + b"\1" + (b"zPLR\0" if personality else b"zR\0")
    body += uleb(code_factor) + sleb(data_factor) + bytes([column])
    if personality:
        indirect, routine = personality
        body += bytes([7, PCREL_SDATA4 | pointers.INDIRECT * indirect])
        body += pack_pointer(routine, address + 4 + len(body)) + bytes([PCREL_SDATA4])
    else:
        body += b"\1"
    return body + bytes([PCREL_SDATA4]) + cfi.ENTRY_PROGRAM


def _record(body: bytes) -> bytes:
    body += bytes(-len(body) % 4)
    return struct.pack("<I", len(body)) + body
