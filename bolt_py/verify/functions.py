"""The input's functions, as its FDEs and symbols describe them."""

from dataclasses import dataclass
from functools import cached_property

from bolt_py.arrays import Ints, distinct, find_range, ints, joined
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.eh_frame import EhFrame, Fde, read_eh_frame
from bolt_py.elf.symbols import SymbolTable, read_symbols

MAX_NAME_SHOWN = 300


@dataclass(frozen=True)
class FdeIndex:
    """FDEs by address."""

    fdes: list[Fde]
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, frame: EhFrame) -> "FdeIndex":
        fdes = sorted(frame.fdes, key=lambda fde: fde.start)
        return cls(fdes, ints([fde.start for fde in fdes]), ints([fde.end for fde in fdes]))

    @cached_property
    def by_start(self) -> dict[int, Fde]:
        return {fde.start: fde for fde in self.fdes}

    @cached_property
    def lsdas(self) -> list[int]:
        return sorted({fde.lsda for fde in self.fdes if fde.lsda})

    def locate(self, addresses: Ints) -> Ints:
        return find_range(self.starts, self.ends, addresses)


@dataclass(frozen=True)
class Functions:
    frame: EhFrame
    index: FdeIndex
    symbols: SymbolTable
    dynamic_symbols: SymbolTable
    entries: Ints  # Where functions start, sorted.
    starts: Ints  # With `ends`: a tiling of all code into functions and the gaps between them.
    ends: Ints

    def locate(self, addresses: Ints) -> Ints:
        return find_range(self.starts, self.ends, addresses)

    def name_at(self, address: int) -> str:
        """The function that holds an address; for data, the object or the section."""
        (fde,) = self.index.locate(ints([address]))
        start = int(self.index.starts[fde]) if fde >= 0 else address
        for table in (self.symbols, self.dynamic_symbols):
            distance = address - table.values
            holds = (distance >= 0) & (distance < table.entries["size"]) & table.has_address
            for matches in (holds, table.is_function & (table.values == start)):
                if matches.any() and (name := table.name(int(matches.argmax()))):
                    return ascii(name[:MAX_NAME_SHOWN])[1:-1]
        return f"the function at {start:#x}" if fde >= 0 else "outside any function"


def read_functions(binary: Binary) -> Functions:
    frame = read_eh_frame(binary)
    index = FdeIndex.of(frame)
    tables = read_symbols(binary, c.SHT_SYMTAB), read_symbols(binary, c.SHT_DYNSYM)
    values = joined([table.values[table.is_function] for table in tables])
    sizes = joined([table.entries["size"][table.is_function] for table in tables])
    loose = index.locate(values) < 0
    area_starts = ints([area.address for area in binary.code_areas])
    area_ends = ints([area.end for area in binary.code_areas])
    symbol_ends = (values + sizes)[loose]
    edges = [index.starts, index.ends, values[loose], symbol_ends[index.locate(symbol_ends) < 0]]
    cuts = distinct(*edges, area_starts, area_ends)
    in_code = find_range(area_starts, area_ends, cuts[:-1]) >= 0
    entries = distinct(index.starts, values)
    return Functions(frame, index, *tables, entries, cuts[:-1][in_code], cuts[1:][in_code])
