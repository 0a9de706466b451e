"""The output's symbol table: a function's name goes to its copy, and its old body is `.org.0`."""

import numpy as np

from bolt_py.arrays import distinct, find, ints
from bolt_py.elf import constants as c
from bolt_py.elf.headers import raw
from bolt_py.elf.symbols import SYMBOL
from bolt_py.elf.writer import Writer
from bolt_py.emit.linker import Placement
from bolt_py.lift.program import Program

RUNTIME_NAME = "__bolt_runtime"
MAX_REPEATED_BYTES = 1 << 20


def write_symbols(program: Program, placement: Placement, writer: Writer) -> None:
    """A stripped file gets a table for the copies of the functions that it exports.

    That table repeats the exports, since gdb and perf read .dynsym only if there is no other.
    Where that would be large, the file stays without one: it was stripped to be small.
    """
    has_table = len(program.symbols.entries) > 0
    source = program.symbols if has_table else program.dynamic_symbols
    if not has_table and source.entries.nbytes + len(source.strings) > MAX_REPEATED_BYTES:
        return
    entries, strings = source.entries.copy(), bytearray(source.strings)
    code_section = writer.index_of(".bolt.text")
    added = []

    def add(name: str, section: int | None, value: int, size: int) -> None:
        added.append((len(strings), c.STT_FUNC, 0, section, value, size))
        strings.extend(raw(name) + b"\0")

    functions = np.flatnonzero(source.is_function)
    starts = distinct(program.regions.starts[ints([f.function for f in placement.fragments])])
    aliases: dict[int, list[int]] = {}
    for index in functions[find(starts, source.values[functions]) >= 0].tolist():
        aliases.setdefault(int(source.values[index]), []).append(index)
    for fragment, address in zip(placement.fragments, placement.addresses.tolist()):
        size = len(fragment.code)
        if fragment.function < 0:
            if has_table:
                add(RUNTIME_NAME, code_section, address, size)
            continue
        start = program.regions.all[fragment.function].start
        if not (indices := aliases.get(start)):
            continue
        name, old = source.name(indices[0]), source.entries[indices[0]]
        if fragment.door < 0:
            add(
                f"{name}.cold.0" if fragment.is_cold else f"{name}.hot.0",
                code_section,
                address,
                size,
            )
        elif has_table:
            add(f"{name}.org.0", old["section"], start, old["size"])
            for column, value in (("value", address), ("size", size), ("section", code_section)):
                entries[column][indices] = value
        else:
            added.append((old["name"], c.STT_FUNC, 0, code_section, address, size))
    if not added:
        return
    for index, section in enumerate(program.binary.sections):
        if section.is_loaded and (shift := writer.moved(section.address) - section.address):
            entries["value"][entries["section"] == index] += shift
    globals_ = np.flatnonzero(entries["info"] >> 4 != c.STB_LOCAL)
    locals_end = int(globals_[0]) if len(globals_) else len(entries)
    table = b"".join(
        part.tobytes()
        for part in (entries[:locals_end], np.array(added, SYMBOL), entries[locals_end:])
    )
    _store(writer, table, bytes(strings), locals_end + len(added))


def _store(writer: Writer, table: bytes, strings: bytes, local_count: int) -> None:
    for index, section in enumerate(writer.sections):
        if section.type == c.SHT_SYMTAB:
            writer.replace_section(section.link, strings)
            writer.replace_section(index, table, info=local_count)
            return
    link = writer.set_section(".strtab", strings, type=c.SHT_STRTAB)
    shape = {"alignment": 8, "entry_size": SYMBOL.itemsize}
    writer.set_section(".symtab", table, type=c.SHT_SYMTAB, link=link, info=local_count, **shape)
