"""The two files under comparison, and the wording of a failure."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bolt_py.arrays import Bools, Ints, find_range, windows
from bolt_py.elf import address_map as maps
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import Segment
from bolt_py.errors import VerificationError
from bolt_py.verify.functions import Functions

NOWHERE = -1 << 62  # In place of an address.


@dataclass(frozen=True)
class Subject:
    original: Binary
    output: Binary
    map: maps.AddressMap
    tables: Segment  # The new read-only segment.
    functions: Functions

    @cached_property
    def is_instrumented(self) -> bool:
        return (
            self.output.read(self.tables.address, len(maps.COUNTERS_MAGIC)) == maps.COUNTERS_MAGIC
        )

    @cached_property
    def piece_starts(self) -> Ints:
        return self.map.new_addresses

    @cached_property
    def code_end(self) -> int:
        return self.map.code_address + int(self.map.pieces[:, 1].sum())

    @cached_property
    def entry_patches(self) -> Ints:
        return self.patched(maps.ENTRY)

    def patched(self, kind: int) -> Ints:
        """The addresses of the patches of one kind."""
        return np.asarray(self.map.patches[self.map.patches[:, 0] == kind, 1])

    def read_piece(self, piece: int) -> bytes:
        return self.output.read(int(self.piece_starts[piece]), int(self.map.pieces[piece, 1]))

    def is_new(self, addresses: Ints) -> Bools:
        return (addresses >= self.map.code_address) & (addresses < self.code_end)

    def pieces_at(self, addresses: Ints) -> Ints:
        return np.searchsorted(self.piece_starts, addresses, side="right") - 1

    def inside_entry_patch(self, addresses: Ints) -> Bools:
        starts = self.entry_patches
        return find_range(starts + 1, starts + maps.PATCH_SIZES[maps.ENTRY], addresses) >= 0

    def error(self, problem: str) -> VerificationError:
        """A failure that belongs to no function."""
        return VerificationError(f"{self.output.path}: {problem}")

    def error_at(self, address: int, problem: str, owner: int | None = None) -> VerificationError:
        """A failure at an old or a new address. Data is blamed on the code at `owner`."""
        place = f"{address:#x}"
        if owner is not None:
            address = owner
        if self.map.code_address <= address < self.code_end:
            address, is_copy = self._origin(address)
            place += f" (from {address:#x})" if is_copy else ""
        return self.error(f"{self.functions.name_at(address)}: at {place}: {problem}")

    def require(self, holds: Bools, addresses: Ints, problem: str) -> None:
        """Fail at the first address for which `holds` is false."""
        if not holds.all():
            raise self.error_at(int(addresses[holds.argmin()]), problem)

    def _origin(self, address: int) -> tuple[int, bool]:
        """The old address of new code. Padding counts as part of the code before it."""
        kinds, _, olds = self.map.pieces.T
        index = int(np.searchsorted(self.piece_starts, address, side="right")) - 1
        if kinds[index] != maps.PADDING:
            shift = address - int(self.piece_starts[index]) if kinds[index] == maps.COPY else 0
            return int(olds[index]) + shift, True
        before = np.flatnonzero(kinds[:index] != maps.PADDING)
        return int(olds[before[-1] if len(before) else np.argmax(kinds != maps.PADDING)]), False


def read_integers(binary: Binary, addresses: Ints, dtype: str) -> Ints:
    """The integer at each address; NOWHERE if the file does not hold it."""
    offsets = binary.offsets_of(addresses, np.dtype(dtype).itemsize)
    return np.where(offsets >= 0, windows(binary.data, dtype)[offsets].astype(np.int64), NOWHERE)
