"""Where the old addresses of one function went. An address may have no copy, or several."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, joined
from bolt_py.dwarf.unit import Range
from bolt_py.elf import address_map as maps
from bolt_py.elf.address_map import AddressMap
from bolt_py.elf.binary import Binary
from bolt_py.origin.instructions import decode_at

_UNCHANGED = (maps.COPY, maps.PADDING)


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
    def __init__(
        self, entry: int, fragments: list[Range], runs: list[Run], is_inlined: bool
    ) -> None:
        self.entry = entry
        self.is_inlined = is_inlined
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
        merged: list[Range] = []
        for start, end in sorted(parts):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif start < end:
                merged.append((start, end))
        return merged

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
    """All moved and inlined functions, by their old entry address."""

    def __init__(self, binary: Binary, address_map: AddressMap, fragments: Ints) -> None:
        self.start = address_map.code_address
        self._binary = binary
        self._pieces = address_map.pieces
        self._new_addresses = address_map.new_addresses
        real = np.flatnonzero(self._pieces[:, 0] != maps.PADDING)
        firsts = self._new_addresses[real].searchsorted(fragments[:, 0])
        contexts = np.append(address_map.contexts[real], 0)[firsts]
        self._fragments: dict[int, dict[int, list[Range]]] = {}  # By entry, then by context.
        for (start, end, entry), context in zip(fragments.tolist(), contexts.tolist()):
            if start < end:
                self._fragments.setdefault(entry, {}).setdefault(context, []).append((start, end))
        self.entries = np.array(sorted(self._fragments), np.int64)
        patches = address_map.patches
        self.entry_jumps: Ints = patches[patches[:, 0] == maps.ENTRY, 1]

    def translations(self, entry: int) -> list[Translation]:
        """The function's own copy, and each inlined call of it, which has a frame like any call."""
        return [
            Translation(entry, fragments, self._runs(fragments), is_inlined=context > 0)
            for context, fragments in sorted(self._fragments[entry].items())
        ]

    def _runs(self, fragments: list[Range]) -> list[Run]:
        chosen = joined(
            [np.arange(*self._new_addresses.searchsorted(each)) for each in sorted(fragments)]
        )
        columns = *self._pieces[chosen].T, self._new_addresses[chosen], *self._originals[chosen].T
        runs = []
        for kind, size, old, new, old_kind, old_end in zip(*(x.tolist() for x in columns)):
            end = new + size
            if kind == maps.COPY and size:
                runs.append(Run(old, old + size, new, end))
            elif kind == maps.JUMP and old_kind != x86.JMP:
                runs.append(Run(old, old + 1, new, end, is_added=True))
            elif kind in (maps.GUARD, maps.CASE):
                runs.append(Run(old, old + 1, new, end))
            # A caller's variables are looked up at the call's last byte, and compilers end the
            # locations that a call destroys just before it.
            elif kind == maps.GOT_CALL:
                runs.append(Run(old, old_end - 1, new, end - 1))
                runs.append(Run(old_end - 1, old_end, end - 1, end))
            elif kind == maps.ENTER:
                runs.append(Run(old, old_end - 1, new, end))
            elif kind == maps.RESUME:
                runs.append(Run(old_end - 1, old_end, new, end))
            elif kind not in _UNCHANGED:
                runs.append(Run(old, old_end, new, end))
        return runs

    @cached_property
    def _originals(self) -> Ints:
        """For each piece that is no plain copy, the kind and the end of the old instruction."""
        rewritten = ~np.isin(self._pieces[:, 0], _UNCHANGED)
        found = np.zeros((len(rewritten), 2), np.int64)
        found[rewritten] = np.column_stack(decode_at(self._binary, self._pieces[rewritten, 2])[:2])
        return found
