"""The map from new addresses to old that every optimized file carries. See docs/address-map.md."""

import lzma
import struct
from dataclasses import dataclass

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import MAX_ADDRESS, Segment
from bolt_py.elf.reader import Reader

MAP_MAGIC, COUNTERS_MAGIC = b"\x7fBOLTMAP", b"\x7fBOLTCNT"
VERSION = 1
HEADER = struct.Struct("<8sI32sQQQQ")
MAX_ROWS = 1 << 26
MAX_EXPANSION = 2000  # Of the packed tables; real ones expand about 10 times.

# Kinds of piece.
COPY = 0  # The old bytes; only 32-bit displacements and redirected pointers differ.
BRANCH = 1  # The old conditional jump, perhaps resized or inverted.
JUMP = 2  # An unconditional jump. It has the unwind row and source line of its old address.
GOT_CALL = 3  # The old call or tail call of a PLT stub, made through the stub's GOT slot.
PADDING = 4  # No-ops or traps. Its old address means nothing.
PIECE_KINDS = 5

# Kinds of patch.
ENTRY = 0  # A 5-byte jump to the copy of the code that it overwrites.
DISPLACEMENT = 1  # Of a call, a jump or a lea: 4 bytes at the instruction's end.
TABLE_ENTRY = 2  # 4 bytes, relative to the patch's base.
POINTER = 3  # 8 bytes: a word of data, a relocation's addend, or a dynamic symbol's value.
IMMEDIATE = 4  # 4 bytes that hold an absolute address.
PATCH_SIZES = (5, 4, 4, 8, 4)


@dataclass(frozen=True)
class AddressMap:
    input_digest: bytes  # SHA-256 of the whole input file.
    code_address: int
    pieces: Ints  # Rows of kind, size, old address. They tile the new code, in order.
    patches: Ints  # Rows of kind, address, base. Sorted by address, which is the input's.

    @property
    def new_addresses(self) -> Ints:
        sizes = self.pieces[:, 1]
        return self.code_address + np.cumsum(sizes) - sizes

    def pack(self) -> bytes:
        kinds, sizes, olds = self.pieces.T
        patch_kinds, places, bases = self.patches.T
        steps = np.diff(olds, prepend=0) - np.append(0, sizes[:-1])[: len(sizes)]
        columns = [kinds, sizes, steps, patch_kinds, np.diff(places, prepend=0)]
        columns.append(np.diff(bases, prepend=0))
        packed = lzma.compress(b"".join(map(pack_column, columns)), lzma.FORMAT_XZ, preset=1)
        least = 24 * (len(self.pieces) + len(self.patches)) // MAX_EXPANSION + 1
        packed = packed.ljust(least, b"\0")  # Very regular code packs better than a reader allows.
        counts = len(self.pieces), len(self.patches), len(packed)
        return (
            HEADER.pack(MAP_MAGIC, VERSION, self.input_digest, self.code_address, *counts) + packed
        )


def pack_column(values: Ints) -> bytes:
    """Zigzag-coded 64-bit numbers: all lowest bytes, then all second bytes, and so on."""
    coded = np.ascontiguousarray((values << 1) ^ (values >> 63), "<i8")
    return coded.view(np.uint8).reshape(-1, 8).T.tobytes()


def unpack_column(reader: Reader, count: int) -> Ints:
    planes = np.frombuffer(reader.take(8 * count, "a column"), np.uint8).reshape(8, count)
    coded = np.ascontiguousarray(planes.T).view("<u8").reshape(count)
    return np.asarray((coded >> 1).astype(np.int64) ^ -(coded & 1).astype(np.int64))


def find_marked_segment(binary: Binary, magic: bytes) -> Segment | None:
    """Our read-only segment starts with a mark, which no stripping removes."""
    return next((s for s in binary.loads if binary.read(s.address, len(magic)) == magic), None)


def parse_address_map(reader: Reader) -> AddressMap:
    """Leaves `reader` after the map's last byte."""
    if reader.take(8, "the address map") != MAP_MAGIC:
        raise reader.error("not an address map")
    if (version := reader.integer(4, "the version")) != VERSION:
        raise reader.error(f"an address map of version {version}; this release reads {VERSION}")
    digest = reader.take(32, "the input's digest")
    address, piece_count, patch_count, size = (reader.integer(8, "a size") for _ in range(4))
    rows, packed = piece_count + patch_count, reader.take(size, "the packed tables")
    if address > MAX_ADDRESS or rows > MAX_ROWS or 24 * rows > MAX_EXPANSION * size:
        raise reader.error(f"an address map of {rows} rows for code at {address:#x}")
    unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=1 << 28)
    try:
        tables = Reader.over(reader.where, unpacker.decompress(packed, 24 * rows + 1))
    except lzma.LZMAError as error:
        raise reader.error(f"the address map is damaged: {error}") from error
    if tables.left != 24 * rows or not unpacker.eof:
        raise reader.error("the address map's tables have the wrong size")
    kinds, sizes, steps = (unpack_column(tables, piece_count) for _ in range(3))
    patch_kinds, places, bases = (unpack_column(tables, patch_count) for _ in range(3))
    olds = np.cumsum(steps + np.append(0, sizes[:-1])[:piece_count])
    pieces = np.column_stack([kinds, sizes, olds])
    patches = np.column_stack([patch_kinds, np.cumsum(places), np.cumsum(bases)])
    for table, limits in (
        (pieces, (PIECE_KINDS, 1 << 31, MAX_ADDRESS)),
        (patches, (len(PATCH_SIZES), MAX_ADDRESS, MAX_ADDRESS)),
    ):
        if ((table < 0) | (table >= limits)).any():
            raise reader.error("the address map holds a value that is out of range")
    return AddressMap(digest, address, pieces, patches)
