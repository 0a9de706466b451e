"""The input's loaded image, from an output: the new code is left out, and each patch is undone."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bolt_py.arrays import Ints, align_up, windows
from bolt_py.elf import address_map as maps
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.debug_file import read_stripped_symbols
from bolt_py.elf.headers import Section
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.elf.symbols import SYMBOL, SymbolTable, read_symbols
from bolt_py.origin.covered_code import rebuild_covered_code
from bolt_py.origin.new_code import JUMP_SIZE, NewCode, is_optimized, read_new_code
from bolt_py.origin.symbols import restore_symbols

ADDED_PREFIX, OLD_TEXT = ".bolt.", ".bolt.org.text"


def as_original(binary: Binary) -> Binary:
    """The file itself or, if bolt has optimized it, what it was made from."""
    return restore_original(read_new_code(binary)) if is_optimized(binary) else binary


def restore_original(code: NewCode) -> Binary:
    """A file to analyze, not to run.

    Code and data have the input's addresses and bytes. The unwind records are the output's, which
    begin with the input's. The path and the build id are the output's too.
    """
    output, data = code.output, bytearray(code.output.data)
    sections = [_restore_section(section, code) for section in output.sections]
    segments = [s for s in output.segments if not s.address <= code.start < s.address + s.file_size]
    _undo_patches(code, data)
    image = replace(output, segments=segments, sections=sections)
    for site, covered in _covered_code(code, image, data):
        if (offset := output.offset_of(site, len(covered))) is not None:
            data[offset : offset + len(covered)] = covered
    symbols = read_symbols(output, c.SHT_SYMTAB)
    if (stripped := read_stripped_symbols(output)) and len(stripped.entries) > len(symbols.entries):
        symbols = stripped
    if len(symbols.entries):
        _store_symbols(restore_symbols(symbols, code), data, sections)
    return replace(image, data=bytes(data))


def _restore_section(section: Section, code: NewCode) -> Section:
    if section.name == OLD_TEXT:
        return replace(section, name=".text")
    is_added = section.name.startswith(ADDED_PREFIX) or section.address == code.start
    return Section("", c.SHT_NULL) if is_added else section


def _covered_code(code: NewCode, image: Binary, data: bytearray) -> Iterable[tuple[int, bytes]]:
    """The address of each entry jump, and what it replaced."""
    if code.map.version == 1:
        return rebuild_covered_code(code, replace(image, data=bytes(data)))
    patches, old = code.map.patches, code.map.overwritten
    sites = patches[patches[:, 0] == maps.ENTRY, 1].tolist()
    return zip(sites, (old[at : at + JUMP_SIZE] for at in range(0, len(old), JUMP_SIZE)))


def _undo_patches(code: NewCode, data: bytearray) -> None:
    output = code.output

    def undo(offsets: Ints, size: int, bases: Ints | int = 0) -> None:
        view, bases = windows(data, f"<i{size}"), np.broadcast_to(bases, offsets.shape)
        offsets, bases = offsets[offsets >= 0], bases[offsets >= 0]
        targets = view[offsets] + bases
        is_new = code.holds(targets)
        view[offsets[is_new]] = (code.old_targets(targets) - bases)[is_new]

    kinds, places, bases = code.map.patches.T
    bases = np.where(kinds == maps.DISPLACEMENT, places + 4, bases * (kinds == maps.TABLE_ENTRY))
    for kind in (maps.DISPLACEMENT, maps.TABLE_ENTRY, maps.POINTER, maps.IMMEDIATE):
        size = maps.PATCH_SIZES[kind]
        undo(output.offsets_of(places[kinds == kind], size), size, bases[kinds == kind])
    # Relocations that made room for the program headers are not where the map says.
    undo(read_dynamic_relocations(output).addend_offsets, 8)


def _store_symbols(table: SymbolTable, data: bytearray, sections: list[Section]) -> None:
    """At the end of the file, under headers that take the place of the old table's."""
    sections[:] = [Section("", c.SHT_NULL) if s.type == c.SHT_SYMTAB else s for s in sections]
    sections.append(Section(".strtab", c.SHT_STRTAB, offset=len(data), size=len(table.strings)))
    data += table.strings
    data += bytes(align_up(len(data), 8) - len(data))
    place = {"offset": len(data), "size": table.entries.nbytes, "link": len(sections) - 1}
    sections.append(Section(".symtab", c.SHT_SYMTAB, entry_size=SYMBOL.itemsize, **place))
    data += table.entries.tobytes()
