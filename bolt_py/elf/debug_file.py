"""Finding what `strip` took from a file: its separate debug file, or its `.gnu_debugdata`."""

import lzma
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bolt_py.arrays import align_up, ints
from bolt_py.elf import constants as c
from bolt_py.elf.binary import MAX_FILE_SIZE, Binary
from bolt_py.elf.headers import read_file_header, read_sections
from bolt_py.elf.reader import Reader
from bolt_py.elf.symbols import SymbolTable, read_symbols
from bolt_py.errors import BoltError

DEBUG_LINK, DEBUG_DATA = ".gnu_debuglink", ".gnu_debugdata"
DEBUG_ROOT = Path("/usr/lib/debug")
MAX_DEBUG_DATA_SIZE = 1 << 30


def find_debug_file(binary: Binary) -> Binary | None:
    """Looks where gdb does. A file of another build, or a damaged one, is passed over."""
    name, checksum = read_debug_link(binary)
    for path in _candidates(binary, name):
        try:
            if not path.is_file() or path.stat().st_size > MAX_FILE_SIZE:
                continue
            found = _parse(path, path.read_bytes())
            if found.data == binary.data:  # The link may hold the file's own name.
                continue
            if binary.build_id and found.build_id:
                if binary.build_id == found.build_id:
                    return found
            elif zlib.crc32(found.data) == checksum:
                return found
        except (OSError, BoltError):
            continue
    return None


def read_debug_link(binary: Binary) -> tuple[str, int | None]:
    """The debug file's name and its CRC-32."""
    section = binary.section(DEBUG_LINK)
    content = binary.content(section) if section else b""
    name = content.partition(b"\0")[0]
    if not name:
        return "", None
    start = align_up(len(name) + 1, 4)
    return os.fsdecode(name), int.from_bytes(content[start : start + 4], "little")


def pack_debug_link(name: str, checksum: int) -> bytes:
    encoded = os.fsencode(name)
    return encoded.ljust(align_up(len(encoded) + 1, 4), b"\0") + checksum.to_bytes(4, "little")


def read_debug_data(binary: Binary) -> Binary | None:
    """The small ELF file of function symbols that some distributions embed, packed by xz."""
    if not (section := binary.section(DEBUG_DATA)):
        return None
    unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=MAX_DEBUG_DATA_SIZE)
    try:
        data = unpacker.decompress(binary.content(section), MAX_DEBUG_DATA_SIZE)
        return _parse(binary.path, data)
    except (lzma.LZMAError, BoltError):
        return None


def read_stripped_symbols(binary: Binary) -> SymbolTable | None:
    """The symbols that are kept outside the file's own table, if there are any."""
    separate = symbols_of(find_debug_file(binary), binary)
    return separate or symbols_of(read_debug_data(binary), binary)


def find_symbols(binary: Binary) -> SymbolTable:
    """The file's own table, or else the one that is kept outside it."""
    own = read_symbols(binary, c.SHT_SYMTAB)
    return own if len(own.entries) else read_stripped_symbols(binary) or own


def symbols_of(debug_file: Binary | None, binary: Binary) -> SymbolTable | None:
    """The debug file's symbols, with the numbers that their sections have in `binary`."""
    try:
        table = read_symbols(debug_file, c.SHT_SYMTAB) if debug_file else None
    except BoltError:
        return None
    if debug_file is None or table is None or not len(table.entries):
        return None
    numbers = {(s.name, s.address): index for index, s in enumerate(binary.sections)}
    renumbered = ints([numbers.get((s.name, s.address), -1) for s in debug_file.sections] + [-1])
    old = table.entries["section"].astype(np.int64)
    is_special = (old == 0) | (old >= c.SHN_LORESERVE)
    new = np.where(is_special, old, renumbered[np.minimum(old, len(renumbered) - 1)])
    entries = table.entries[new >= 0]
    entries["section"] = new[new >= 0]
    return SymbolTable(entries, table.strings)


def _candidates(binary: Binary, link: str) -> Iterator[Path]:
    if len(digits := binary.build_id.hex()) > 2:
        yield DEBUG_ROOT / ".build-id" / digits[:2] / f"{digits[2:]}.debug"
    if link:
        for folder in dict.fromkeys([binary.path.absolute().parent, binary.path.resolve().parent]):
            below_root = DEBUG_ROOT / folder.relative_to(folder.anchor)
            yield from (place / link for place in (folder, folder / ".debug", below_root))


def _parse(path: Path, data: bytes) -> Binary:
    """Its program headers describe the stripped file, so they are not read."""
    file = Reader.over(str(path), data)
    header = read_file_header(file)
    return Binary(path, data, header, [], read_sections(file, header))
