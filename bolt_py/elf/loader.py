"""Questions about dynamic linking that LIEF answers.

LIEF takes half a second to import and copies the file, so it is called only when asked, and
only on files whose header tables have been checked.
"""

import io
from typing import TYPE_CHECKING

from bolt_py.elf.binary import Binary
from bolt_py.errors import BadInputError

if TYPE_CHECKING:
    import lief


def count_dynamic_symbols(binary: Binary) -> int:
    """Without section headers, only the hash tables and the relocations tell the number."""
    return len(_parse(binary, symbols=True).dynamic_symbols)


def _parse(binary: Binary, symbols: bool) -> "lief.ELF.Binary":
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
