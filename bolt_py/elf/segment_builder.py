"""New segments: where they can go, and the sections that fill them."""

from dataclasses import dataclass, field

from bolt_py.arrays import align_up
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import Section
from bolt_py.errors import UnsupportedError

REACH = 1 << 31


@dataclass
class SegmentBuilder:
    flags: int
    address: int
    data: bytearray = field(default_factory=bytearray)
    sections: list[Section] = field(default_factory=list)  # Offsets count from the segment.
    zeroed: int = 0  # Bytes after the data that the file does not hold.

    @property
    def end(self) -> int:
        return self.address + len(self.data) + self.zeroed

    def next_address(self, alignment: int) -> int:
        return align_up(self.end, alignment)

    def append(self, content: bytes | bytearray, alignment: int) -> int:
        address = self.next_address(alignment)
        self.data += bytes(address - self.end)
        self.data += content
        return address

    def add(
        self, name: str, content: bytes | bytearray, alignment: int, kind: int = c.SHT_PROGBITS
    ) -> int:
        address = self.append(content, alignment)
        self._describe(name, kind, address, len(content), alignment)
        return address

    def reserve(self, name: str, size: int) -> None:
        self._describe(name, c.SHT_NOBITS, self.end, size, c.PAGE_SIZE)
        self.zeroed += size

    def _describe(self, name: str, kind: int, address: int, size: int, alignment: int) -> None:
        flags = c.SHF_ALLOC | c.SHF_EXECINSTR * bool(self.flags & c.PF_X)
        flags |= c.SHF_WRITE * bool(self.flags & c.PF_W)
        place = address, address - self.address, size
        self.sections.append(Section(name, kind, flags, *place, alignment=alignment))


def find_room(binary: Binary, size: int) -> tuple[int, int]:
    """The highest free range above the code from which `size` new bytes reach all of it."""
    lowest, highest = binary.code_areas[0].address, binary.code_areas[-1].end
    starts = [align_up(load.address + load.memory_size, c.PAGE_SIZE) for load in binary.loads]
    limits = [load.address & -c.PAGE_SIZE for load in binary.loads[1:]] + [1 << 62]
    for start, limit in reversed(list(zip(starts, limits))):
        limit = min(limit, lowest + REACH)
        if start + size <= limit and start > lowest and highest - start < REACH:
            return start, limit
    raise UnsupportedError(
        f"{binary.path}: no room for {size:#x} bytes within 2 GiB of the code at "
        f"{lowest:#x}-{highest:#x}; the first free address above the segments is {starts[-1]:#x}"
    )
