"""Language-specific data areas: the call-site, action and type tables behind exceptions."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bolt_py.elf import pointers
from bolt_py.elf.pointers import sleb, uleb
from bolt_py.elf.reader import Reader

MAX_ACTIONS = 1000  # In one chain.
MAX_TYPES = 1 << 16


class CallSite(NamedTuple):
    start: int
    end: int
    landing_pad: int  # 0 if there is none.
    filters: tuple[int, ...]  # The action chain: 0 cleans up, >0 catches, <0 is a specification.


@dataclass
class TypeTable:
    """Landing pads compare filter numbers, so every entry keeps its number."""

    indirect: bool = False
    # As the compiler chose them. A small runtime may read no others.
    encoding: int = pointers.OMIT
    site_encoding: int = pointers.OMIT
    types: dict[int, int] = field(default_factory=dict)
    specifications: dict[int, bytes] = field(default_factory=dict)


def parse_lsda(
    reader: Reader,
    start: int,
    end: int,
    table: TypeTable,
    is_position_independent: bool,
    others: Sequence[int] = (),
) -> list[CallSite]:
    """The call sites of the code from `start` to `end`. Their types are added to `table`.

    The parts of a function may share one action table. Each part's call sites then claim to reach
    up to it, and really end at the next of the sorted addresses of LSDAs in `others`.
    """
    following = bisect_right(others, reader.address + reader.offset)
    limit = others[following] - reader.address if following < len(others) else reader.end
    base = start
    if (encoding := reader.byte("the landing pad encoding")) != pointers.OMIT:
        base = pointers.read_pointer(reader, encoding, "the landing pad base")
    types_at = None
    if (type_encoding := reader.byte("the type encoding")) != pointers.OMIT:
        types_at = reader.uleb("the type table's offset") + reader.offset
    site_encoding = reader.byte("the call-site encoding")
    if site_encoding != pointers.ULEB128 and pointers.SIZES.get(site_encoding, 0) < 4:
        raise reader.error(f"call sites in the unsupported encoding {site_encoding:#x}")
    entries = reader.sub(reader.uleb("the call-site table's size"), "the call-site table")
    sites, reached = [], start
    chains: dict[int, tuple[int, ...]] = {0: ()}
    table.site_encoding = site_encoding
    least = 4 if entries.end > limit else 1  # Fewer bytes only align the next part's header.
    entries.end = min(entries.end, limit)
    while entries.left >= least:
        offset, size, pad = (
            pointers.read_number(entries, site_encoding, "a call site") for _ in range(3)
        )
        action = entries.uleb("an action")
        if size < 0 or not reached <= start + offset <= end - size:
            raise entries.error(
                f"a call site of {size:#x} bytes at {start + offset:#x} is misplaced"
            )
        reached = start + offset + size
        if action not in chains:
            chains[action] = _read_chain(reader.at(reader.offset + action - 1, "an action"))
        if size:
            sites.append(CallSite(start + offset, reached, pad and base + pad, chains[action]))
    for number in sorted({number for chain in chains.values() for number in chain} - {0}):
        if types_at is None:
            raise reader.error(f"the filter {number} without a type table")
        table.encoding = type_encoding
        _read_filter(reader.at(types_at, "the type table"), type_encoding, number, table)
    if is_position_independent and not type_encoding & pointers.PCREL and any(table.types.values()):
        raise reader.error("a type table that needs relocations")
    return sites


def _read_chain(reader: Reader) -> tuple[int, ...]:
    filters = []
    for _ in range(MAX_ACTIONS):
        filters.append(reader.sleb("a filter"))
        here = reader.offset
        if not (step := reader.sleb("the next action's offset")):
            return tuple(filters)
        reader = reader.at(here + step, "the next action")
    raise reader.error(f"a chain of more than {MAX_ACTIONS} actions")


def _read_filter(base: Reader, encoding: int, number: int, table: TypeTable) -> None:
    """Types lie before `base`, counted backwards; specifications lie after it."""
    if abs(number) > MAX_TYPES or encoding & 0x0F not in pointers.SIZES:
        raise base.error(f"the filter {number} in the encoding {encoding:#x}")
    indices = [number]
    if number < 0:
        reader = base.at(base.offset - number - 1, "a specification")
        indices = list(iter(lambda: reader.uleb("a specification"), 0))
        listed = base.data[base.offset - number - 1 : reader.offset]
        if table.specifications.setdefault(number, listed) != listed:
            raise base.error("the function's parts have different exception specifications")
    for index in indices:
        if index > MAX_TYPES:
            raise base.error(f"the type number {index}")
        entry = base.at(base.offset - index * pointers.SIZES[encoding & 0x0F], "a type")
        address = pointers.read_pointer(entry, encoding, "a type")
        indirect = bool(encoding & pointers.INDIRECT)
        mixed = any(table.types.values()) and indirect != table.indirect
        if table.types.setdefault(index, address) != address or (address and mixed):
            raise base.error("the function's parts have different type tables")
        if address:
            table.indirect = indirect


def build_lsda(address: int, sites: list[CallSite], table: TypeTable) -> bytes:
    """An LSDA for `address`, with no base of its own: sites and pads count from their FDE."""
    actions, entries = bytearray(), bytearray()
    chains: dict[tuple[int, ...], int] = {(): 0}
    size = pointers.SIZES.get(table.site_encoding & 0x0F, 0)
    encoding = table.site_encoding if size else pointers.ULEB128
    for start, end, pad, filters in sites:
        if filters not in chains:
            chains[filters] = len(actions) + 1
            actions += b"\1".join(map(sleb, filters)) + b"\0"
        for number in (start, end - start, pad):
            entries += number.to_bytes(size, "little") if size else uleb(number)
        entries += uleb(chains[filters])
    body = bytes([encoding]) + uleb(len(entries)) + entries + actions
    if not any(number for chain in chains for number in chain):
        return bytes([pointers.OMIT, pointers.OMIT]) + body
    count, size = max(table.types, default=0), pointers.SIZES[table.encoding & 0x0F]
    encoding = table.encoding & ~pointers.INDIRECT | pointers.INDIRECT * table.indirect
    lsda = bytes([pointers.OMIT, encoding]) + uleb(len(body) + size * count) + body
    for index in range(count, 0, -1):
        if (value := table.types.get(index, 0)) and encoding & pointers.PCREL:
            value -= address + len(lsda)
        lsda += value.to_bytes(size, "little", signed=value < 0)
    lists = bytearray()
    for number, listed in sorted(table.specifications.items(), reverse=True):
        lists += bytes(max(0, -number - 1 - len(lists)))
        lists[-number - 1 : -number - 1 + len(listed)] = listed
    return lsda + lists
