"""`.debug_frame` for moved code. Without asynchronous unwind tables, debuggers have no other."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import groupby

from bolt_py.arrays import Ints, find_range, ints
from bolt_py.dwarf.inventory import is_live
from bolt_py.dwarf.sections import FRAME, DebugSections, read_length
from bolt_py.elf import address_map as maps
from bolt_py.elf import cfi
from bolt_py.elf.address_map import AddressMap
from bolt_py.elf.eh_frame import Cie, EhFrame, Fde
from bolt_py.elf.pointers import OMIT, sleb, uleb
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError

CIE_ID = 0xFFFFFFFF
FDE_HEADER = struct.Struct("<IQQ")  # The CIE's offset, the code's address and its size.
Rows = tuple[list[int], list[cfi.Row]]


def extend_frames(sections: DebugSections, address_map: AddressMap) -> tuple[bytes, list[str]]:
    """The section with FDEs for the copies of the code that it covers, and what went wrong."""
    frame = _parse(sections)
    fdes = sorted(frame.fdes, key=lambda fde: fde.start)

    @cache
    def rows_of(number: int) -> Rows | None:
        try:
            addresses, rows = zip(*cfi.read_rows(frame, fdes[number]))
        except BadInputError as error:
            frame.problems.append(str(error))
            return None
        return list(addresses), list(rows)

    kinds, _, olds = address_map.pieces.T
    bounds: tuple[Ints, Ints] = ints([f.start for f in fdes]), ints([f.end for f in fdes])
    columns = (*address_map.pieces.T, address_map.new_addresses, find_range(*bounds, olds))
    pieces = zip(*(column[kinds != maps.PADDING].tolist() for column in columns))
    factors = uleb(cfi.FACTORS[0]) + sleb(cfi.FACTORS[1]) + bytes(cfi.FACTORS[2:])
    added = _record(struct.pack("<IBx", CIE_ID, 1) + factors + cfi.ENTRY_PROGRAM)
    records = []
    for number, group in groupby(pieces, key=lambda piece: piece[-1]):
        if number >= 0 and (rows := rows_of(number)):
            records.append(_describe(len(frame.data), list(group), rows))
    return frame.data + added * bool(records) + b"".join(records), frame.problems


def _describe(cie: int, pieces: list[tuple[int, ...]], old_rows: Rows) -> bytes:
    start, end = pieces[0][3], pieces[-1][3] + pieces[-1][1]
    program, reached, current = b"", start, cfi.ENTRY_ROW
    for address, row in _moved_rows(pieces, *old_rows):
        if change := cfi.transition(current, row):
            program += cfi.advance(address - reached) + change
            reached, current = address, row
    return _record(FDE_HEADER.pack(cie, start, end - start) + program)


def _moved_rows(
    pieces: list[tuple[int, ...]], starts: list[int], rows: list[cfi.Row]
) -> Iterator[tuple[int, cfi.Row]]:
    for kind, size, old, new, _ in pieces:
        index = bisect_right(starts, old)
        yield new, rows[index - 1]
        while kind == maps.COPY and index < len(starts) and starts[index] < old + size:
            yield new + starts[index] - old, rows[index]
            index += 1


def _record(body: bytes) -> bytes:
    body += bytes(-(4 + len(body)) % 8)
    return len(body).to_bytes(4, "little") + body


def _parse(sections: DebugSections) -> EhFrame:
    """A record that cannot be read is passed over. A bad length is an error."""
    frame, cies = EhFrame(FRAME, 0, sections[FRAME]), dict[int, Cie]()
    section = Reader.over(FRAME, frame.data)
    while section.left:
        offset = section.offset
        length, width = read_length(section, "a record's length")
        record = section.sub(length, "a record")
        try:
            pointer = record.integer(width, "a CIE pointer", signed=True) if length else None
            if pointer == -1:
                cies[offset] = _read_cie(record)
            elif pointer is not None:
                if pointer not in cies:
                    raise record.error(f"no CIE lies at {pointer:#x}")
                start, size = (record.integer(8, "the code's place") for _ in range(2))
                if size and is_live(sections, start) and is_live(sections, start + size - 1):
                    program = record.offset, record.end
                    frame.fdes.append(Fde(start, start + size, offset, cies[pointer], 0, program))
        except BadInputError as error:
            frame.problems.append(str(error))
    return frame


def _read_cie(record: Reader) -> Cie:
    version, augmentation = record.byte("the version"), record.string("the augmentation")
    if version not in (1, 3, 4) or augmentation:
        raise record.error(f"a CIE of version {version} with augmentation {augmentation[:8]!r}")
    if version == 4 and record.take(2, "the address size") != b"\x08\0":
        raise record.error("a CIE for addresses of another size")
    factors = record.uleb("the code alignment"), record.sleb("the data alignment")
    column = (record.byte if version == 1 else record.uleb)("the return address column")
    return Cie(b"", (*factors, column), 0, OMIT, OMIT, 0, (record.offset, record.end))
