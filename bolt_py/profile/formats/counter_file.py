"""The file in which instrumented programs count. See docs/counter-file.md."""

import hashlib
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from bolt_py.arrays import Ints, align_up, find
from bolt_py.elf.address_map import COUNTERS_MAGIC
from bolt_py.elf.binary import Binary
from bolt_py.elf.constants import PAGE_SIZE
from bolt_py.elf.headers import MAX_ADDRESS, raw, text
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError
from bolt_py.files import open_input
from bolt_py.profile.addresses import AddressProfile, Names
from bolt_py.profile.formats.fdata import UnfinishedError
from bolt_py.profile.formats.spanning import read_counts
from bolt_py.profile.model import EXTERNAL, no_rows, sum_rows

VERSION = 2
# Magic, version, identity, code digest, origin, description size, counters, call slots, chunks.
HEADER = struct.Struct("<8sQ16s32sQQQQQ")
IDENTITY_SIZE = 32  # The first bytes, which a program compares before it adds to a file.
MAX_COUNTERS = 1 << 28
MAX_CHUNK_SIZE = 1 << 30
MAX_COUNT = 1 << 56
COMMON_BANK = 1  # Processes without a bank of their own count here, atomically.
BASELINE = -1  # The mark of a bank that holds counts from before the last reset.


class Shape(NamedTuple):
    description_size: int
    counters: int
    call_slots: int  # Each holds a key and a count.

    @property
    def first_bank(self) -> int:
        return align_up(self.description_size, PAGE_SIZE)

    @property
    def bank_size(self) -> int:
        return align_up(8 * self.counters + 16 * self.call_slots, PAGE_SIZE)

    @property
    def mark_offset(self) -> int:
        """Where a bank says whose it is: in the key of the last slot, which no call reaches."""
        return 8 * self.counters + 16 * (self.call_slots - 1)


def code_digest(binary: Binary) -> bytes:
    """The same for a file and its stripped twin."""
    digest = hashlib.sha256()
    for area in binary.code_areas:
        digest.update(area.address.to_bytes(8, "little"))
        digest.update(memoryview(binary.data)[area.offset : area.offset + area.size])
    return digest.digest()


def build_name(digest: bytes) -> str:
    """What fdata calls the build with this code digest."""
    return digest[:16].hex()


def pack_chunk(content: bytes) -> bytes:
    packed = zlib.compress(content, 1)
    return struct.pack("<II", len(packed), len(content)) + packed


def pack_description(
    binary: Binary, names: Names, returns: Ints, graphs: Sequence[bytes], counters: int, slots: int
) -> tuple[bytes, Shape]:
    """`returns` has a row for each indirect call: its new return offset, and its old address."""
    ranges = np.column_stack([np.diff(names.starts, prepend=0), names.ends - names.starts])
    first = [ranges.astype("<i8").tobytes(), raw("\0".join(names.names)), returns.tobytes()]
    body = b"".join([*map(pack_chunk, first), *graphs])
    shape = Shape(HEADER.size + len(body), counters, slots)
    rest = code_digest(binary), binary.loads[0].address, *shape, len(graphs)
    identity = _identity_of(HEADER.pack(b"", 0, b"", *rest) + body)
    return HEADER.pack(COUNTERS_MAGIC, VERSION, identity, *rest) + body, shape


def _identity_of(description: bytes) -> bytes:
    return hashlib.sha256(bytes(IDENTITY_SIZE) + description[IDENTITY_SIZE:]).digest()[:16]


@dataclass
class CounterFile:
    """The sum of all banks of one or more files of one instrumented binary."""

    path: Path
    identity: bytes
    code_digest: bytes
    origin: int
    chunks: Reader
    graph_count: int
    counters: Ints
    calls: Ints  # Rows of key and count.
    version: int = VERSION
    is_cut: bool = False  # It ends inside a bank, which was left out.

    def add(self, other: "CounterFile") -> None:
        self.counters += other.counters
        _check_counts(other.path, self.counters)
        self.calls = sum_rows([self.calls, other.calls], 1)

    def solve(self) -> tuple[AddressProfile, Names]:
        chunks = self._unpack()
        ranges, listed, returns = (next(chunks) for _ in range(3))
        if len(ranges) != 16 * (listed.count(0) + 1) or len(returns) % 16:
            raise BadInputError(f"{self.path}: the counter file's tables disagree in size")
        steps, sizes = np.frombuffer(ranges, "<i8").reshape(-1, 2).T
        if ((steps < 0) | (steps > MAX_ADDRESS) | (sizes < 0) | (sizes > MAX_ADDRESS)).any():
            raise BadInputError(f"{self.path}: the counter file names an impossible range")
        indirect = self._indirect_calls(np.frombuffer(returns, "<i8").reshape(-1, 2))
        rows, entries, counted = read_counts(str(self.path), chunks, self.origin, self.counters)
        _check_counts(self.path, rows[:, 2], entries[:, 1])
        branches = _attribute(rows, entries, indirect)
        starts = np.cumsum(steps)
        names = Names(starts, starts + sizes, text(listed).split("\0"))
        return AddressProfile(branches, counted=counted), names

    def _unpack(self) -> Iterator[bytes]:
        reader = self.chunks.at(HEADER.size, "the description")
        for _ in range(3 + self.graph_count):
            packed_size, size = (reader.integer(4, "a chunk's size") for _ in range(2))
            if size > MAX_CHUNK_SIZE:
                raise reader.error(f"a chunk of {size} bytes is above the limit of 1 GiB")
            unpacker = zlib.decompressobj()
            try:
                content = unpacker.decompress(reader.take(packed_size, "a chunk"), size + 1)
            except zlib.error as error:
                raise reader.error(f"a chunk is damaged: {error}") from error
            if len(content) != size or not unpacker.eof:
                raise reader.error("a chunk has the wrong size")
            yield content

    def _indirect_calls(self, returns: Ints) -> Ints:
        """Rows of site, callee and count. A key holds a return offset and the callee."""
        keys, counts = self.calls.T
        index = find(returns[:, 0], keys >> 32)
        sites = np.append(returns[:, 1], 0)[index] % MAX_ADDRESS
        return np.column_stack([sites, (keys & 0xFFFFFFFF) + self.origin, counts])[index >= 0]


def _attribute(rows: Ints, entries: Ints, indirect: Ints) -> Ints:
    """What the known callers leave unexplained went to, or came from, outside."""
    sites = sum_rows([indirect[:, [0, 2]]], 1)
    index = find(sites[:, 0], rows[:, 0])
    explained = (index >= 0) & (rows[:, 1] == EXTERNAL)
    rows[explained, 2] -= sites[index[explained], 1]
    leaving = np.concatenate([rows[rows[:, 2] > 0], indirect])
    arrivals = sum_rows([leaving[:, 1:]], 1)
    index = find(arrivals[:, 0], entries[:, 0])
    rest = entries[:, 1] - np.append(arrivals[:, 1], 0)[index]
    entering = np.column_stack([np.full_like(rest, EXTERNAL), entries[:, 0], rest])
    every = np.concatenate([leaving, entering[rest > 0]])
    return sum_rows([np.column_stack([every, np.zeros(len(every), np.int64)])], 2)


def _check_counts(path: Path, *columns: Ints) -> None:
    for values in columns:
        if values.size and not 0 <= values.min() <= values.max() <= MAX_COUNT:
            raise BadInputError(f"{path}: a count is above the limit of 2^56")


class Counts(NamedTuple):
    counters: Ints
    calls: Ints  # Rows of key and count, sorted.

    def less(self, earlier: "Counts") -> "Counts":
        """Never below zero, as a file may be reset while it is read."""
        calls, index = self.calls.copy(), find(earlier.calls[:, 0], self.calls[:, 0])
        calls[:, 1] -= np.append(earlier.calls[:, 1], 0)[index]
        return Counts(np.maximum(self.counters - earlier.counters, 0), calls[calls[:, 1] > 0])


class Reading(NamedTuple):
    file: CounterFile  # With the counts since the last reset.
    shape: Shape
    ever: Counts  # With those before it too.


def read_counter_file(path: Path) -> CounterFile:
    return take_reading(path).file


def take_reading(path: Path) -> Reading:
    with open_input(path) as file:
        size = file.seek(0, 2)
        file.seek(0)
        cut_short = UnfinishedError(f"{path}: the counter file is cut short at {size} bytes")
        head = file.read(HEADER.size)
        if not COUNTERS_MAGIC.startswith(head[:8]):
            raise BadInputError(f"{path}: not a counter file")
        if len(head) < HEADER.size:
            raise cut_short
        _, version, identity, digest, origin, *sizes, graphs = HEADER.unpack(head)
        if not 1 <= version <= VERSION:
            raise BadInputError(f"{path}: a counter file of version {version}, not {VERSION}")
        shape = Shape(*sizes)
        if (
            origin > MAX_ADDRESS
            or not 0 < shape.counters + shape.call_slots <= MAX_COUNTERS
            or shape.description_size < HEADER.size
        ):
            raise BadInputError(f"{path}: the counter file's header is out of range")
        if size < shape.first_bank + shape.bank_size:
            raise cut_short
        description = head + file.read(shape.description_size - HEADER.size)
        if _identity_of(description) != identity:
            raise BadInputError(f"{path}: the counter file's description is damaged")
        ever, baseline = _sum_banks(path, file, shape, has_marks=version > 1)
    chunks, counts = Reader.over(str(path), description), ever.less(baseline)
    is_cut = (size - shape.first_bank) % shape.bank_size > 0
    found = CounterFile(path, identity, digest, origin, chunks, graphs, *counts, version, is_cut)
    return Reading(found, shape, ever)


def _sum_banks(path: Path, file: BinaryIO, shape: Shape, has_marks: bool) -> list[Counts]:
    """The sum of the banks that processes count in, and that of the baselines."""
    counters = np.zeros((2, shape.counters), np.int64)
    calls = [[no_rows(2)], [no_rows(2)]]
    file.seek(shape.first_bank)
    while len(bank := file.read(shape.bank_size)) == shape.bank_size:
        words = np.frombuffer(bank, "<i8", shape.counters + 2 * shape.call_slots)
        table = words[shape.counters :].reshape(-1, 2)
        side = int(has_marks and BASELINE in table[-1:, 0])
        counters[side] += words[: shape.counters]
        _check_counts(path, words[: shape.counters], counters[side], table[:, 1])
        calls[side].append(table[table[:, 1] > 0])
    return [Counts(sums, sum_rows(rows, 1)) for sums, rows in zip(counters, calls)]
