"""The bounds and names of a file's functions, for uses that need no survey of their code."""

from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.debug_file import read_stripped_symbols
from bolt_py.elf.eh_frame import read_eh_frame
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.elf.symbols import read_symbols
from bolt_py.lift.regions import Regions, discover_regions, name_regions


def read_regions(binary: Binary) -> Regions:
    """With the names that profiles of the file use, which may be those of its debug file."""
    tables = read_symbols(binary, c.SHT_SYMTAB), read_symbols(binary, c.SHT_DYNSYM)
    frame, relocations = read_eh_frame(binary), read_dynamic_relocations(binary)
    regions = discover_regions(binary, frame, tables, relocations)
    if not len(tables[0].entries) and (stripped := read_stripped_symbols(binary)):
        name_regions(regions, stripped)
    return regions
