"""The map from new addresses to old that every output carries. See docs/address-map.md."""

import lzma
import struct
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from bolt_py.arrays import Ints, ints
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import MAX_ADDRESS, Segment
from bolt_py.elf.reader import Reader

MAP_MAGIC, COUNTERS_MAGIC = b"\x7fBOLTMAP", b"\x7fBOLTCNT"
VERSION = 2
HEADER = struct.Struct("<8sI32sQQQQ")
MORE_COUNTS = struct.Struct("<4I")  # From version 2: inlined calls, parts, loads, id bytes.
MAX_ROWS = 1 << 26
MAX_EXPANSION = 2000  # Of the packed tables; real ones expand about 30 times.


class Piece(IntEnum):
    """What a stretch of new code is. Version 1 has the first five."""

    COPY = 0  # The old bytes; only 32-bit displacements differ.
    BRANCH = 1  # The old conditional jump, perhaps resized or inverted.
    JUMP = 2  # An unconditional jump. It has the unwind row and source line of its old address.
    GOT_CALL = 3  # The old call or tail call of a PLT stub, made through the stub's GOT slot.
    PADDING = 4  # No-ops or traps. Its old address means nothing.
    ENTER = 5  # For the old call, which is inlined: pushes the return address.
    RESUME = 6  # For the same call: the one-byte no-op that lies before that return address.
    RETURN = 7  # For the old `ret` of an inlined callee: drops the return address.
    GUARD = 8  # Before the old indirect call or table load: a comparison and a conditional jump.
    DISPATCH = 9  # The old load from a jump table, made from a clone of the table.
    CASE = 10  # Before the old indirect jump: compares its target with one label, and branches.
    COUNTER = 11  # Counts, before the old instruction. It and the rest are of instrumented files.
    LOOKUP = 12  # Before the old indirect jump: seeks its target in a hash table.
    TABLE = 13  # Such a hash table, which is data.
    LANDING = 14  # Restores the registers after a lookup has found the old address.
    RUNTIME = 15  # The start-up code. Its old address means nothing.


class Patch(IntEnum):
    """What a change to the old image is."""

    ENTRY = 0  # A 5-byte jump to the copy of the code that it overwrites.
    DISPLACEMENT = 1  # Of a call or a jump, or in version 1 a lea: 4 bytes at its end.
    TABLE_ENTRY = 2  # 4 bytes, relative to the patch's base.
    POINTER = 3  # 8 bytes: a word of data or a relocation's addend.
    IMMEDIATE = 4  # In version 1 only: 4 bytes that hold an absolute address.


class Evidence(IntEnum):
    """What in the input permits a patch."""

    NONE = 0  # Version 1 records none.
    INSTRUCTION = 1  # It is an instruction of a function with known bounds.
    UNENTERED = 2  # Nothing lands inside the bytes or reads them.
    BOUNDS_CHECK = 3  # A dispatch through the table at the patch's base checks its index.
    RELOCATION = 4  # A relocation fills this word of the dispatch table at the patch's base.
    VTABLE = 5  # The word is a slot of the vtable whose first slot is the patch's base.


# Looking a member up in its class is slow in a loop.
COPY, BRANCH, JUMP, GOT_CALL, PADDING, ENTER, RESUME, RETURN, GUARD, DISPATCH = list(Piece)[:10]
CASE, COUNTER, LOOKUP, TABLE, LANDING, RUNTIME = list(Piece)[10:]
ENTRY, DISPLACEMENT, TABLE_ENTRY, POINTER, IMMEDIATE = Patch
PATCH_SIZES = (5, 4, 4, 8, 4)


def _no_pairs() -> Ints:
    return np.zeros((0, 2), np.int64)


@dataclass(frozen=True)
class AddressMap:
    input_digest: bytes  # SHA-256 of the whole input file.
    code_address: int
    pieces: Ints  # Rows of kind, size, old address. They tile the new code, in order.
    patches: Ints  # Rows of kind, address, base. Sorted by address, which is the input's.
    contexts: Ints  # For each piece: 0, or 1 + the row of the inlined call that it runs in.
    evidence: Ints  # For each patch.
    inlined: Ints = field(default_factory=_no_pairs)  # Rows of the caller's context, and the call.
    parts: Ints = field(default_factory=_no_pairs)  # Rows of an entry, and a cold part of it.
    overwritten: bytes = b""  # What each entry patch replaced. Version 1 lacks it.
    input_build_id: bytes = b""  # As is the next: recordings name the input by these.
    # Rows of file offset, address and size.
    input_code: Ints = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    version: int = VERSION

    @property
    def new_addresses(self) -> Ints:
        sizes = self.pieces[:, 1]
        return self.code_address + np.cumsum(sizes) - sizes

    def pack(self) -> bytes:
        kinds, sizes, olds = self.pieces.T
        patch_kinds, places, bases = self.patches.T
        steps = np.diff(olds, prepend=0) - np.append(0, sizes[:-1])[: len(sizes)]
        order = _grouped(kinds)
        columns = [kinds, sizes[order], steps[order], patch_kinds, self.evidence]
        rising = (self.contexts, places, bases, *self.inlined.T, *self.parts.T)
        columns += [np.diff(column, prepend=0) for column in rising]
        columns.append(self.input_code.ravel())
        tables = b"".join(map(pack_column, columns)) + self.input_build_id + self.overwritten
        # Very regular code packs better than a reader allows.
        packed = _compress(tables).ljust(len(tables) // MAX_EXPANSION + 1, b"\0")
        counts = len(self.pieces), len(self.patches), len(packed)
        header = HEADER.pack(MAP_MAGIC, VERSION, self.input_digest, self.code_address, *counts)
        more = *map(len, (self.inlined, self.parts, self.input_code)), len(self.input_build_id)
        return header + MORE_COUNTS.pack(*more) + packed


def _grouped(kinds: Ints) -> Ints:
    """Pieces of one kind that follow one kind are alike, and pack better side by side."""
    pairs = len(Piece) * kinds + np.append(0, kinds[:-1])[: len(kinds)]
    return np.argsort(pairs.astype(np.uint8), kind="stable")


def _compress(tables: bytes) -> bytes:
    """The columns have no alignment and few long repeats, so a short search does as well."""
    settings = {"id": lzma.FILTER_LZMA2, "preset": 1, "lc": 2, "pb": 0}
    return lzma.compress(tables, lzma.FORMAT_XZ, filters=[settings])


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


def read_address_map(binary: Binary, tables: Segment) -> AddressMap | None:
    """The map in a marked segment. An instrumented file has it after its counters' description."""
    end = tables.offset + tables.file_size
    if (start := binary.data.find(MAP_MAGIC, tables.offset, end)) < 0:
        return None
    return parse_address_map(Reader.over(f"{binary.path}: the address map", binary.data[start:end]))


def parse_address_map(reader: Reader) -> AddressMap:
    """Leaves `reader` after the map's last byte."""
    if reader.take(8, "the address map") != MAP_MAGIC:
        raise reader.error("not an address map")
    if not 1 <= (version := reader.integer(4, "the version")) <= VERSION:
        raise reader.error(f"an address map of version {version}; this release reads 1 and 2")
    digest = reader.take(32, "the input's digest")
    address, pieces, patches, size = (reader.integer(8, "a size") for _ in range(4))
    more = reader.unpack(MORE_COUNTS, "a size") if version > 1 else (0, 0, 0, 0)
    rows, packed = pieces + patches + sum(more), reader.take(size, "the packed tables")
    least = 8 * (2 + version) * (pieces + patches) + int(np.dot(more, (16, 16, 24, 1)))
    if address > MAX_ADDRESS or rows > MAX_ROWS or least > MAX_EXPANSION * size:
        raise reader.error(f"an address map of {rows} rows for code at {address:#x}")
    unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=1 << 28)
    try:
        tables = Reader.over(reader.where, unpacker.decompress(packed, least + 5 * patches + 1))
    except lzma.LZMAError as error:
        raise reader.error(f"the address map is damaged: {error}") from error
    if tables.left < least or not unpacker.eof:
        raise reader.error("the address map's tables have the wrong size")
    if version == 1:
        found = _unpack_version_1(tables, digest, address, pieces, patches)
    else:
        found = _unpack(tables, digest, address, pieces, patches, more)
    if tables.left:
        raise reader.error("the address map's tables have the wrong size")
    if not _is_in_range(found):
        raise reader.error("the address map holds a value that is out of range")
    return found


def _unpack_version_1(
    tables: Reader, digest: bytes, address: int, pieces: int, patches: int
) -> AddressMap:
    piece_rows = _piece_rows(*(unpack_column(tables, pieces) for _ in range(3)))
    kinds, places, bases = (unpack_column(tables, patches) for _ in range(3))
    patch_rows = np.column_stack([kinds, np.cumsum(places), np.cumsum(bases)])
    contexts, evidence = np.zeros(pieces, np.int64), np.zeros(patches, np.int64)
    return AddressMap(digest, address, piece_rows, patch_rows, contexts, evidence, version=1)


def _unpack(
    tables: Reader, digest: bytes, address: int, pieces: int, patches: int, more: tuple[int, ...]
) -> AddressMap:
    calls, parts, loads, id_size = more
    kinds, sizes, steps = (unpack_column(tables, pieces) for _ in range(3))
    order = _grouped(kinds)
    sizes[order], steps[order] = sizes.copy(), steps.copy()
    patch_kinds, evidence = (unpack_column(tables, patches) for _ in range(2))
    lengths = (pieces, patches, patches, calls, calls, parts, parts)
    contexts, places, bases, *pairs = (np.cumsum(unpack_column(tables, n)) for n in lengths)
    code, build_id = unpack_column(tables, 3 * loads), tables.take(id_size, "the build id")
    entries = int((patch_kinds == ENTRY).sum())
    return AddressMap(
        digest,
        address,
        _piece_rows(kinds, sizes, steps),
        np.column_stack([patch_kinds, places, bases]),
        contexts,
        evidence,
        np.column_stack(pairs[:2]),
        np.column_stack(pairs[2:]),
        tables.take(PATCH_SIZES[ENTRY] * entries, "the overwritten bytes"),
        build_id,
        code.reshape(-1, 3),
    )


def _piece_rows(kinds: Ints, sizes: Ints, steps: Ints) -> Ints:
    olds = np.cumsum(steps + np.append(0, sizes[:-1])[: len(sizes)])
    return np.column_stack([kinds, sizes, olds])


def _is_in_range(found: AddressMap) -> bool:
    piece_kinds = len(Piece) if found.version > 1 else PADDING + 1
    calls = len(found.inlined)
    limited: list[tuple[Ints, Ints | int]] = [
        (found.pieces, ints([piece_kinds, 1 << 31, MAX_ADDRESS])),
        (found.patches, ints([len(Patch), MAX_ADDRESS, MAX_ADDRESS])),
        (found.contexts, calls + 1),
        (found.evidence, len(Evidence)),
        (found.inlined[:, 0], np.arange(1, calls + 1)),  # A caller comes before its callees.
        (found.inlined[:, 1], MAX_ADDRESS),
        (found.parts, MAX_ADDRESS),
        (found.input_code, MAX_ADDRESS),
    ]
    return not any(((table < 0) | (table >= limit)).any() for table, limit in limited)
