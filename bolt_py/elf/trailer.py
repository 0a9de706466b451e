"""Data appended to a program: an archive, a Lisp image, a signature.

Programs find it by its offset, from the end of the file, or after the section headers. Nothing
shows which, so the output serves all three, with a second copy where one cannot.
"""

from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.file_layout import Chunks
from bolt_py.elf.headers import SECTION_HEADER, SEGMENT_HEADER

TABLE_ALIGNMENT = 8


def read_trailer(binary: Binary) -> bytes:
    """What follows all that the headers describe, unless it is only zeros."""
    header = binary.header
    ends = [
        header.segment_table + len(binary.segments) * SEGMENT_HEADER.size,
        header.section_table + len(binary.sections) * SECTION_HEADER.size,
        *(s.offset + s.file_size for s in binary.segments if s.file_size),
        *(s.offset + s.file_size for s in binary.sections if s.file_size),
    ]
    trailer = binary.data[max(ends) :]
    return trailer if trailer.count(0) < len(trailer) else b""


def start_file(binary: Binary) -> Chunks:
    trailer = read_trailer(binary)
    return Chunks(trailer, len(binary.data) - len(trailer))


def end_file(file: Chunks, section_table: bytes, trailer: bytes) -> int:
    """Returns the table's offset. A second trailer lies in its page as the first, to be mapped."""
    if not trailer:
        return file.append(section_table, TABLE_ALIGNMENT)
    start = (file.pinned_at - len(section_table)) & -TABLE_ALIGNMENT
    padded = section_table.ljust(file.pinned_at - start, b"\0")
    offset = file.append(padded, c.PAGE_SIZE, start, least=start)
    file.pinned = b""
    file.append(trailer, 1)
    return offset
