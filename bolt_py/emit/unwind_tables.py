"""The output's LSDAs, `.eh_frame` and `.eh_frame_hdr`.

Debuggers and profilers read the one section named `.eh_frame`, so the new one starts with a copy
of the old records. The old section stays in place for static programs that register it.
"""

import struct

import numpy as np

from bolt_py.arrays import Ints, find, ints, joined, windows
from bolt_py.elf import cfi, pointers
from bolt_py.elf.eh_frame import EhFrame, read_search_table
from bolt_py.elf.lsda import TypeTable, build_lsda
from bolt_py.elf.pointers import PCREL_SDATA4, pack_pointer, sleb, uleb
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.emit.fragment import Frame
from bolt_py.emit.linker import Placement
from bolt_py.errors import UnsupportedError
from bolt_py.lift.program import Program


def add_unwind_tables(program: Program, placement: Placement, segment: SegmentBuilder) -> None:
    frames = {
        start + frame.offset: frame
        for fragment, start in zip(placement.fragments, placement.addresses.tolist())
        for frame in fragment.frames
        if frame.size
    }
    try:
        lsdas = _add_lsdas(program, placement, frames, segment)
        address = segment.next_address(8)
        records = _copy_records(program.frame, address)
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


def _add_lsdas(
    program: Program, placement: Placement, frames: dict[int, Frame], segment: SegmentBuilder
) -> dict[int, int]:
    """Returns the address of each frame's LSDA. Pads count from below all code, old and new."""
    address, base = segment.next_address(4), max(0, program.binary.code_areas[0].address - 1)
    table, lsdas = bytearray(), {}
    for start, frame in frames.items():
        if frame.sites is not None:
            sites = [
                site._replace(landing_pad=placement.copies.of(site.landing_pad))
                if site.landing_pad
                else site
                for site in frame.sites
            ]
            lsdas[start] = address + len(table)
            table += build_lsda(lsdas[start], sites, base, frame.types or TypeTable())
    if table:
        segment.add(".bolt.gcc_except_table", table, 4)
    return lsdas


def _copy_records(frame: EhFrame, address: int) -> bytearray:
    records = bytearray(frame.data)
    offsets, sizes = np.array(frame.relative_fields, np.int64).reshape(-1, 2).T
    for size in (4, 8):
        view, fields = windows(records, f"<i{size}"), offsets[sizes == size]
        view[fields] = view[fields].astype(np.int64) + (frame.address - address)
    return records


def _old_entries(program: Program, address: int) -> tuple[Ints, Ints]:
    """The input's search table, or one made for it, leading to the copies of the records."""
    frame = program.frame
    offsets = ints([fde.offset for fde in frame.fdes])
    base, table = read_search_table(program.binary)
    if not table:
        return ints([fde.start for fde in frame.fdes]), offsets + address
    starts, places = np.frombuffer(table, "<i4").reshape(-1, 2).astype(np.int64).T + base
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
