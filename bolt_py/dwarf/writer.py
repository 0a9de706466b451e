"""Encoding a new unit: its DIEs, abbreviations, range and location lists, and address index."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from elftools.dwarf.enums import ENUM_DW_AT, ENUM_DW_FORM, ENUM_DW_TAG

from bolt_py.dwarf import sections
from bolt_py.dwarf.contribution import Contribution, Field
from bolt_py.dwarf.sections import ABBREV, ARANGES, INFO
from bolt_py.dwarf.unit import Range
from bolt_py.elf.pointers import uleb

DW_UT_COMPILE = 1
OFFSET_PAIR = b"\4"  # The same code in range lists and in location lists.
RANGE_BASE_ADDRESS = b"\5"
LIST_HEADER = struct.Struct("<IHBBI")
ARANGES_HEADER = struct.Struct("<IHIBB4x")
PAIR = struct.Struct("<QQ")
MAX_OLD_EXPRESSION_SIZE = 0xFFFF  # Before DWARF 5, a list stores the size in two bytes.


class Attribute(NamedTuple):
    name: str | int  # pyelftools gives a number for what it has no name for.
    form: str
    data: bytes
    target: str | None = None  # The section into whose new bytes `data` is an offset.
    old_die: int | None = None  # A reference that should lead to this DIE's copy, if it has one.


@dataclass
class Node:
    tag: str | int
    attributes: list[Attribute]
    children: list["Node"] = field(default_factory=list)
    replaces: int | None = None  # The old DIE, for references that follow it here.


def address_attribute(name: str, address: int) -> Attribute:
    return Attribute(name, "DW_FORM_addr", address.to_bytes(8, "little"))


def offset_attribute(name: str, section: str, offset: int) -> Attribute:
    return Attribute(name, "DW_FORM_sec_offset", offset.to_bytes(4, "little"), section)


class UnitWriter:
    """Writes 32-bit DWARF 4 or 5 into `output`. Addresses in lists count from `base`."""

    def __init__(self, output: Contribution, version: int, base: int) -> None:
        self.output = output
        self.base = base
        self._version = max(4, version)
        self.range_section = sections.RNGLISTS if version >= 5 else sections.RANGES
        self._location_section = sections.LOCLISTS if version >= 5 else sections.LOC
        self._codes: dict[tuple[object, ...], int] = {}
        self._copies: dict[int, int] = {}
        self._references: list[tuple[int, int]] = []

    def add_ranges(self, ranges: list[Range], base: int | None = None) -> int:
        """The list's offset. One that is given its own `base` can serve any unit."""
        data = b""
        if base is None:
            base = self.base
        elif self._version == 5:
            data = RANGE_BASE_ADDRESS + base.to_bytes(8, "little")
        else:
            data = PAIR.pack(2**64 - 1, base)
        data += b"".join(self._pair(start - base, end - base) for start, end in ranges)
        return self._add_list(self.range_section, data)

    def range_list(self, ranges: list[Range]) -> Attribute:
        return offset_attribute("DW_AT_ranges", self.range_section, self.add_ranges(ranges))

    def code_attributes(self, ranges: list[Range]) -> list[Attribute]:
        if len(ranges) != 1:
            return [self.range_list(ranges)]
        start, end = ranges[0]
        size = Attribute("DW_AT_high_pc", "DW_FORM_data4", (end - start).to_bytes(4, "little"))
        return [address_attribute("DW_AT_low_pc", start), size]

    def location_list(self, name: str, entries: list[tuple[int, int, bytes]]) -> Attribute:
        data = bytearray()
        for start, end, expression in entries:
            size = len(expression)
            if self._version == 5 or size <= MAX_OLD_EXPRESSION_SIZE:
                data += self._pair(start - self.base, end - self.base)
                data += uleb(size) if self._version == 5 else size.to_bytes(2, "little")
                data += expression
        section = self._location_section
        return offset_attribute(name, section, self._add_list(section, bytes(data)))

    def _pair(self, start: int, end: int) -> bytes:
        if self._version == 5:
            return OFFSET_PAIR + uleb(start) + uleb(end)
        return PAIR.pack(start, end)

    def _add_list(self, section: str, entries: bytes) -> int:
        if self._version < 5:
            return self.output.append(section, entries + PAIR.pack(0, 0))
        if section not in self.output.added:
            self.output.append(section, bytes(LIST_HEADER.size))
        offset = self.output.append(section, entries + b"\0")
        table = self.output.added[section]
        LIST_HEADER.pack_into(table, 0, len(table) - 4, 5, 8, 0, 0)
        return offset

    def begin(self, root: Node) -> None:
        """Write the header and the root. DIEs that are written from now on are its children."""
        self.output.append(INFO, struct.pack("<IH", 0, self._version))
        if self._version == 5:
            self.output.append(INFO, bytes([DW_UT_COMPILE, 8]))
        self.output.links.append(Field(INFO, self.output.append(INFO, bytes(4)), 4, 0, ABBREV))
        if self._version == 4:
            self.output.append(INFO, b"\x08")
        self._write_entry(root, has_children=True)

    def write(self, node: Node) -> int:
        """Returns the DIE's offset in the unit."""
        offset = self._write_entry(node, bool(node.children))
        if node.children:
            for child in node.children:
                self.write(child)
            self.output.append(INFO, b"\0")
        return offset

    def finish(self) -> None:
        self.output.append(INFO, b"\0")
        self.output.append(ABBREV, b"\0")
        info = self.output.added[INFO]
        info[:4] = (len(info) - 4).to_bytes(4, "little")
        for place, old in self._references:
            if old in self._copies:
                self.output.links.append(Field(INFO, place, 4, self._copies[old], INFO))

    def index_addresses(self, ranges: list[Range]) -> None:
        pairs = b"".join(PAIR.pack(start, end - start) for start, end in [*ranges, (0, 0)])
        header = ARANGES_HEADER.pack(ARANGES_HEADER.size - 4 + len(pairs), 2, 0, 8, 0)
        offset = self.output.append(ARANGES, header + pairs)
        self.output.links.append(Field(ARANGES, offset + 6, 4, 0, INFO))

    def _write_entry(self, node: Node, has_children: bool) -> int:
        offset = self.output.append(INFO, uleb(self._abbreviate(node, has_children)))
        if node.replaces is not None:
            self._copies[node.replaces] = offset
        for attribute in node.attributes:
            place = self.output.append(INFO, attribute.data)
            if attribute.target:
                value = int.from_bytes(attribute.data, "little")
                self.output.links.append(Field(INFO, place, 4, value, attribute.target))
            if attribute.old_die is not None:
                self._references.append((place, attribute.old_die))
        return offset

    def _abbreviate(self, node: Node, has_children: bool) -> int:
        key = (node.tag, has_children, *(attribute[:2] for attribute in node.attributes))
        if key not in self._codes:
            self._codes[key] = len(self._codes) + 1
            numbers = [self._codes[key], _number(ENUM_DW_TAG, node.tag), has_children]
            for attribute in node.attributes:
                numbers.append(_number(ENUM_DW_AT, attribute.name))
                numbers.append(_number(ENUM_DW_FORM, attribute.form))
            self.output.append(ABBREV, b"".join(map(uleb, [*numbers, 0, 0])))
        return self._codes[key]


def _number(names: dict[str, int], name: str | int) -> int:
    return name if isinstance(name, int) else names[name]
