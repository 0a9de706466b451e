"""The address map of a file that is being written."""

import hashlib
from collections.abc import Iterable

import numpy as np

from bolt_py.elf import constants as c
from bolt_py.elf.address_map import ENTRY, PADDING, PATCH_SIZES, AddressMap
from bolt_py.emit.linker import Placement
from bolt_py.emit.patches import Patches
from bolt_py.lift.program import Program


def make_map(
    program: Program, placement: Placement, patches: Patches, with_tables: Iterable[int]
) -> AddressMap:
    """`with_tables` are the moved or inlined functions that have tables of labels."""
    binary = program.binary
    pieces = placement.pieces[:, :3].copy()
    rows = patches.rows(program.binary)
    pads = np.flatnonzero(pieces[:, 0] == PADDING)
    pieces[pads, 2] = pieces[pads - 1, 2] + pieces[pads - 1, 1]  # This packs best.
    families = map(program.parts_of, sorted(with_tables))
    parts = [(first.start, part.start) for first, *others in families for part in others]
    entries = rows[rows[:, 0] == ENTRY, 1].tolist()
    code = [(s.offset, s.address, s.file_size) for s in binary.loads if s.flags & c.PF_X]
    return AddressMap(
        hashlib.sha256(binary.data).digest(),
        placement.start,
        pieces,
        rows[:, :3],
        placement.contexts,
        rows[:, 3],
        placement.inlined,
        np.array(parts, np.int64).reshape(-1, 2),
        b"".join(binary.read(at, PATCH_SIZES[ENTRY]) for at in entries),
        binary.build_id,
        np.array(code, np.int64).reshape(-1, 3),
    )
