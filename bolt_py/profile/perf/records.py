"""Cutting the record stream of a perf.data file into chunks, and undoing `perf record -z`.

No work is done in Python for every sample. NumPy does it for a chunk at a time, which is sized to
stay in the processor's cache.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import zstandard

from bolt_py.arrays import Ints, joined
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError

CHUNK_SIZE = 1 << 20
# zstd expands at most 32768-fold, so a slice of this size gives at most 16 MiB.
ZSTD_SLICE = 512
MAX_ZSTD_WINDOW = 1 << 27  # Of the highest compression level.
MAX_EXPANSION = 1000
EXPANSION_ALLOWANCE = 1 << 25

RECORD_MMAP = 1
RECORD_LOST = 2
RECORD_COMM = 3
RECORD_FORK = 7
RECORD_SAMPLE = 9
RECORD_MMAP2 = 10
RECORD_LOST_SAMPLES = 13
RECORD_ATTR = 64
RECORD_TRACING_DATA = 66
RECORD_BUILD_ID = 67
RECORD_AUXTRACE_INFO = 70
RECORD_AUXTRACE = 71
RECORD_STAT_CONFIG = 75
RECORD_EVENT_UPDATE = 78
RECORD_FEATURE = 80
RECORD_COMPRESSED = 81
RECORD_COMPRESSED2 = 83

MAPPING_RECORDS = frozenset({RECORD_MMAP, RECORD_MMAP2})
PROCESS_RECORDS = MAPPING_RECORDS | {RECORD_COMM, RECORD_FORK}
HEADER_RECORDS = frozenset({RECORD_ATTR, RECORD_BUILD_ID, RECORD_EVENT_UPDATE, RECORD_FEATURE})
LOSS_RECORDS = frozenset({RECORD_LOST, RECORD_LOST_SAMPLES})
OTHER_USE_RECORDS = frozenset({RECORD_AUXTRACE_INFO, RECORD_STAT_CONFIG})  # Not for sampling.
_KEPT = PROCESS_RECORDS | HEADER_RECORDS | LOSS_RECORDS | OTHER_USE_RECORDS
# Records followed by a payload that their own size leaves out, and the width of its size field.
_PAYLOAD_WIDTH = {RECORD_TRACING_DATA: 4, RECORD_AUXTRACE: 8}
_WRAPPERS = frozenset({RECORD_COMPRESSED, RECORD_COMPRESSED2, *_PAYLOAD_WIDTH})

RECORD_HEADER = struct.Struct("<IHH")  # type, misc, size


@dataclass(frozen=True, slots=True)
class Record:
    kind: int
    misc: int
    body: Reader
    position: int  # Grows with the record's place in the stream.


@dataclass(frozen=True, slots=True)
class Chunk:
    """Whole records, uncompressed."""

    where: str
    data: bytes  # May go on after the last record.
    position: int  # The size of the records in all earlier chunks.
    samples: Ints  # Offsets of the sample records.
    others: list[int]  # Offsets of the other records that matter.

    def records(self, kinds: frozenset[int]) -> Iterator[Record]:
        for offset in self.others:
            kind, misc, size = RECORD_HEADER.unpack_from(self.data, offset)
            if kind in kinds:
                body = Reader(self.where, self.data, offset + RECORD_HEADER.size, offset + size)
                yield Record(kind, misc, body, self.position + offset)


class _SampleRuns:
    """Finds runs of consecutive sample records, whatever their sizes, without visiting each.

    Every word that looks like a sample's header is a candidate. If a candidate is a real record
    and its size leads to the next candidate, that one is real too. A false one only ends a run.
    """

    def __init__(self, data: bytes, alignment: int) -> None:
        words = np.frombuffer(data, "<u8", (len(data) - alignment) // 8, alignment)
        index = np.flatnonzero(words.astype(np.uint32) == RECORD_SAMPLE)
        starts = 8 * index + alignment
        ends = starts + (words[index] >> 48).astype(np.int64)
        whole = (ends >= starts + RECORD_HEADER.size) & (ends <= len(data))
        self._starts, self._ends = starts[whole], ends[whole]
        breaks = np.flatnonzero(self._ends[:-1] != self._starts[1:])
        self._lasts: list[int] = [*breaks.tolist(), len(self._starts) - 1]

    def run_from(self, start: int) -> tuple[Ints, int]:
        """The offsets of the run that begins with the whole sample at `start`, and its end."""
        first = int(self._starts.searchsorted(start))
        last = self._lasts[bisect_left(self._lasts, first)]
        return self._starts[first : last + 1], int(self._ends[last])


class RecordStream:
    """One pass over the records between `start`, where `file` stands, and `end` if known."""

    def __init__(
        self, where: str, file: BinaryIO, start: int, end: int | None, position: int = 0
    ) -> None:
        self.where = where
        self.position = position  # Of the next chunk.
        self.offset = start  # In the file, of the next byte to read.
        self.cut_short = False
        self._file = file
        self._end = end
        self._zstd = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW).decompressobj(
            read_across_frames=True
        )
        self._expanded = 0
        self._expanded_rest = b""  # A record can straddle two compressed records.
        self._begin_chunk()

    def chunks(self) -> Iterator[Chunk]:
        data = b""
        payload = 0  # Bytes still to pass over.
        while block := self._read():
            data += block
            at = payload
            runs: dict[int, _SampleRuns] = {}
            while at < len(data):
                at, wrapper = self._collect(data, at, runs)
                if wrapper is None:
                    break
                if not wrapper.body.left:
                    if self._end is not None or any(data[at : at + RECORD_HEADER.size]):
                        place = self.offset - len(data) + at
                        raise BadInputError(f"{self.where}+{place:#x}: a record has a bad size")
                    # A file that was never finished can end in blocks that were never written.
                    self.cut_short = True
                    yield self._finish_chunk()
                    return
                at = wrapper.body.end
                if width := _PAYLOAD_WIDTH.get(wrapper.kind):
                    at += wrapper.body.integer(width, "the size of a payload")
                else:
                    yield from self._expand(wrapper)
            payload = max(0, at - len(data))
            data = data[at:]
            if self._size >= CHUNK_SIZE // 2:
                yield self._finish_chunk()
        ends_early = self._end is not None and self.offset < self._end
        self.cut_short = ends_early or bool(data or payload or self._expanded_rest)
        yield self._finish_chunk()

    def _read(self) -> bytes:
        size = CHUNK_SIZE if self._end is None else min(CHUNK_SIZE, self._end - self.offset)
        block = self._file.read(size)
        self.offset += len(block)
        return block

    def _collect(
        self, data: bytes, start: int, runs: dict[int, _SampleRuns]
    ) -> tuple[int, Record | None]:
        """Add plain records to the chunk, and return the offset of the first that is not one.

        That is a partial record, or else it is returned too: a wrapper, or a record with an
        impossible size, which gets an empty body. `runs` is a cache for `data`, by alignment.
        """
        at, end, shift = start, len(data), self._size - start
        obstacle = None
        while at + RECORD_HEADER.size <= end:
            kind, misc, size = RECORD_HEADER.unpack_from(data, at)
            after = at + size
            if after > end:
                break
            if size < RECORD_HEADER.size or kind in _WRAPPERS:
                body = Reader(self.where, data, min(at + RECORD_HEADER.size, after), after)
                obstacle = Record(kind, misc, body, self.position + self._size)
                break
            if kind == RECORD_SAMPLE:
                if at % 8 not in runs:
                    runs[at % 8] = _SampleRuns(data, at % 8)
                offsets, after = runs[at % 8].run_from(at)
                self._samples.append(offsets + shift)
            elif kind in _KEPT:
                self._others.append(at + shift)
            at = after
        if at > start:
            fills_chunk = not start and not self._size and at >= CHUNK_SIZE // 2
            self._parts.append(data if fills_chunk and obstacle is None else data[start:at])
            self._size += at - start
        return at, obstacle

    def _expand(self, record: Record) -> Iterator[Chunk]:
        body = record.body
        if record.kind == RECORD_COMPRESSED2:  # Padded, so it states the size of its data.
            body = body.sub(body.integer(8, "the compressed size"), "the compressed data")
        while body.left:
            pieces = [self._expanded_rest]
            goal = self._expanded + CHUNK_SIZE // 2
            while body.left and self._expanded < goal:
                pieces.append(self._decompress(body.take(min(body.left, ZSTD_SLICE), "zstd data")))
            data = b"".join(pieces)
            at, obstacle = self._collect(data, 0, {})
            if obstacle is not None:
                raise BadInputError(f"{self.where}: a compressed record is damaged")
            self._expanded_rest = data[at:]
            if self._size >= CHUNK_SIZE // 2:
                yield self._finish_chunk()

    def _decompress(self, piece: bytes) -> bytes:
        try:
            data = self._zstd.decompress(piece)
        except zstandard.ZstdError as error:
            raise BadInputError(f"{self.where}: the compressed data is damaged: {error}") from None
        self._expanded += len(data)
        if self._expanded > EXPANSION_ALLOWANCE + MAX_EXPANSION * self.offset:
            raise BadInputError(
                f"{self.where}: the compressed data expands more than {MAX_EXPANSION}-fold"
            )
        return data

    def _begin_chunk(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0
        self._samples: list[Ints] = []
        self._others: list[int] = []

    def _finish_chunk(self) -> Chunk:
        where = f"{self.where}: records before {self.offset:#x}"
        data = b"".join(self._parts)
        chunk = Chunk(where, data, self.position, joined(self._samples), self._others)
        self.position += self._size
        self._begin_chunk()
        return chunk
