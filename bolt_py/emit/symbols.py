"""The output's symbols: a function's name goes to its copy. See docs/debugging.md."""

from collections.abc import Callable, Container
from dataclasses import replace

import numpy as np

from bolt_py.arrays import distinct, find
from bolt_py.elf import constants as c
from bolt_py.elf.debug_file import (
    DEBUG_DATA,
    DEBUG_LINK,
    read_debug_data,
    read_stripped_symbols,
    symbols_of,
)
from bolt_py.elf.headers import raw
from bolt_py.elf.symbols import SYMBOL, SymbolTable
from bolt_py.elf.writer import Writer
from bolt_py.emit.fragment import Fragment
from bolt_py.emit.linker import Placement
from bolt_py.emit.stretches import find_stretches
from bolt_py.lift.program import Program
from bolt_py.origin.image import OLD_TEXT
from bolt_py.origin.symbols import OLD_BODY

RUNTIME_NAME = "__bolt_runtime"
INLINED, CONTINUED = ".inlined", ".cont"
LINE_TABLES = (".debug_line", ".zdebug_line")


def write_symbols(
    program: Program, placement: Placement, writer: Writer, new_sections: Container[str] = ()
) -> None:
    """A stripped file gets a table too, with the names that tools could find for its input.

    Those are its exports, since gdb reads .dynsym only if there is no other table, and the symbols
    of its debug file, unless the output has one of its own.
    """
    binary, source, has_debug_file = program.binary, program.symbols, DEBUG_LINK in new_sections
    if not len(source.entries):
        if has_debug_file:
            stripped = symbols_of(read_debug_data(binary), binary)
        else:
            stripped = read_stripped_symbols(binary)
        source = with_exports(stripped, program.dynamic_symbols)
    for name in (DEBUG_DATA,) if has_debug_file else (DEBUG_DATA, DEBUG_LINK):
        if (index := writer.index_of(name)) is not None and not writer.sections[index].is_loaded:
            writer.remove_section(index)
    code_section = writer.index_of(".bolt.text") or 0
    table = move_symbols(program, placement, source, code_section, writer.moved)
    if len(table.entries) > len(source.entries) or source is not program.dynamic_symbols:
        _store(writer, table)
    if has_debug_file or any(name in new_sections for name in LINE_TABLES):
        _hand_over_text(writer, code_section)


def _hand_over_text(writer: Writer, code_section: int) -> None:
    """valgrind looks for source lines only in the section that is named `.text`."""
    if (old := writer.index_of(".text")) is not None:
        writer.sections[old] = replace(writer.sections[old], name=OLD_TEXT)
    writer.sections[code_section] = replace(writer.sections[code_section], name=".text")


def with_exports(table: SymbolTable | None, exports: SymbolTable) -> SymbolTable:
    """`.gnu_debugdata` leaves out what .dynsym has."""
    if table is None:
        return exports
    is_missing = exports.has_address & ~exports.is_local
    is_missing &= find(distinct(table.values[table.has_address]), exports.values) < 0
    added = exports.entries[is_missing]
    added["name"] += len(table.strings)
    strings = table.strings + exports.strings * bool(len(added))
    return SymbolTable(np.concatenate([table.entries, added]), strings)


def move_symbols(
    program: Program,
    placement: Placement,
    source: SymbolTable,
    code_section: int,
    moved: Callable[[int], int],
) -> SymbolTable:
    """`moved` tells where the output has the section that the input has at an address."""
    entries, strings = source.entries.copy(), bytearray(source.strings)
    added: list[tuple[int, ...]] = []
    name_offsets: dict[str, int] = {}

    def add(name: str, section: int, value: int, size: int) -> None:
        if name not in name_offsets:
            name_offsets[name] = len(strings)
            strings.extend(raw(name) + b"\0")
        added.append((name_offsets[name], c.STT_FUNC, 0, section, value, size))

    stretches = find_stretches(program, placement)
    functions = np.flatnonzero(source.is_function)
    starts = distinct(program.regions.starts[stretches.functions])
    aliases: dict[int, list[int]] = {}
    for index in functions[find(starts, source.values[functions]) >= 0].tolist():
        aliases.setdefault(int(source.values[index]), []).append(index)
    names = {start: source.name(indices[0]).partition("@")[0] for start, indices in aliases.items()}
    for address, end, function, number, is_called in zip(*(x.tolist() for x in stretches)):
        if function < 0:
            if source is not program.dynamic_symbols:
                add(RUNTIME_NAME, code_section, address, end - address)
            continue
        start = program.regions.all[function].start
        if start not in aliases:
            continue
        fragment = placement.fragments[number] if number >= 0 else None
        if suffix := _suffix(function, fragment, is_called):
            add(names[start] + suffix, code_section, address, end - address)
            continue
        old = source.entries[aliases[start][0]]
        add(names[start] + OLD_BODY, old["section"], start, old["size"])
        place = {"value": address, "size": end - address, "section": code_section}
        for column, value in place.items():
            entries[column][aliases[start]] = value
    for index, section in enumerate(program.binary.sections):
        if section.is_loaded and (shift := moved(section.address) - section.address):
            entries["value"][entries["section"] == index] += shift
    end = count_locals(source)
    parts = entries[:end], np.array(added, SYMBOL), entries[end:]
    return SymbolTable(np.concatenate(parts), bytes(strings))


def _suffix(function: int, fragment: Fragment | None, is_called: bool) -> str:
    """`fragment` is the one that the stretch begins. The function's own entry has no suffix."""
    if fragment is None or fragment.function != function:
        return INLINED if is_called else CONTINUED
    if fragment.entry < 0:
        return ".cold.0" if fragment.is_cold else ".hot.0"
    return ""


def count_locals(table: SymbolTable) -> int:
    return int(np.append(table.is_local, False).argmin())


def _store(writer: Writer, table: SymbolTable) -> None:
    content, local_count = table.entries.tobytes(), count_locals(table)
    for index, section in enumerate(writer.sections):
        if section.type == c.SHT_SYMTAB:
            writer.replace_section(section.link, table.strings)
            writer.replace_section(index, content, info=local_count)
            return
    link = writer.set_section(".strtab", table.strings, type=c.SHT_STRTAB)
    shape = {"alignment": 8, "entry_size": SYMBOL.itemsize}
    writer.set_section(".symtab", content, type=c.SHT_SYMTAB, link=link, info=local_count, **shape)
