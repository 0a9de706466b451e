"""The size that a file would have after GNU strip, which is how growth is measured."""

from bolt_py.arrays import align_up
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.file_layout import file_alignment
from bolt_py.elf.headers import SECTION_HEADER, Section, raw

DEBUG_PREFIXES = (".debug", ".zdebug", ".gnu.debuglto_", ".gdb_index", ".stab", ".line")
LINKER_TYPES = (c.SHT_NULL, c.SHT_SYMTAB, c.SHT_STRTAB, c.SHT_SYMTAB_SHNDX, c.SHT_RELA, c.SHT_CREL)


def stripped_size(binary: Binary) -> int:
    """Exact for the files of the usual linkers, but for a few bytes of section names."""
    if not binary.sections:
        return len(binary.data)
    size = 0
    for load in binary.loads:
        if load.file_size:
            size += (load.address - size) % file_alignment([load]) + load.file_size
    kept = [section for section in binary.sections if _survives(section)]
    for section in kept:
        if not section.flags & c.SHF_ALLOC:
            size = align_up(size, max(1, section.alignment)) + section.file_size
    size += sum(len(raw(name)) + 1 for name in {"", ".shstrtab", *(s.name for s in kept)})
    return align_up(size, 8) + SECTION_HEADER.size * (len(kept) + 2)


def _survives(section: Section) -> bool:
    is_extra = section.type in LINKER_TYPES or section.name.startswith(DEBUG_PREFIXES)
    return bool(section.flags & c.SHF_ALLOC) or not is_extra
