"""Giving fragments their addresses, and filling in every displacement."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bolt_py.arch.x86.encode import TRAP
from bolt_py.arrays import Ints, align_up, find, ints, spread, windows
from bolt_py.elf.address_map import COPY, PADDING
from bolt_py.emit.fragment import Fragment, Frame
from bolt_py.errors import UnsupportedError
from bolt_py.ir.fixups import FixupKind, Space
from bolt_py.lift.program import Program
from bolt_py.lift.survey import TAKEN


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
    contexts: Ints  # Of the pieces, numbered through all functions.
    inlined: Ints  # Rows of the caller's context and the call.
    # For each fragment, the addresses of its function's first and last.
    hot_addresses: Ints
    cold_addresses: Ints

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
    addresses, end, gap = [], start, array("q")
    tables, first, last = [], dict[int, int](), dict[int, int]()
    for number, fragment in enumerate(fragments):
        address = align_up(end, fragment.alignment)
        tables.append(
            (array("q", (PADDING, address - end, 0, 0)) if address > end else gap) + fragment.pieces
        )
        addresses.append(address)
        first.setdefault(fragment.function, number)
        last[fragment.function] = number
        end = address + len(fragment.code)
    places = ints(addresses)
    hot, cold = (ints([numbers[f.function] for f in fragments]) for numbers in (first, last))
    rows, owners = _gather(tables, 4)
    calls, callers = _gather((fragment.inlined for fragment in fragments), 2)
    bases = np.searchsorted(callers, hot)  # The contexts of earlier functions.
    contexts = rows[:, 3] + bases[owners] * (rows[:, 3] > 0)
    inlined = np.column_stack([calls[:, 0] + bases[callers] * (calls[:, 0] > 0), calls[:, 1]])
    pieces = np.column_stack([rows[:, :3], start + np.cumsum(rows[:, 1]) - rows[:, 1]])
    labels, owners = _gather((fragment.labels for fragment in fragments), 2)
    olds, chosen = np.unique(labels[:, 0], return_index=True)
    copies = Translation(olds, (labels[:, 1] + places[owners])[chosen])
    return Placement(
        fragments, places, start, end, copies, pieces, contexts, inlined, places[hot], places[cold]
    )


def _gather(tables: "Iterable[array[int]]", columns: int) -> tuple[Ints, Ints]:
    """The rows of flat tables, and for each row the index of its table."""
    listed = list(tables)
    counts = ints([len(table) // columns for table in listed])
    rows = np.frombuffer(b"".join(listed), np.int64).reshape(-1, columns)
    return rows, np.repeat(np.arange(len(listed)), counts)


def find_locks(placement: Placement) -> Ints:
    """The offsets in the new code of the prefixes that make counters atomic."""
    locks, owners = _gather((fragment.locks for fragment in placement.fragments), 1)
    return np.asarray(locks[:, 0] + placement.addresses[owners] - placement.start)


def write_clones(placement: Placement) -> bytes:
    """The cloned jump tables, one after another."""
    sizes, bases, targets = _gather((fragment.clones for fragment in placement.fragments), 3)[0].T
    entries = (placement.copies(targets) - bases).astype("<i8").view(np.uint8).reshape(-1, 8)
    return bytes(entries[np.arange(8) < sizes[:, None]].data)


def link(
    program: Program, placement: Placement, redirected: Ints, spaces: Mapping[Space, int]
) -> bytearray:
    """The finished code. `redirected` is sorted; `spaces` has the addresses of those outside it."""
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

    fixups, owners = _gather((fragment.fixups for fragment in fragments), 5)
    kinds, fields, bases, space, targets = fixups.T
    is_copy = (space == Space.CODE) | ((space == Space.POINTER) & (find(redirected, targets) >= 0))
    clone_sizes = ints([sum(fragment.clones[::3]) for fragment in fragments])
    first_clones = (np.cumsum(clone_sizes) - clone_sizes)[
        np.searchsorted(placement.addresses, placement.hot_addresses)
    ]
    origins = np.zeros((len(Space), len(fragments)), np.int64)
    origins[Space.HOT], origins[Space.COLD] = placement.hot_addresses, placement.cold_addresses
    origins[Space.CLONES] = first_clones
    origins[Space.COUNTERS] = [fragment.first_counter for fragment in fragments]
    for outside, address in spaces.items():
        origins[outside] += address
    targets = np.where(is_copy, placement.copies(targets), targets + origins[space, owners])
    homes = placement.addresses[owners]
    store(homes + fields, targets - (homes + bases) * (kinds == FixupKind.REL32), targets)

    rows = program.survey.relative[program.survey.relative.field > 0]
    index, places = placement.copies_within(rows.field)
    rows = rows[index]
    targets = np.where(rows.use < TAKEN, placement.copies(rows.target), rows.target)
    store(places, targets - (places + rows.end - rows.field), targets)
    return code
