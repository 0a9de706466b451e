"""Giving fragments their addresses, and filling in every displacement."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bolt_py.arch.x86.encode import TRAP
from bolt_py.arrays import Ints, align_up, find, ints, spread, windows
from bolt_py.elf.address_map import COPY, PADDING
from bolt_py.emit.fragment import CODE, COUNTER, LOCK, Fragment, Frame
from bolt_py.errors import UnsupportedError
from bolt_py.lift.program import Program
from bolt_py.lift.survey import READ, TAKEN

if TYPE_CHECKING:
    from array import array


@dataclass(frozen=True)
class Translation:
    """A partial map from old addresses to new."""

    old: Ints  # Sorted.
    new: Ints

    def __call__(self, addresses: Ints) -> Ints:
        """An address that is not in the map stays as it is."""
        index = find(self.old, addresses)
        return np.where(index >= 0, np.append(self.new, 0)[index], addresses)

    def of(self, address: int) -> int:
        index = int(self.old.searchsorted(address))
        found = index < len(self.old) and self.old[index] == address
        return int(self.new[index]) if found else address


@dataclass(frozen=True)
class Placement:
    fragments: list[Fragment]
    addresses: Ints  # Of the fragments.
    start: int
    end: int
    copies: Translation  # Of block starts.
    pieces: Ints  # Rows of kind, size, old address, new address. They tile the code.

    @cached_property
    def frames(self) -> dict[int, Frame]:
        """By the address at which each starts."""
        return {
            start + frame.offset: frame
            for fragment, start in zip(self.fragments, self.addresses.tolist())
            for frame in fragment.frames
            if frame.size
        }

    def copies_within(self, addresses: Ints) -> tuple[Ints, Ints]:
        """Each copy of the bytes at the sorted `addresses`: which it is, and where it lies."""
        kinds, sizes, olds, news = self.pieces.T
        low = np.searchsorted(addresses, olds)
        counts = (np.searchsorted(addresses, olds + sizes) - low) * (kinds == COPY)
        used = np.flatnonzero(counts)
        low, counts = low[used], counts[used]
        index = spread(low, counts)
        return index, addresses[index] + np.repeat(news[used] - olds[used], counts)


def place_fragments(fragments: list[Fragment], start: int) -> Placement:
    addresses, tables, end = [], [], start
    for fragment in fragments:
        address = align_up(end, fragment.alignment)
        if address > end:
            tables.append(ints([PADDING, address - end, 0]).tobytes())
        tables.append(fragment.pieces.tobytes())
        addresses.append(address)
        end = address + len(fragment.code)
    rows = np.frombuffer(b"".join(tables), np.int64).reshape(-1, 3)
    pieces = np.column_stack([rows, start + np.cumsum(rows[:, 1]) - rows[:, 1]])
    labels, owners = _gather((fragment.labels for fragment in fragments), 2)
    olds, first = np.unique(labels[:, 0], return_index=True)
    copies = Translation(olds, (labels[:, 1] + ints(addresses)[owners])[first])
    return Placement(fragments, ints(addresses), start, end, copies, pieces)


def _gather(tables: "Iterable[array[int]]", columns: int) -> tuple[Ints, Ints]:
    """The rows of flat tables, and for each row the index of its table."""
    listed = list(tables)
    counts = ints([len(table) // columns for table in listed])
    rows = np.frombuffer(b"".join(listed), np.int64).reshape(-1, columns)
    return rows, np.repeat(np.arange(len(listed)), counts)


def find_locks(placement: Placement) -> Ints:
    """The offsets in the new code of the prefixes that make counters atomic."""
    fixups, owners = _gather((fragment.fixups for fragment in placement.fragments), 4)
    locks = fixups[:, 2] == LOCK
    return np.asarray(fixups[locks, 0] + placement.addresses[owners[locks]] - placement.start)


def link(
    program: Program, placement: Placement, redirected: Translation, spaces: Mapping[int, int]
) -> bytearray:
    """The finished code. `spaces` holds the address of each space other than old code."""
    start, fragments = placement.start, placement.fragments
    code = bytearray(TRAP) * (placement.end - start)
    for fragment, address in zip(fragments, (placement.addresses - start).tolist()):
        code[address : address + len(fragment.code)] = fragment.code

    def store(places: Ints, values: Ints, targets: Ints) -> None:
        if len(far := np.flatnonzero(values != values.astype(np.int32))):
            raise UnsupportedError(
                f"{program.binary.path}: new code at {places[far[0]]:#x} cannot reach "
                f"{targets[far[0]]:#x} with a 32-bit displacement"
            )
        windows(code, "<i4")[places - start] = values

    fixups, owners = _gather((fragment.fixups for fragment in fragments), 4)
    real = fixups[:, 2] != LOCK
    (fields, bases, kinds, targets), owners = fixups[real].T, owners[real]
    targets = np.where(kinds == CODE, placement.copies(targets), targets)
    targets += (kinds == COUNTER) * ints([f.first_counter for f in fragments])[owners]
    for space, address in spaces.items():
        targets += (kinds == space) * address
    homes = placement.addresses[owners]
    store(homes + fields, targets - homes - bases, targets)

    rows = program.survey.relative[program.survey.relative.field > 0]
    index, places = placement.copies_within(rows.field)
    rows = rows[index]
    choices = [rows.target, redirected(rows.target)]
    targets = np.select(
        [rows.use == READ, rows.use == TAKEN], choices, placement.copies(rows.target)
    )
    store(places, targets - (places + rows.end - rows.field), targets)

    rows = program.survey.absolute[find(redirected.old, program.survey.absolute.target) >= 0]
    index, places = placement.copies_within(rows.field)
    targets = redirected(rows.target[index])
    store(places, targets, targets)
    return code
