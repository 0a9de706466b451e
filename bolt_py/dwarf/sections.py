"""The content of debug sections, whichever way the linker compressed them."""

import struct
import zlib
from dataclasses import dataclass, field

import zstandard

from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.reader import Reader

INFO, ABBREV, ARANGES, LINE = ".debug_info", ".debug_abbrev", ".debug_aranges", ".debug_line"
RANGES, RNGLISTS = ".debug_ranges", ".debug_rnglists"
LOC, LOCLISTS = ".debug_loc", ".debug_loclists"
ADDR, FRAME = ".debug_addr", ".debug_frame"

COMPRESSION_HEADER = struct.Struct("<IIQQ")
ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD = 1, 2
GNU_MAGIC = b"ZLIB"  # Begins a .zdebug_* section, the older form of compression.
MAX_SECTION_SIZE = 1 << 32
CHUNK_SIZE = 1 << 24
DWARF64 = 0xFFFFFFFF  # In place of a length: the real one follows, in 8 bytes.


@dataclass(frozen=True)
class DebugSections:
    """Maps a name to the uncompressed content, which is empty if there is no such section."""

    binary: Binary
    debug_file: Binary | None = None  # If the sections are not in the binary itself.
    _contents: dict[str, bytes] = field(default_factory=dict)

    @property
    def holder(self) -> Binary:
        return self.debug_file or self.binary

    def __getitem__(self, name: str) -> bytes:
        if name not in self._contents:
            self._contents[name] = self._load(name)
        return self._contents[name]

    def reader(self, name: str, offset: int, what: str) -> Reader:
        return Reader.over(name, self[name]).at(offset, what)

    def stored_as(self, name: str, content: bytes) -> tuple[str, bytes]:
        """The name and the bytes that replace a section. A .zdebug name implies compression."""
        if self.holder.section(name) or not self.holder.section(_gnu_name(name)):
            return name, content
        return _gnu_name(name), GNU_MAGIC + len(content).to_bytes(8, "big") + zlib.compress(content)

    def _load(self, name: str) -> bytes:
        section = self.holder.section(name) or self.holder.section(_gnu_name(name))
        if not section:
            return b""
        reader = Reader.over(section.name, self.holder.content(section))
        if section.flags & c.SHF_COMPRESSED:
            method, _, size, _ = reader.unpack(COMPRESSION_HEADER, "the compression header")
            return _decompress(reader, method, size)
        if section.name != name and reader.data.startswith(GNU_MAGIC):
            size = int.from_bytes(reader.take(12, "the compression header")[4:], "big")
            return _decompress(reader, ELFCOMPRESS_ZLIB, size)
        return reader.data


def read_length(reader: Reader, what: str) -> tuple[int, int]:
    """The length that begins a unit, a table or a record, and the size of the offsets in it."""
    length = reader.integer(4, what)
    return (reader.integer(8, what), 8) if length == DWARF64 else (length, 4)


def compress_section(content: bytes) -> bytes:
    """For a section with the flag SHF_COMPRESSED."""
    return COMPRESSION_HEADER.pack(ELFCOMPRESS_ZLIB, 0, len(content), 1) + zlib.compress(content)


def _gnu_name(name: str) -> str:
    return ".z" + name[1:]


def _decompress(reader: Reader, method: int, size: int) -> bytes:
    if size > MAX_SECTION_SIZE:
        raise reader.error(f"{size} bytes exceed the limit of {MAX_SECTION_SIZE >> 30} GiB")
    packed, content = reader.data[reader.offset :], bytearray()
    try:
        if method == ELFCOMPRESS_ZLIB:
            content += zlib.decompressobj().decompress(packed, size + 1)
        elif method == ELFCOMPRESS_ZSTD:
            stream = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
            while len(content) <= size and (chunk := stream.read(CHUNK_SIZE)):
                content += chunk
        else:
            raise reader.error(f"unknown compression method {method}")
    except (zlib.error, zstandard.ZstdError) as error:
        raise reader.error(f"cannot be decompressed: {error}") from error
    if len(content) != size:
        raise reader.error(f"does not decompress to the stated {size} bytes")
    return bytes(content)
