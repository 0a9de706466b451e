"""An output's symbol table, turned back into its input's."""

from collections import defaultdict

import numpy as np

from bolt_py.elf.symbols import SymbolTable
from bolt_py.origin.new_code import NewCode

OLD_BODY = ".org.0"


def restore_symbols(table: SymbolTable, code: NewCode) -> SymbolTable:
    """The names of a moved function go back to its old body, and those that were added go."""
    is_new = table.has_address & code.holds(table.values)
    copies: dict[str, list[tuple[int, int]]] = defaultdict(list)
    named = defaultdict(list)
    chosen = np.flatnonzero(is_new)
    values = table.values[chosen]
    for index, value, old in zip(*(x.tolist() for x in (chosen, values, code.old_targets(values)))):
        copies[table.name(index)].append((value, old))
        named[value].append(index)
    entries, is_kept = table.entries.copy(), ~is_new
    for index in np.flatnonzero(table.is_function & table.is_local & ~is_new).tolist():
        name, body = table.name(index), table.entries[index]
        if name.endswith(OLD_BODY) and (found := copies.get(name.removesuffix(OLD_BODY))):
            # Static functions of several files may have one name.
            aliases = named[min(found, key=lambda copy: abs(copy[1] - body["value"]))[0]]
            for column in ("value", "size", "section"):
                entries[column][aliases] = body[column]
            is_kept[aliases], is_kept[index] = True, False
    return SymbolTable(entries[is_kept], table.strings)
