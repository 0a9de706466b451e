"""The vtables of the Itanium C++ ABI, as symbols and type information show them."""

import numpy as np

from bolt_py.arrays import Ints, distinct, find, ints, joined, windows
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary, within
from bolt_py.elf.relocations import DynamicRelocations
from bolt_py.elf.symbols import SymbolTable

HEAD = 16  # Before the first slot: the offset to the object's top, and the type information.
CLASS_KINDS = b"_ZTVN10__cxxabiv1"  # Every class's type information starts with such a vtable.
MAX_TOP = 1 << 20


def find_vtables(
    binary: Binary, symbols: SymbolTable, exports: SymbolTable, relocations: DynamicRelocations
) -> tuple[Ints, Ints]:
    """The first slot and the end of each. Sorted and disjoint."""
    named = _with_prefix(symbols, b"_ZTV")
    named = named[symbols.has_address[named] & (symbols.entries["size"][named] > HEAD)]
    if len(named):
        firsts, rows = np.unique(symbols.values[named] + HEAD, return_index=True)
        return firsts, (symbols.values + symbols.entries["size"])[named[rows]]
    return _find_by_type_information(binary, exports, relocations)


def _with_prefix(symbols: SymbolTable, prefix: bytes) -> Ints:
    text = np.frombuffer(symbols.strings + bytes(len(prefix)), np.uint8)
    names = symbols.entries["name"]
    rows = np.flatnonzero(names < len(symbols.strings))
    for position, letter in enumerate(prefix):
        rows = rows[text[names[rows] + position] == letter]
    return rows


def _find_by_type_information(
    binary: Binary, exports: SymbolTable, rows: DynamicRelocations
) -> tuple[Ints, Ints]:
    """Slots follow a small number and a pointer to type information, while they are code."""
    types = rows.places[np.isin(rows.symbols, _with_prefix(exports, CLASS_KINDS))]
    is_own = rows.types == c.R_X86_64_RELATIVE
    heads = rows.places[is_own & (find(types, rows.addends) >= 0)]
    tops = windows(binary.data, "<i8")[binary.offsets_of(heads - 8, 8)]
    heads = heads[(tops <= 0) & (tops > -MAX_TOP) & (find(rows.places, heads - 8) < 0)]
    functions = np.flatnonzero(exports.types == c.STT_FUNC)
    is_own_code = within(binary.code_areas, rows.addends)
    is_code = np.where(is_own, is_own_code, np.isin(rows.symbols, functions))
    slots = distinct(rows.places[is_code])
    run_ends = joined([slots[np.diff(slots, append=0) != 8] + 8, ints([1 << 62])])
    firsts = heads[find(slots, heads + 8) >= 0] + 8
    return firsts, run_ends[np.searchsorted(run_ends, firsts, side="right")]
