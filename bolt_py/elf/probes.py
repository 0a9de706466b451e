"""USDT probes: notes that name an instruction by its address."""

import struct
from typing import NamedTuple

from bolt_py.arrays import align_up
from bolt_py.elf import constants as c
from bolt_py.elf.binary import NOTE_HEADER, Binary
from bolt_py.elf.headers import MAX_ADDRESS

PROBE_SECTION = ".note.stapsdt"
OWNER = b"stapsdt"
PLACES = struct.Struct("<QQ")


class Probe(NamedTuple):
    address: int
    description: bytes

    def note_at(self, address: int) -> bytes:
        """A note for the same probe at another address."""
        site, base = PLACES.unpack_from(self.description)
        moved = PLACES.pack((site + address - self.address) % (1 << 64), base)
        description = moved + self.description[PLACES.size :]
        header = NOTE_HEADER.pack(len(OWNER) + 1, len(description), c.NT_STAPSDT)
        return header + OWNER + b"\0" + description.ljust(align_up(len(description), 4), b"\0")


def read_probes(binary: Binary) -> list[Probe]:
    """A tracer corrects each address by how far `.stapsdt.base` has moved, and so do we."""
    anchor, probes = binary.section(".stapsdt.base"), []
    for note in binary.notes:
        is_probe = (note.owner, note.type) == (OWNER, c.NT_STAPSDT)
        if is_probe and len(note.description) >= PLACES.size:
            site, base = PLACES.unpack_from(note.description)
            address = site + (anchor.address - base if anchor else 0)
            if 0 <= address < MAX_ADDRESS:
                probes.append(Probe(address, note.description))
    return probes
