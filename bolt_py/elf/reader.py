"""The bounds-checked cursor through which untrusted bytes are parsed."""

import struct
from dataclasses import dataclass

from bolt_py.errors import BadInputError

MAX_LEB128_BYTES = 16


@dataclass(slots=True)
class Reader:
    """Reads `data[offset:end]`. Errors name `where` and the offset into `data`."""

    where: str
    data: bytes
    offset: int
    end: int
    address: int = 0  # Of data[0], for pointers that are relative to their own place.

    @classmethod
    def over(cls, where: str, data: bytes, address: int = 0) -> "Reader":
        return cls(where, data, 0, len(data), address)

    @property
    def left(self) -> int:
        return self.end - self.offset

    def error(self, problem: str) -> BadInputError:
        return BadInputError(f"{self.where}+{self.offset:#x}: {problem}")

    def skip(self, size: int, what: str) -> int:
        """Pass over `size` bytes, and return the offset of the first."""
        start = self.offset
        if not 0 <= size <= self.end - start:
            raise self.error(f"{what} needs {size} bytes, {self.left} left")
        self.offset = start + size
        return start

    def take(self, size: int, what: str) -> bytes:
        return self.data[self.skip(size, what) : self.offset]

    def sub(self, size: int, what: str) -> "Reader":
        """A reader for the next `size` bytes alone."""
        return Reader(self.where, self.data, self.skip(size, what), self.offset, self.address)

    def at(self, offset: int, what: str) -> "Reader":
        if not 0 <= offset <= self.end:
            raise self.error(f"{what} lies outside, at offset {offset:#x}")
        return Reader(self.where, self.data, offset, self.end, self.address)

    def unpack(self, layout: struct.Struct, what: str) -> tuple[int, ...]:
        return layout.unpack_from(self.data, self.skip(layout.size, what))

    def byte(self, what: str) -> int:
        return self.data[self.skip(1, what)]

    def integer(self, size: int, what: str, signed: bool = False) -> int:
        return int.from_bytes(self.take(size, what), "little", signed=signed)

    def string(self, what: str) -> bytes:
        end = self.data.find(b"\0", self.offset, self.end)
        if end < 0:
            raise self.error(f"{what} has no final NUL")
        return self.take(end + 1 - self.offset, what)[:-1]

    def uleb(self, what: str) -> int:
        value = 0
        for shift in range(0, 7 * MAX_LEB128_BYTES, 7):
            byte = self.data[self.skip(1, what)]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise self.error(f"{what} is longer than {MAX_LEB128_BYTES} bytes")

    def sleb(self, what: str) -> int:
        start = self.offset
        value = self.uleb(what)
        bits = 7 * (self.offset - start)
        return value - (1 << bits) if value >> (bits - 1) else value
