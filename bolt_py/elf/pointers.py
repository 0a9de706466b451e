"""The encoded pointers (DW_EH_PE_*) and LEB128 numbers of unwind data."""

from bolt_py.elf.reader import Reader

OMIT, INDIRECT, PCREL, DATAREL = 0xFF, 0x80, 0x10, 0x30
ULEB128, UDATA4, SLEB128, SDATA4 = 0x01, 0x03, 0x09, 0x0B
PCREL_SDATA4 = PCREL | SDATA4
SIZES = {0x00: 8, 0x02: 2, UDATA4: 4, 0x04: 8, 0x0A: 2, SDATA4: 4, 0x0C: 8}


def read_number(reader: Reader, encoding: int, what: str) -> int:
    form = encoding & 0x0F
    if form in SIZES:
        return reader.integer(SIZES[form], what, signed=form > 8)
    if form == ULEB128:
        return reader.uleb(what)
    if form == SLEB128:
        return reader.sleb(what)
    raise reader.error(f"{what} has the unknown encoding {encoding:#x}")


def read_pointer(reader: Reader, encoding: int, what: str) -> int:
    """The address, 0 for a null pointer. An indirect pointer gives the address of its slot."""
    if encoding & 0x70 not in (0, PCREL):
        raise reader.error(f"{what} has the unsupported encoding {encoding:#x}")
    place = reader.address + reader.offset
    value = read_number(reader, encoding, what)
    return (value + place) % (1 << 64) if value and encoding & PCREL else value


def pack_pointer(address: int, place: int) -> bytes:
    """In the encoding PCREL_SDATA4."""
    return (address - place if address else 0).to_bytes(4, "little", signed=True)


def uleb(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def sleb(value: int) -> bytes:
    encoded = bytearray()
    while not -0x40 <= value < 0x40:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value & 0x7F)
    return bytes(encoded)
