"""More dynamic symbols, which `dladdr` finds and nothing can bind to.

`dladdr` walks all symbols that the hash table covers, while a lookup compares only those with the
name's hash. So the new symbols end the last GNU chain with a hash of 0, or lie in no chain of a
System V table. They follow the section `.dynsym`, and so linkers and debuggers do not see them.
"""

import struct
from dataclasses import dataclass

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import Section
from bolt_py.elf.symbols import SYMBOL, SymbolTable

SECTION = ".bolt.dynsym"
GNU_HEADER = struct.Struct("<4I")  # Buckets, first hashed symbol, words of the filter, shift.
SYSV_HEADER = struct.Struct("<2I")  # Buckets, symbols.
LAST_IN_CHAIN = 1


@dataclass(frozen=True)
class GrowingTables:
    symbols: Section
    hashes: list[Section]
    exports: Ints  # The indices of the functions that `dladdr` can name.

    @property
    def sections(self) -> list[Section]:
        return [self.symbols, *self.hashes]


def find_growing_tables(binary: Binary, symbols: SymbolTable) -> GrowingTables | None:
    """None if no function is exported, or if the tables are not as linkers write them."""

    def table(tag: int, kind: int) -> Section | None:
        address = binary.dynamic.get(tag)
        return next((a for a in binary.areas if (a.address, a.type) == (address, kind)), None)

    section, count = table(c.DT_SYMTAB, c.SHT_DYNSYM), len(symbols.entries)
    gnu, sysv = table(c.DT_GNU_HASH, c.SHT_GNU_HASH), table(c.DT_HASH, c.SHT_HASH)
    if gnu and b"\0GLIBC_" in symbols.strings:
        sysv = None  # Only musl prefers it, and LLVM's tools warn if it outgrows .dynsym.
    hashes = [hashed for hashed in (gnu, sysv) if hashed]
    if not section or section.size != count * SYMBOL.itemsize or not hashes:
        return None
    if not all(_ends_with_the_symbols(hashed, binary.content(hashed), count) for hashed in hashes):
        return None
    first = GNU_HEADER.unpack_from(binary.content(gnu))[1] if gnu else 0
    exports = np.flatnonzero(
        symbols.is_function & ~symbols.is_local & (symbols.entries["size"] > 0)
    )
    exports = exports[exports >= first]
    return GrowingTables(section, hashes, exports) if len(exports) else None


def make_symbols(symbols: SymbolTable, twins: Ints, addresses: Ints, sizes: Ints) -> bytes:
    """With the names of `twins`, and no type: code that lists a file's functions passes them by."""
    entries = symbols.entries[twins]
    entries["info"] &= 0xF0
    entries["value"], entries["size"] = addresses, sizes
    return entries.tobytes()


def grow_hash_table(section: Section, content: bytes, added: int) -> bytes:
    words = np.frombuffer(content + bytes(4 * added), "<u4").copy()
    if section.type == c.SHT_GNU_HASH:
        words[[-1 - added, -1]] ^= LAST_IN_CHAIN
    else:
        words[1] += added
    return words.tobytes()


def _ends_with_the_symbols(section: Section, content: bytes, count: int) -> bool:
    if len(content) < GNU_HEADER.size:
        return False
    if section.type == c.SHT_HASH:
        buckets, chains = SYSV_HEADER.unpack_from(content)
        return bool(chains == count and len(content) == SYSV_HEADER.size + 4 * (buckets + chains))
    buckets, first, filter_words, _ = GNU_HEADER.unpack_from(content)
    size = GNU_HEADER.size + 8 * filter_words + 4 * (buckets + count - first)
    return bool(first < count and len(content) == size and content[-4] & LAST_IN_CHAIN)
