"""The changes to the old image that steer execution into the new code."""

from dataclasses import dataclass, fields

import numpy as np

from bolt_py.arch.x86.encode import ALWAYS, JUMP_SIZE, branch_opcode
from bolt_py.arrays import Ints, find, ints, joined, windows
from bolt_py.elf import address_map as maps
from bolt_py.elf.address_map import Evidence
from bolt_py.elf.binary import Binary
from bolt_py.emit.linker import Placement
from bolt_py.lift.survey import References


@dataclass(frozen=True)
class Patches:
    """Parallel arrays. A value is the number that is stored, not the address that it means."""

    kind: Ints
    offset: Ints  # In the input file.
    value: Ints
    evidence: Ints
    base: Ints

    @classmethod
    def of(cls, *columns: Ints | int) -> "Patches":
        return cls(*(np.asarray(column, np.int64) for column in np.broadcast_arrays(*columns)))

    @classmethod
    def join(cls, parts: list["Patches"]) -> "Patches":
        """Where two overlap, the one that starts first is kept: an entry jump hides a call."""
        columns = [joined([getattr(part, each.name) for part in parts]) for each in fields(cls)]
        kind, offset = columns[:2]
        order = np.lexsort((kind, offset))
        ends = np.maximum.accumulate(offset[order] + ints(maps.PATCH_SIZES)[kind[order]])
        order = order[offset[order] >= np.append(0, ends)[:-1]]
        return cls(*(column[order] for column in columns))

    def apply(self, image: bytearray) -> None:
        wide, entry = self.kind == maps.POINTER, self.kind == maps.ENTRY
        windows(image, "<i8")[self.offset[wide]] = self.value[wide]
        windows(image, "<i4")[(self.offset + entry)[~wide]] = self.value[~wide]
        windows(image, "u1")[self.offset[entry]] = branch_opcode(ALWAYS, True)[0]

    def rows(self, binary: Binary) -> Ints:
        """Kind, address, base and evidence, by address."""
        addresses = self.offset.copy()
        for load in binary.loads:
            inside = (self.offset >= load.offset) & (self.offset < load.offset + load.file_size)
            addresses[inside] = self.offset[inside] + load.address - load.offset
        return np.column_stack([self.kind, addresses, self.base, self.evidence])[
            np.argsort(addresses)
        ]


def patch_entries(binary: Binary, placement: Placement, sites: dict[int, int]) -> Patches:
    """`sites` holds the place of the jump for each function that has one."""
    places, entries = [], []
    for fragment, address in zip(placement.fragments, placement.addresses.tolist()):
        if fragment.entry >= 0 and sites.get(fragment.function):
            places.append(sites[fragment.function])
            entries.append(address + fragment.entry)
    values = ints(entries) - ints(places) - JUMP_SIZE
    return Patches.of(maps.ENTRY, binary.offsets_of(ints(places)), values, Evidence.UNENTERED, 0)


def patch_calls(binary: Binary, placement: Placement, calls: References) -> Patches:
    values, offsets = placement.copies(calls.target) - calls.end, binary.offsets_of(calls.field)
    return Patches.of(maps.DISPLACEMENT, offsets, values, Evidence.INSTRUCTION, 0)


def patch_words(placement: Placement, words: Ints) -> Patches:
    """`words` has rows of kind, file offset, old target, evidence and base."""
    kinds, offsets, targets, evidence, bases = words[find(placement.copies.old, words[:, 2]) >= 0].T
    values = placement.copies(targets) - bases * (kinds == maps.TABLE_ENTRY)
    return Patches.of(kinds, offsets, values, evidence, bases)
