"""What each address of an output's new code stands for."""

from functools import cached_property

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Ints, distinct, find, find_range, windows
from bolt_py.elf import address_map as maps
from bolt_py.elf.address_map import AddressMap
from bolt_py.elf.binary import Binary
from bolt_py.errors import BadInputError
from bolt_py.origin.instructions import decode_at

JUMP_SIZE = maps.PATCH_SIZES[maps.ENTRY]


def is_optimized(binary: Binary) -> bool:
    return maps.find_marked_segment(binary, maps.MAP_MAGIC) is not None


def read_new_code(output: Binary) -> "NewCode":
    tables = maps.find_marked_segment(output, maps.MAP_MAGIC)
    tables = tables or maps.find_marked_segment(output, maps.COUNTERS_MAGIC)
    address_map = maps.read_address_map(output, tables) if tables else None
    if address_map is None:
        raise BadInputError(f"{output.path}: it has no address map, so bolt did not optimize it")
    code = NewCode(output, address_map)
    if not len(code.starts) or output.offset_of(code.start, code.end - code.start) is None:
        raise BadInputError(f"{output.path}: its address map describes code that it does not hold")
    return code


class NewCode:
    """The pieces of the map as parallel arrays."""

    def __init__(self, output: Binary, address_map: AddressMap) -> None:
        self.output = output
        self.map = address_map
        self.kinds: Ints = address_map.pieces[:, 0]
        self.sizes: Ints = address_map.pieces[:, 1]
        self.olds: Ints = address_map.pieces[:, 2]
        self.starts = address_map.new_addresses
        self.ends: Ints = self.starts + self.sizes
        self.start = address_map.code_address
        self.end = self.start + int(self.sizes.sum())

    def holds(self, addresses: Ints) -> Bools:
        return (addresses >= self.start) & (addresses < self.end)

    def piece_at(self, addresses: Ints) -> Ints:
        """The index of each address's piece, or -1 outside the new code."""
        return find_range(self.starts, self.ends, addresses)

    def old_addresses(self, addresses: Ints) -> Ints:
        """Padding stands for the code after it. An address outside the new code stays as it is."""
        index = self.piece_at(addresses)
        inside = (self.kinds[index] == maps.COPY) * (addresses - self.starts[index])
        return np.where(index >= 0, self.olds[self._after_padding[index]] + inside, addresses)

    def old_targets(self, addresses: Ints) -> Ints:
        """The same for what calls and pointers lead to.

        A function that began with a jump may have lost it, and its copy then begins elsewhere.
        """
        targets, sites = self.entry_jumps
        index = find(targets, addresses)
        return np.where(index >= 0, np.append(sites, 0)[index], self.old_addresses(addresses))

    def old_return_addresses(self, addresses: Ints, original: Binary) -> Ints:
        """The end of the old call, for the end of its copy. Other code may follow the copy."""
        index, found = self.piece_at(addresses - 1), self.old_addresses(addresses - 1) + 1
        is_replaced = (index >= 0) & (self.kinds[index] != maps.COPY)
        found[is_replaced] = decode_at(original, self.olds[index[is_replaced]]).end
        return found

    def follows_call(self, addresses: Ints) -> Bools:
        """Which addresses follow a piece that ends with a call."""
        before = find(self.ends, addresses)
        pieces = distinct(before[before >= 0])
        is_call = self.kinds[pieces] == maps.RESUME
        if len(pieces):
            spans = zip(self.starts[pieces].tolist(), self.sizes[pieces].tolist())
            listing, firsts, _ = x86.decode([(at, self.output.read(at, n)) for at, n in spans])
            last = np.append(x86.PLAIN, listing.kind)[firsts[1:]]
            is_old = np.isin(self.kinds[pieces], (maps.COPY, maps.GOT_CALL))
            is_call |= is_old & np.isin(last, (x86.CALL, x86.INDIRECT_CALL))
        return find(pieces[is_call], before) >= 0

    @cached_property
    def entry_jumps(self) -> tuple[Ints, Ints]:
        """Where the jumps at old entries lead, sorted, and where each lies."""
        patches = self.map.patches
        sites = patches[patches[:, 0] == maps.ENTRY, 1]
        offsets = self.output.offsets_of(sites, JUMP_SIZE)
        sites, offsets = sites[offsets >= 0], offsets[offsets >= 0]
        targets = sites + JUMP_SIZE + windows(self.output.data, "<i4")[offsets + 1]
        order = np.argsort(targets)
        return targets[order], sites[order]

    @cached_property
    def _after_padding(self) -> Ints:
        real = np.flatnonzero(self.kinds != maps.PADDING)
        following = np.searchsorted(real, np.arange(len(self.kinds)))
        return np.append(real, real[-1:] if len(real) else 0)[following]
