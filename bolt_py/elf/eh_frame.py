"""The records of `.eh_frame`: which code each one covers, and where its parts lie."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from bolt_py.elf import constants as c
from bolt_py.elf import pointers
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import MAX_ADDRESS
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError

PLAIN_FDE = struct.Struct("<iiB")  # The distance to its code, the size, no augmentation.


class Cie(NamedTuple):
    augmentation: bytes
    factors: tuple[int, int, int]  # Code alignment, data alignment, return address column.
    address_encoding: int
    lsda_encoding: int
    personality_encoding: int
    personality: int
    program: tuple[int, int]  # Start and end, as offsets in the section.


class Fde(NamedTuple):
    start: int
    end: int
    offset: int  # Of the record, in the section.
    cie: Cie
    lsda: int
    program: tuple[int, int]


@dataclass
class EhFrame:
    where: str = ""
    address: int = 0
    data: bytes = b""  # The records, without the terminator.
    fdes: list[Fde] = field(default_factory=list)
    cie_offsets: list[int] = field(default_factory=list)
    relative_fields: list[tuple[int, int]] = field(default_factory=list)  # Offset and size.
    problems: list[str] = field(default_factory=list)  # One for each record that was passed over.

    def reader(self, span: tuple[int, int]) -> Reader:
        return Reader(self.where, self.data, *span, self.address)


def read_eh_frame(binary: Binary) -> EhFrame:
    section, header = binary.section(".eh_frame"), binary.segment(c.PT_GNU_EH_FRAME)
    if section and section.is_loaded:
        return parse_eh_frame(binary.reader(section.address, ".eh_frame"))
    if header is None or not header.file_size:
        return EhFrame()
    reader = binary.reader(header.address, ".eh_frame_hdr")
    encoding = reader.take(4, "the header")[1]
    address = pointers.read_pointer(reader, encoding, "the .eh_frame pointer")
    return parse_eh_frame(binary.reader(address, ".eh_frame"))


def read_search_table(binary: Binary) -> tuple[int, bytes]:
    """The base address and the entries of the table in `.eh_frame_hdr`, if there is one."""
    header = binary.segment(c.PT_GNU_EH_FRAME)
    if header is None or not header.file_size:
        return 0, b""
    reader = binary.reader(header.address, ".eh_frame_hdr")
    version, frame_encoding, count_encoding, encoding = reader.take(4, "the header")
    if version != 1 or encoding != pointers.DATAREL | pointers.SDATA4:
        return 0, b""
    pointers.read_number(reader, frame_encoding, "the .eh_frame pointer")
    count = pointers.read_number(reader, count_encoding, "the number of entries")
    return header.address, reader.take(8 * count, "the search table")


def parse_eh_frame(source: Reader) -> EhFrame:
    """Read up to the terminator. A damaged record is passed over and listed in `problems`."""
    address = source.address + source.offset
    section = Reader.over(source.where, source.take(source.left, ".eh_frame"), address)
    frame = EhFrame(section.where, address)
    cies: dict[int, Cie] = {}
    end = 0
    while section.left >= 4 and (length := section.integer(4, "a record's length")):
        offset = section.offset - 4
        try:
            record = section.sub(length, "a record")
        except BadInputError as error:
            frame.problems.append(str(error))
            break
        end = record.end
        try:
            if distance := record.integer(4, "a CIE pointer"):
                if (cie := cies.get(offset + 4 - distance)) is None:
                    raise record.error(f"no CIE lies {distance:#x} bytes before this FDE")
                _read_fde(record, offset, cie, frame)
            else:
                cies[offset] = _read_cie(record, frame)
        except BadInputError as error:
            frame.problems.append(str(error))
    frame.data, frame.cie_offsets = section.data[:end], list(cies)
    return frame


def _read_pointer(record: Reader, encoding: int, what: str, frame: EhFrame) -> int:
    offset = record.offset
    pointer = pointers.read_pointer(record, encoding, what)
    if pointer and encoding & pointers.PCREL:
        if encoding & 0x0F not in (pointers.SDATA4, 0x00, 0x04, 0x0C):
            raise record.error(f"{what} has the unsupported encoding {encoding:#x}")
        frame.relative_fields.append((offset, record.offset - offset))
    return pointer


def _read_cie(record: Reader, frame: EhFrame) -> Cie:
    version, augmentation = record.byte("the version"), record.string("the augmentation")
    if version not in (1, 3) or augmentation[:1] not in (b"", b"z"):
        raise record.error(f"a CIE of version {version} with augmentation {augmentation[:8]!r}")
    factors = record.uleb("the code alignment"), record.sleb("the data alignment")
    column = (record.byte if version == 1 else record.uleb)("the return address column")
    address_encoding, lsda_encoding, personality_encoding = 0, pointers.OMIT, pointers.OMIT
    personality = 0
    if augmentation:
        extra = record.sub(record.uleb("the augmentation's size"), "the augmentation data")
        for letter in augmentation[1:].decode("latin-1"):
            if letter == "R":
                address_encoding = extra.byte("the address encoding")
            elif letter == "L":
                lsda_encoding = extra.byte("the LSDA encoding")
            elif letter == "P":
                personality_encoding = extra.byte("the personality encoding")
                personality = _read_pointer(extra, personality_encoding, "the personality", frame)
            elif letter != "S":
                raise extra.error(f"the unknown augmentation {letter!r}")
    encodings = address_encoding, lsda_encoding, personality_encoding
    return Cie(
        augmentation, (*factors, column), *encodings, personality, (record.offset, record.end)
    )


def _read_fde(record: Reader, offset: int, cie: Cie, frame: EhFrame) -> None:
    if cie.address_encoding == pointers.PCREL_SDATA4 and cie.augmentation == b"zR":
        field = record.offset  # Nearly all are like this, and a large program has 100,000.
        distance, size, extra_size = record.unpack(PLAIN_FDE, "an FDE")
        start = frame.address + field + distance
        if distance and not extra_size and 0 < start < start + size < MAX_ADDRESS:
            frame.relative_fields.append((field, 4))
            frame.fdes.append(Fde(start, start + size, offset, cie, 0, (record.offset, record.end)))
            return
        record.offset = field
    start = _read_pointer(record, cie.address_encoding, "the code's address", frame)
    size = pointers.read_number(record, cie.address_encoding, "the code's size")
    lsda = 0
    if cie.augmentation and (extra_size := record.uleb("the augmentation's size")):
        extra = record.sub(extra_size, "the augmentation data")
        if cie.lsda_encoding != pointers.OMIT:
            lsda = _read_pointer(extra, cie.lsda_encoding, "the LSDA pointer", frame)
    if size < 0 or not 0 <= start < MAX_ADDRESS - size:
        raise record.error(f"an FDE for {size:#x} bytes at {start:#x}")
    if start and size:
        frame.fdes.append(Fde(start, start + size, offset, cie, lsda, (record.offset, record.end)))
