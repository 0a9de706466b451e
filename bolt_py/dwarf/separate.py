"""Writing a separate debug file, as `objcopy --only-keep-debug` would."""

import os
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bolt_py.dwarf.sections import compress_section
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.file_layout import Chunks
from bolt_py.elf.headers import FILE_HEADER, SEGMENT_HEADER, Section
from bolt_py.elf.section_table import add_names
from bolt_py.elf.symbols import SYMBOL, SymbolTable
from bolt_py.emit.symbols import count_locals

SHARED_LINK = ".gnu_debugaltlink"  # To the file in which dwz keeps what several programs share.
Contents = list[tuple[Section, bytes]]


def build_debug_file(
    output: Binary, old: Binary, changed: Mapping[str, bytes], symbols: SymbolTable
) -> bytes:
    """`old` is the input's debug file. The symbols have the output's section numbers."""
    kept = [0, *(i for i, section in enumerate(output.sections) if section.flags & c.SHF_ALLOC)]
    contents = [_placeholder(output, output.sections[index]) for index in kept]
    contents += _debug_contents(old, changed)
    table = _renumbered(symbols, kept)
    shape = {"link": len(contents) + 1, "info": count_locals(table), "entry_size": SYMBOL.itemsize}
    contents += [
        (Section(".symtab", c.SHT_SYMTAB, alignment=8, **shape), table.entries.tobytes()),
        (Section(".strtab", c.SHT_STRTAB), table.strings),
    ]
    return _pack(output, contents)


def _placeholder(output: Binary, section: Section) -> tuple[Section, bytes]:
    """Of what is loaded, only the notes are repeated: they hold the build id."""
    if section.type in (c.SHT_NOTE, c.SHT_NULL):
        return section, output.content(section)
    return replace(section, type=c.SHT_NOBITS, link=0, info=0), b""


def _debug_contents(old: Binary, changed: Mapping[str, bytes]) -> Contents:
    contents: Contents = []
    added = [Section(name, c.SHT_PROGBITS) for name in changed if not old.section(name)]
    for section in [*old.sections, *added]:
        if section.flags & c.SHF_ALLOC or section.type not in (c.SHT_PROGBITS, c.SHT_NOTE):
            continue
        content = changed.get(section.name, old.content(section))
        if section.name in changed and section.flags & c.SHF_COMPRESSED:
            content = compress_section(content)
        elif section.name == SHARED_LINK:  # A relative path counts from the debug file.
            path, _, build_id = content.partition(b"\0")
            path = os.path.join(os.fsencode(old.path.resolve().parent), path)
            content = os.path.normpath(path) + b"\0" + build_id
        if content:
            contents.append((replace(section, link=0, info=0), content))
    return contents


def _renumbered(symbols: SymbolTable, kept: list[int]) -> SymbolTable:
    numbers = np.full(1 << 16, -1)
    numbers[kept] = range(len(kept))
    numbers[c.SHN_LORESERVE :] = range(c.SHN_LORESERVE, len(numbers))
    new = numbers[symbols.entries["section"]]
    entries = symbols.entries[new >= 0]
    entries["section"] = new[new >= 0]
    return SymbolTable(entries, symbols.strings)


def _pack(output: Binary, contents: Contents) -> bytes:
    names, own = bytearray(b"\0"), Section(".shstrtab", c.SHT_STRTAB)
    name_offsets = add_names(names, [*(section for section, _ in contents), own])
    file, headers, offsets = Chunks(), [], {}
    start = FILE_HEADER.size + len(output.segments) * SEGMENT_HEADER.size
    file.append(bytearray(start), 1)
    for (section, content), name in zip([*contents, (own, bytes(names))], name_offsets):
        if section.type != c.SHT_NULL:
            size = section.size if section.type == c.SHT_NOBITS else len(content)
            offset = file.append(content, min(8, max(1, section.alignment)))
            section = replace(section, offset=offset, size=size)
        if section.type == c.SHT_NOTE:
            offsets[section.address] = section.offset
        headers.append(section.pack(name))
    segments = [
        replace(segment, offset=offsets[segment.address])
        if segment.type == c.PT_NOTE and segment.address in offsets
        else replace(segment, file_size=min(segment.file_size, max(0, start - segment.offset)))
        for segment in output.segments
    ]
    header = output.header._replace(
        segment_table=FILE_HEADER.size,
        section_table=file.append(b"".join(headers), 8),
        section_count=len(headers),
        names_index=len(headers) - 1,
    )
    file.overwrite(0, FILE_HEADER.pack(*header) + b"".join(s.pack() for s in segments))
    return b"".join(file.chunks)
