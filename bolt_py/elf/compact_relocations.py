"""CREL, LLVM's compact form of static relocations: each field is a difference from the last."""

from bolt_py.elf.reader import Reader

HAS_ADDENDS, SHIFT_MASK = 4, 3  # In the header, below the number of entries.
NEW_SYMBOL, NEW_TYPE, NEW_ADDEND = 1, 2, 4  # In an entry, below the distance from the last place.


def read_crel(reader: Reader) -> list[tuple[int, int, int, int]]:
    """Rows of place, type, symbol and addend, as unsigned numbers."""
    header = reader.uleb("the CREL header")
    if not header & HAS_ADDENDS:
        raise reader.error("CREL relocations without addends, which x86-64 does not use")
    rows = []
    place = kind = symbol = addend = 0
    for _ in range(header >> 3):
        first = reader.uleb("a relocation")
        place = (place + (first >> 3 << (header & SHIFT_MASK))) % (1 << 64)
        if first & NEW_SYMBOL:
            symbol = (symbol + reader.sleb("a symbol")) % (1 << 32)
        if first & NEW_TYPE:
            kind = (kind + reader.sleb("a type")) % (1 << 32)
        if first & NEW_ADDEND:
            addend = (addend + reader.sleb("an addend")) % (1 << 64)
        rows.append((place, kind, symbol, addend))
    return rows
