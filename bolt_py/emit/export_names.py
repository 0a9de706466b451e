"""Names for the copies of exported functions, for `dladdr` and `backtrace_symbols`."""

import numpy as np

from bolt_py.arrays import distinct, find, find_range
from bolt_py.elf.address_map import PADDING
from bolt_py.elf.extra_symbols import GrowingTables, make_symbols
from bolt_py.emit.linker import Placement
from bolt_py.emit.stretches import find_stretches
from bolt_py.lift.program import Program


def name_copies(program: Program, placement: Placement, tables: GrowingTables) -> bytes:
    """A symbol for each stretch with code that `dladdr` named. Of aliases, it gives the first."""
    symbols = program.dynamic_symbols
    starts, ends, functions, *_ = find_stretches(program, placement)
    values, first = np.unique(symbols.values[tables.exports], return_index=True)
    entries = np.append(program.regions.starts, -1)[functions]
    found = find(values, entries)
    twins = tables.exports[first][found]
    sizes = symbols.entries["size"][twins] * (found >= 0)

    kinds, _, olds, news = placement.pieces.T
    homes = find_range(starts, ends, news)
    distances = olds - entries[homes]
    is_own = (homes >= 0) & (kinds != PADDING) & (distances >= 0) & (distances < sizes[homes])
    named = distinct(homes[is_own])
    return make_symbols(symbols, twins[named], starts[named], (ends - starts)[named])
