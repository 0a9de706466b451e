"""Where in the file the old and the new segments go.

A segment's offset need only agree with its address modulo its alignment. So the old image is cut
into runs of segments, and each run follows the last as closely as it can.

perf finds symbols by file offset, as if the file held `.bss`, so new code at the end of the file
would be taken for variables. It finds source lines by the distance between the address and the
offset of `.text`. Padding across `.bss` keeps both right. Where that takes too much, the code
goes in front of the segment with `.bss`, which keeps the symbols right.
"""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bolt_py.elf import constants as c
from bolt_py.elf.headers import Section, Segment
from bolt_py.elf.segment_builder import SegmentBuilder

Chunk = bytes | bytearray | memoryview
MAX_ALIGNMENT = 1 << 21  # Of a huge page. No loader gains from more in the file.


class Span(NamedTuple):
    """File offsets in the input."""

    start: int
    end: int


@dataclass
class Chunks:
    """A file in the making. All else flows around `pinned`, which goes at `pinned_at`."""

    pinned: bytes = b""
    pinned_at: int = 0
    chunks: list[Chunk] = field(default_factory=list)
    size: int = 0

    def append(self, content: Chunk, alignment: int, like: int = 0, least: int = 0) -> int:
        """At the next offset, from `least` on, that equals `like` modulo `alignment`."""
        offset = max(self.size, least)
        offset += (like - offset) % alignment
        if self.pinned and offset + len(content) > self.pinned_at:
            pinned, self.pinned = self.pinned, b""
            self.append(pinned, 1, least=self.pinned_at)
            return self.append(content, alignment, like, least)
        self.chunks += [bytes(offset - self.size), content]
        self.size = offset + len(content)
        return offset

    def overwrite(self, offset: int, content: bytes) -> None:
        for chunk in self.chunks:
            if offset < len(chunk) and not isinstance(chunk, bytes):
                part, content = content[: len(chunk) - offset], content[len(chunk) - offset :]
                chunk[offset : offset + len(part)] = part
                offset += len(part)
            if not content:
                return
            offset -= len(chunk)


@dataclass(frozen=True)
class Layout:
    loads: list[Segment]  # Old and new, by address.
    run_starts: list[int]
    run_shifts: list[int]

    def shifted(self, offset: int) -> int:
        """Where the output has what the input had at an offset."""
        return offset + self.run_shifts[bisect_right(self.run_starts, offset) - 1]

    def offset_of(self, address: int) -> int:
        index = bisect_right(self.loads, address, key=lambda load: load.address)
        load = self.loads[max(0, index - 1)]
        return address - load.address + load.offset


def file_alignment(loads: list[Segment]) -> int:
    alignments = (load.alignment for load in loads if load.alignment.bit_count() == 1)
    return min(max(c.PAGE_SIZE, *alignments, 0), MAX_ALIGNMENT)


def lay_out_segments(
    file: Chunks,
    image: bytearray,
    old: list[Segment],
    holes: list[Span],
    new: list[SegmentBuilder],
    wanted: dict[int, int],
    text: Section,
    max_padding: int,
) -> Layout:
    """Append the old image without its holes, and the new segments, of which the first is code.

    `wanted` holds the file offsets that new segments should have, by their addresses.
    """
    runs = _find_runs(old, holes, len(image))
    starts, shifts = [run.start for run in runs], list[int]()
    alignment = c.PAGE_SIZE if file.size else file_alignment(old)
    distance = new[0].address - text.address
    gap = distance - sum(max(0, end - max(start, text.offset)) for start, end in runs)
    bss = max(reversed(old), key=lambda load: load.memory_size - load.file_size)
    is_early = gap > max_padding >= alignment and bss.offset > text.offset and not wanted
    added = []
    for run in runs:
        if is_early and run.start == bss.offset:
            added.append(_append_segment(file, new[0], 0))
        content = memoryview(image)[run.start : run.end]
        shifts.append(file.append(content, alignment, run.start) - run.start)
    layout = Layout([], starts, shifts)
    if gap <= max_padding:
        wanted = {new[0].address: layout.shifted(text.offset) + distance} | wanted
    added += [_append_segment(file, s, wanted.get(s.address, 0)) for s in new[len(added) :]]
    for load in old:
        offset = layout.shifted(load.offset)
        is_aligned = (offset - load.offset) % max(1, load.alignment) == 0
        aligned = load.alignment if is_aligned else c.PAGE_SIZE
        added.append(replace(load, offset=offset, alignment=aligned))
    return replace(layout, loads=sorted(added, key=lambda load: load.address))


def _find_runs(loads: list[Segment], holes: list[Span], size: int) -> list[Span]:
    """Segments that share or continue each other's bytes stay in one run."""
    starts, reached, shift = [0], 0, 0
    for load in sorted((load for load in loads if load.file_size), key=lambda load: load.offset):
        continues = (load.offset, load.address - load.offset) == (reached, shift)
        if load.offset >= reached > 0 and not continues:
            starts.append(load.offset)
        reached, shift = max(reached, load.offset + load.file_size), load.address - load.offset
    return [
        Span(start, min([end, *(hole.start for hole in holes if hole.start >= start)]))
        for start, end in zip(starts, [*starts[1:], size])
    ]


def _append_segment(file: Chunks, new: SegmentBuilder, wanted: int) -> Segment:
    offset = file.append(new.data, c.PAGE_SIZE, least=wanted)
    sizes = len(new.data), new.end - new.address
    return Segment(c.PT_LOAD, new.flags, offset, new.address, new.address, *sizes, c.PAGE_SIZE)
