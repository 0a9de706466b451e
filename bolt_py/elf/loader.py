"""Questions about dynamic linking that LIEF answers.

LIEF takes half a second to import and copies the file, so it is called only when asked, and
only on files whose header tables have been checked.
"""

import io
import warnings
from enum import Enum
from itertools import takewhile
from typing import TYPE_CHECKING

from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import Segment
from bolt_py.elf.late_import import load_lief
from bolt_py.errors import BadInputError

if TYPE_CHECKING:
    import lief


def count_dynamic_symbols(binary: Binary) -> int:
    """Without section headers, only the hash tables and the relocations tell the number."""
    return len(_parse(binary, symbols=True).dynamic_symbols)


def read_loader_view(binary: Binary) -> tuple[list[Segment], list[tuple[int, int]]]:
    """The program headers, and the dynamic entries as tag (its low 32 bits) and value."""
    parsed = _parse(binary, symbols=False)
    with warnings.catch_warnings(action="ignore"):  # LIEF warns of each number that it cannot name.
        segments = [
            Segment(
                _number(s.type),
                s.raw_flags,
                *(s.file_offset, s.virtual_address, s.physical_address),
                *(s.physical_size, s.virtual_size, s.alignment),
            )
            for s in parsed.segments
        ]
        entries = [(_number(entry.tag), entry.value) for entry in parsed.dynamic_entries]
    return segments, list(takewhile(lambda entry: entry[0], entries))


def _number(member: Enum | int) -> int:
    return (member if isinstance(member, int) else int(member.value)) % (1 << 32)


def _parse(binary: Binary, symbols: bool) -> "lief.ELF.Binary":
    load_lief()
    import lief

    lief.logging.disable()
    config = lief.ELF.ParserConfig()
    config.parse_dyn_symbols = symbols
    config.parse_notes = config.parse_overlay = config.parse_relocations = False
    config.parse_symbol_versions = config.parse_symtab_symbols = False
    parsed = lief.ELF.parse(io.BytesIO(binary.data), config)
    if parsed is None:
        raise BadInputError(f"{binary.path}: the dynamic section cannot be read")
    return parsed
