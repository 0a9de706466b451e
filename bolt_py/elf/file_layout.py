"""Where in the file the old and the new segments go.

perf finds symbols by file offset, as if the file held `.bss`, so new code at the end of the file
would be taken for variables. It finds source lines by the distance between the address and the
offset of `.text`. Padding across `.bss` keeps both right. Where that takes too much, the code
goes in front of the last segment, which keeps the symbols right.
"""

from dataclasses import dataclass, field, replace

from bolt_py.arrays import align_up
from bolt_py.elf import constants as c
from bolt_py.elf.headers import Section, Segment
from bolt_py.elf.segment_builder import SegmentBuilder

Chunk = bytes | bytearray | memoryview


@dataclass
class Chunks:
    """A file in the making."""

    chunks: list[Chunk] = field(default_factory=list)
    size: int = 0

    def append(self, content: Chunk, alignment: int) -> int:
        offset = align_up(self.size, alignment)
        self.chunks += [bytes(offset - self.size), content]
        self.size = offset + len(content)
        return offset

    def overwrite(self, offset: int, content: bytes) -> None:
        for chunk in self.chunks:
            if offset < len(chunk) and not isinstance(chunk, bytes):
                chunk[offset : offset + len(content)] = content
                return
            offset -= len(chunk)


def lay_out_segments(
    file: Chunks,
    image: bytearray,
    old: list[Segment],
    new: list[SegmentBuilder],
    text: Section,
    max_padding: int,
) -> list[Segment]:
    """Append the old image and the new segments, code first. Returns all loads, by address."""
    *loads, last = old
    cut = last.offset - file.size
    gap = new[0].address - text.address + text.offset - len(image)
    is_apart = all(load.offset + load.file_size <= last.offset for load in loads)
    if gap > max_padding >= last.alignment and loads and is_apart:
        file.append(memoryview(image)[:cut], 1)
        loads.append(_append_segment(file, new[0]))
        file.append(bytes((last.offset - file.size) % max(c.PAGE_SIZE, last.alignment)), 1)
        loads.append(replace(last, offset=file.append(memoryview(image)[cut:], 1)))
    else:
        file.append(image, 1)
        file.append(bytes(gap if 0 < gap <= max_padding else 0), 1)
        loads += [last, _append_segment(file, new[0])]
    loads += [_append_segment(file, segment) for segment in new[1:]]
    return sorted(loads, key=lambda load: load.address)


def _append_segment(file: Chunks, new: SegmentBuilder) -> Segment:
    place = file.append(new.data, c.PAGE_SIZE), new.address, new.address
    return Segment(c.PT_LOAD, new.flags, *place, len(new.data), new.end - new.address, c.PAGE_SIZE)
