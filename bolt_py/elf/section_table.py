"""Where the output has the sections that are loaded."""

from dataclasses import replace

from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.file_layout import Layout, Span
from bolt_py.elf.headers import Section, raw
from bolt_py.elf.holes import is_cut
from bolt_py.elf.interpreters import stored_bss


def place_old_section(
    binary: Binary, old: Section, section: Section, layout: Layout, holes: list[Span]
) -> Section:
    """`section` is the `old` one, which has kept its address, under its new name."""
    if old in binary.strays:
        return replace(section, offset=layout.shifted(old.offset))
    if old.is_loaded and is_cut(old, holes):
        return Section(section.name, c.SHT_PROGBITS)  # Symbols may name it, so it stays, empty.
    load = next((load for load in reversed(binary.loads) if load.address <= old.address), None)
    if load is None:
        return section
    if old.type != c.SHT_NOBITS:
        return replace(section, offset=layout.offset_of(old.address))
    if load is binary.loads[-1] and stored_bss(binary) and not old.flags & c.SHF_TLS:
        return replace(section, type=c.SHT_PROGBITS, offset=layout.offset_of(old.address))
    return replace(section, offset=max(0, old.offset + layout.shifted(load.offset) - load.offset))


def add_names(names: bytearray, sections: list[Section]) -> list[int]:
    """Returns the offset of each section's name."""
    offsets = []
    for section in sections:
        offsets.append(len(names) if section.name else 0)
        names += raw(section.name) + b"\0" * bool(section.name)
    return offsets
