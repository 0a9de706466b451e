"""Function discovery: the ranges of code that FDEs and symbols describe, and their names."""

import bisect
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bolt_py.arrays import Ints, find_range, ints, joined
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.eh_frame import EhFrame
from bolt_py.elf.relocations import DynamicRelocations
from bolt_py.elf.symbols import SymbolTable
from bolt_py.ir.function import Region
from bolt_py.ir.reasons import Pin, Reason

NAMELESS = "__BOLT_FDE_FUNCat"
PLT_SECTIONS = (".plt", ".plt.got", ".plt.sec", ".iplt")
FILLER = re.compile(
    rb"\0*|(?:\xcc|\x66*(?:\x90|\x2e?\x0f\x1f(?:\0|\x40\0|\x44\0\0|\x80\0{4}|\x84\0{5})))*"
)
GOT_JUMP = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?(\x41\xbb....)?\xf2?\xff\x25(....)", re.DOTALL)


@dataclass(frozen=True)
class Regions:
    """Sorted and disjoint."""

    all: list[Region]
    addresses: dict[str, int]  # Every name that a profile may use.
    code_ends: Ints

    @cached_property
    def starts(self) -> Ints:
        return ints(self._starts)

    @cached_property
    def ends(self) -> Ints:
        return ints([region.end for region in self.all])

    @cached_property
    def padded_ends(self) -> Ints:
        """Where the next region starts, or the section ends."""
        limits = self.code_ends[np.searchsorted(self.code_ends, self.starts, side="right")]
        return np.minimum(limits, joined([self.starts[1:], limits[-1:]]))

    @cached_property
    def got_slots(self) -> dict[int, int]:
        """From each plain PLT stub to the slot that it jumps through."""
        return {region.start: region.got_slot for region in self.all if region.got_slot}

    @cached_property
    def _starts(self) -> list[int]:
        return [region.start for region in self.all]

    def locate(self, addresses: Ints) -> Ints:
        return find_range(self.starts, self.ends, addresses)

    def index_at(self, address: int) -> int:
        index = bisect.bisect_right(self._starts, address) - 1
        return index if index >= 0 and address < self.all[index].end else -1

    def at(self, address: int) -> Region | None:
        index = self.index_at(address)
        return self.all[index] if index >= 0 else None

    def address_of(self, name: str) -> int | None:
        if name not in self.addresses and re.fullmatch(NAMELESS + "[0-9a-f]{1,12}", name):
            address = int(name.removeprefix(NAMELESS), 16)
            region = self.at(address)
            return address if region and region.start == address else None
        return self.addresses.get(name)


def discover_regions(
    binary: Binary,
    frame: EhFrame,
    tables: tuple[SymbolTable, SymbolTable],
    relocations: DynamicRelocations,
) -> Regions:
    """FDEs give the bounds; symbols fill in where there is none. `tables`: static, dynamic."""
    addresses: dict[str, int] = {}
    symbols: dict[int, tuple[str, int]] = {}
    for table in tables:
        _collect_names(table, addresses, symbols)
    regions = []
    fdes = sorted(frame.fdes, key=lambda fde: fde.start)
    fde_starts, symbol_starts = [fde.start for fde in fdes], sorted(symbols)
    for area in binary.code_areas:
        if area.name in PLT_SECTIONS:
            stubs = _find_stubs(binary, area.name, area.address, area.end, tables[1], relocations)
            for stub in stubs:
                if addresses.setdefault(stub.name, stub.start) != stub.start:
                    stub.name = f"{NAMELESS}{stub.start:x}"
            regions += stubs
            continue
        low, high = (bisect.bisect_left(fde_starts, edge) for edge in (area.address, area.end))
        found = [Region(fde.start, fde.end, "", fde) for fde in fdes[low:high]]
        low, high = (bisect.bisect_left(symbol_starts, edge) for edge in (area.address, area.end))
        loose = ints(symbol_starts[low:high])
        bounds = ints([r.start for r in found]), ints([r.end for r in found])
        for start in loose[find_range(*bounds, loose) < 0].tolist():
            found.append(Region(start, start + symbols[start][1], ""))
        regions += _separate(sorted(found, key=lambda region: region.start), area.end)
    for region in regions:
        if not region.name:
            region.name = symbols.get(region.start, (f"{NAMELESS}{region.start:x}",))[0]
    return Regions(regions, addresses, ints([area.end for area in binary.code_areas]))


def name_regions(regions: Regions, table: SymbolTable) -> None:
    """Take names, and nothing else, from symbols that are not in the input."""
    symbols: dict[int, tuple[str, int]] = {}
    _collect_names(table, regions.addresses, symbols)
    for region in regions.all:
        if region.name.startswith(NAMELESS) and region.start in symbols:
            region.name = symbols[region.start][0]


def _separate(found: list[Region], limit: int) -> list[Region]:
    """Cut each region at the next one's start. Bounds that had to be guessed keep it in place."""
    reached = 0
    for region, following in zip(found, [*(region.start for region in found[1:]), limit]):
        end = region.end
        if end <= region.start:
            region.end, region.pin = following, Pin(Reason.UNBOUNDED)
        elif end > following or (region.fde and region.start < reached):
            region.end, region.pin = min(end, following), Pin(Reason.OVERLAPPING)
        if region.fde:
            reached = max(reached, end)
    return [region for region in found if region.end > region.start]


def _collect_names(
    table: SymbolTable, addresses: dict[str, int], functions: dict[int, tuple[str, int]]
) -> None:
    """Name each symbol as LLVM BOLT does: a local one is `name/N` and `name/file/N`."""
    files = np.flatnonzero(table.types == c.STT_FILE)
    file_names = ["", *(table.name(index) for index in files.tolist())]
    chosen = np.flatnonzero(table.has_address & (table.values > 0))
    chosen = chosen[np.argsort(table.values[chosen], kind="stable")]
    columns = (table.values, table.entries["size"], table.is_local, table.is_function)
    rows = zip(
        chosen.tolist(),
        np.searchsorted(files, chosen).tolist(),
        *(column[chosen].tolist() for column in columns),
    )
    seen: Counter[str] = Counter()
    for index, file, value, size, is_local, is_function in rows:
        if not (name := table.name(index)):
            continue
        if is_local:
            long_name = f"{name}/{file_names[file]}"
            seen[name] += 1
            seen[long_name] += 1
            name = f"{name}/{seen[name]}"
            if is_function:
                addresses[f"{long_name}/{seen[long_name]}"] = value
        if is_function and addresses.setdefault(name, value) == value:
            first_name, first_size = functions.get(value, (name, 0))
            functions[value] = first_name, max(size, first_size)


def _find_stubs(
    binary: Binary,
    section: str,
    start: int,
    end: int,
    symbols: SymbolTable,
    relocations: DynamicRelocations,
) -> list[Region]:
    """Stubs are 8 or 16 bytes long, and are named for the symbol of the slot they jump through."""
    code, pin = binary.read(start, end - start), Pin(Reason.STUB)
    stubs = [Region(start, end, f"__BOLT_PSEUDO_{section}", None, pin, 0, True)]
    for offset in range(0, len(code), 8):
        if not (jump := GOT_JUMP.match(code, offset)):
            continue
        slot = start + jump.end() + int.from_bytes(jump[2], "little", signed=True)
        row = int(np.searchsorted(relocations.places, slot))
        if row == len(relocations.places) or relocations.places[row] != slot:
            continue
        symbol = int(relocations.symbols[row])
        name = f"*ABS*+{int(relocations.addends[row]):#x}"
        if 0 < symbol < len(symbols.entries):
            name = symbols.name(symbol)
        stubs[-1].end = start + offset
        plain_slot = 0 if jump[1] else slot  # mold's stubs also load a number for the resolver.
        stubs.append(Region(start + offset, end, f"{name}@PLT", None, pin, plain_slot, True))
    return [stub for stub in stubs if stub.end > stub.start]
