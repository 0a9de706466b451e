"""The file header and the two header tables, kept as they are so they can be written back."""

import struct
from dataclasses import astuple, dataclass
from typing import NamedTuple

from bolt_py.elf import constants as c
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError, UnsupportedError

FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT_HEADER = struct.Struct("<IIQQQQQQ")
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
MAX_ADDRESS = 1 << 47
KERNEL_ADDRESS = (1 << 64) - (1 << 56)  # From here up, with four or five levels of page tables.
BOOT_SIGNATURE, BOOT_SIGNATURE_OFFSET = b"HdrS", 0x202  # Of a bzImage.
KERNEL = "a kernel image, which patches its own code and finds it through tables of its own"
DATA_TYPES = (c.SHT_PROGBITS, c.SHT_INIT_ARRAY, c.SHT_FINI_ARRAY, c.SHT_PREINIT_ARRAY)
MAX_SEGMENTS = 1000
MAX_SECTIONS = 65000
MAX_SECTION_NAMES = 64 << 20  # In all. Names can share bytes, so the file's size is no bound.
MACHINES = {3: "32-bit x86", 8: "MIPS", 21: "PowerPC", 22: "s390", 40: "ARM", 183: "AArch64"}
MACHINES |= {243: "RISC-V", 258: "LoongArch"}


class FileHeader(NamedTuple):
    ident: bytes
    type: int
    machine: int
    version: int
    entry: int
    segment_table: int
    section_table: int
    flags: int
    size: int
    segment_entry_size: int
    segment_count: int
    section_entry_size: int
    section_count: int
    names_index: int


@dataclass(frozen=True, slots=True)
class Segment:
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int

    def pack(self) -> bytes:
        return SEGMENT_HEADER.pack(*astuple(self))


@dataclass(frozen=True, slots=True)
class Section:
    name: str
    type: int
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0

    @property
    def end(self) -> int:
        return self.address + self.size

    @property
    def file_size(self) -> int:
        return 0 if self.type in (c.SHT_NOBITS, c.SHT_NULL) else self.size

    @property
    def is_loaded(self) -> bool:
        """Whether the loader maps bytes of the file for it."""
        return bool(self.flags & c.SHF_ALLOC and self.file_size)

    @property
    def is_code(self) -> bool:
        return self.is_loaded and bool(self.flags & c.SHF_EXECINSTR)

    @property
    def holds_variables(self) -> bool:
        is_unwind = self.name.startswith((".eh_frame", ".gcc_except_table", ".sframe"))
        return self.is_loaded and self.type in DATA_TYPES and not self.is_code and not is_unwind

    def pack(self, name_offset: int) -> bytes:
        return SECTION_HEADER.pack(name_offset, *astuple(self)[1:])


def text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def read_file_header(file: Reader) -> FileHeader:
    if not file.data:
        raise BadInputError(f"{file.where}: the file is empty")
    if not file.data.startswith(b"\x7fELF"):
        if file.data.startswith(BOOT_SIGNATURE, BOOT_SIGNATURE_OFFSET):
            raise UnsupportedError(f"{file.where}: {KERNEL}")
        raise BadInputError(f"{file.where}: not an ELF file")
    header = FileHeader._make(file.unpack(FILE_HEADER, "the ELF header"))
    if header.machine != c.EM_X86_64 or header.ident[4:6] != b"\2\1":
        number = int.from_bytes(file.data[18:20], "big" if header.ident[5] == 2 else "little")
        machine = MACHINES.get(number, f"ELF machine {number}, class {header.ident[4]}")
        if (number, header.ident[4]) == (c.EM_X86_64, 1):
            machine = "the x32 ABI"
        raise UnsupportedError(f"{file.where}: built for {machine}; only x86-64 is supported")
    if header.type not in (c.ET_EXEC, c.ET_DYN):
        kind = {1: "an object file", 4: "a core dump"}.get(header.type, f"ELF type {header.type}")
        raise UnsupportedError(f"{file.where}: {kind}, not an executable or a shared library")
    return header


def read_segments(file: Reader, header: FileHeader) -> list[Segment]:
    count, size = header.segment_count, header.segment_entry_size
    if size != SEGMENT_HEADER.size or not 0 < count <= MAX_SEGMENTS:
        raise file.error(f"{count} program headers of {size} bytes (limit: {MAX_SEGMENTS} of 56)")
    table = file.at(header.segment_table, "the program header table")
    segments = [Segment(*table.unpack(SEGMENT_HEADER, "a program header")) for _ in range(count)]
    code = (s for s in segments if s.type == c.PT_LOAD and s.flags & c.PF_X)
    if any(segment.address >= KERNEL_ADDRESS for segment in code):
        raise UnsupportedError(f"{file.where}: {KERNEL}")
    reached = 0
    for index, segment in sorted(enumerate(segments), key=lambda pair: pair[1].address):
        what = f"segment {index}"
        if segment.file_size:
            file.at(segment.offset, what).skip(segment.file_size, what)
        if segment.address + segment.memory_size > MAX_ADDRESS or segment.offset > MAX_ADDRESS:
            raise BadInputError(f"{file.where}: {what} at {segment.address:#x} is out of range")
        if segment.type != c.PT_LOAD or not (segment.memory_size or segment.file_size):
            continue
        if (
            segment.address < reached
            or segment.file_size > segment.memory_size
            or (segment.file_size and (segment.address - segment.offset) % c.PAGE_SIZE)
        ):
            raise BadInputError(f"{file.where}: {what} at {segment.address:#x} cannot be loaded")
        reached = segment.address + segment.memory_size
    if not reached:
        raise BadInputError(f"{file.where}: no loadable segment")
    return segments


def read_sections(file: Reader, header: FileHeader) -> list[Section]:
    count, size = header.section_count, header.section_entry_size
    if not header.section_table:
        return []
    if size != SECTION_HEADER.size or not 0 < count <= MAX_SECTIONS:
        raise file.error(f"{count} section headers of {size} bytes (limit: {MAX_SECTIONS} of 64)")
    table = file.at(header.section_table, "the section header table")
    rows = [table.unpack(SECTION_HEADER, "a section header") for _ in range(count)]
    if not 0 < header.names_index < count or rows[header.names_index][1] != c.SHT_STRTAB:
        raise file.error(f"section {header.names_index} does not hold the section names")
    offset, size = rows[header.names_index][4:6]
    what = "the section names"
    names = Reader.over(f"{file.where}: .shstrtab", file.at(offset, what).take(size, what))
    sections, room = [], MAX_SECTION_NAMES
    for name_offset, *fields in rows:
        name = names.at(name_offset, "a name").string("a name")
        if (room := room - len(name)) < 0:
            raise names.error(f"the names are above the limit of {MAX_SECTION_NAMES >> 20} MiB")
        sections.append(Section(text(name), *fields))
    for section in sections:
        what = f"section {section.name!r}"
        if section.file_size:
            file.at(section.offset, what).skip(section.size, what)
        if max(section.end, section.offset, section.alignment) > MAX_ADDRESS:
            raise BadInputError(f"{file.where}: {what} at {section.address:#x} is out of range")
    if sum(section.file_size for section in sections) > len(file.data):
        raise BadInputError(f"{file.where}: its sections overlap")
    return sections
