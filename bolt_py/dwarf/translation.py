"""Where the old addresses of one function went. An address may have no copy, or several."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.engine import MAX_INSTRUCTION_SIZE
from bolt_py.arrays import Ints
from bolt_py.dwarf.unit import Range
from bolt_py.elf import address_map as kinds
from bolt_py.elf.address_map import AddressMap
from bolt_py.elf.binary import Binary


class Run(NamedTuple):
    """New bytes that stand for old ones in order. The last old byte takes up any difference."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int
    is_added: bool = False  # A jump that the old code lacks, and that begins no statement.

    def new_address(self, old: int) -> int:
        if old >= self.old_end:
            return self.new_end
        return min(self.new_start + max(0, old - self.old_start), self.new_end - 1)


class Translation:
    def __init__(self, entry: int, fragments: list[Range], runs: list[Run]) -> None:
        self.entry = entry
        self.fragments = fragments
        self.runs = runs  # By new address.
        self._by_old = sorted(runs)
        self._starts = [run.old_start for run in self._by_old]
        self._reach = list(accumulate((run.old_end for run in self._by_old), max))

    @property
    def has_entry(self) -> bool:
        return self.fragments[0][0] in self.copies(self.entry)

    def ranges(self, old_ranges: Iterable[Range]) -> list[Range]:
        """Sorted, and joined where they touch."""
        parts = (
            (run.new_address(start), run.new_address(end))
            for start, end in old_ranges
            for run in self._overlapping(start, end)
        )
        joined: list[Range] = []
        for start, end in sorted(parts):
            if joined and start <= joined[-1][1]:
                joined[-1] = joined[-1][0], max(end, joined[-1][1])
            elif start < end:
                joined.append((start, end))
        return joined

    def copies(self, address: int) -> list[int]:
        """Of the instruction at `address`."""
        runs = self._overlapping(address, address + 1)
        return sorted(run.new_address(address) for run in runs if not run.is_added)

    def copies_of_end(self, address: int) -> list[int]:
        """The end of each copy of the instruction that ends at `address`."""
        runs = self._overlapping(address - 1, address)
        return sorted(run.new_address(address) for run in runs if not run.is_added)

    def _overlapping(self, start: int, end: int) -> Iterator[Run]:
        index = bisect_left(self._starts, end) - 1
        while index >= 0 and self._reach[index] > start:
            if self._by_old[index].old_end > start:
                yield self._by_old[index]
            index -= 1


class MovedCode:
    """All moved functions, by their old entry address."""

    def __init__(self, binary: Binary, address_map: AddressMap, fragments: Ints) -> None:
        self.start = address_map.code_address
        self._binary = binary
        self._pieces = address_map.pieces
        self._new_addresses = address_map.new_addresses
        self._fragments: dict[int, list[Range]] = {}
        for start, end, entry in fragments.tolist():
            if start < end:
                self._fragments.setdefault(entry, []).append((start, end))
        self.entries = np.array(sorted(self._fragments), np.int64)
        patches = address_map.patches
        self.entry_jumps: Ints = patches[patches[:, 0] == kinds.ENTRY, 1]

    def translation(self, entry: int) -> Translation:
        rows = []
        for bounds in sorted(self._fragments[entry]):
            chosen = slice(*self._new_addresses.searchsorted(bounds))
            rows += np.column_stack([self._pieces[chosen], self._new_addresses[chosen]]).tolist()
        rewritten = sorted({old for kind, _, old, _ in rows if kind not in _UNCHANGED})
        originals = self._decode_first(rewritten)
        runs = []
        for kind, size, old, new in rows:
            if kind == kinds.COPY and size:
                runs.append(Run(old, old + size, new, new + size))
            elif kind not in _UNCHANGED:
                old_kind, old_size = originals.get(old, (x86.PLAIN, 1))
                if kind == kinds.JUMP and old_kind != x86.JMP:
                    runs.append(Run(old, old + 1, new, new + size, is_added=True))
                elif kind == kinds.GOT_CALL:
                    # A caller's variables are looked up at the call's last byte, and compilers end
                    # the locations that a call destroys just before it.
                    runs.append(Run(old, old + old_size - 1, new, new + size - 1))
                    runs.append(Run(old + old_size - 1, old + old_size, new + size - 1, new + size))
                else:
                    runs.append(Run(old, old + old_size, new, new + size))
        return Translation(entry, self._fragments[entry], runs)

    def _decode_first(self, addresses: list[int]) -> dict[int, tuple[int, int]]:
        """The kind and size of the old instruction at each address."""
        if not addresses:
            return {}
        offsets = self._binary.offsets_of(np.array(addresses, np.int64)).tolist()
        codes = [self._binary.data[at : at + MAX_INSTRUCTION_SIZE] for at in offsets]
        code, firsts, sizes = x86.decode(list(zip(addresses, codes)))
        return {
            address: (int(code.kind[first]), int(code.size[first]))
            for address, first, size in zip(addresses, firsts, sizes)
            if size
        }


_UNCHANGED = (kinds.COPY, kinds.PADDING)
