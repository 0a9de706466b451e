"""One compilation unit, read through pyelftools: its DIEs, ranges and location lists."""

import io
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from elftools.dwarf.die import DIE, AttributeValue
from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo
from elftools.dwarf.locationlists import LocationLists
from elftools.dwarf.ranges import RangeLists

from bolt_py.dwarf.outline import Outline, Shape, read_outline
from bolt_py.dwarf.sections import INFO, LOC, LOCLISTS, RANGES, RNGLISTS, DebugSections
from bolt_py.errors import BadInputError, UnsupportedError

Range = tuple[int, int]  # The first address, and the one after the last.

_READ = ("info", "aranges", "abbrev", "str", "addr", "str_offsets", "line_str", "line")
_READ_LISTS = ("loc", "ranges", "loclists", "rnglists")
_UNREAD = ("debug_frame", "eh_frame", "debug_pubtypes", "debug_pubnames", "debug_sup")
_UNREAD_LINKS = ("gnu_debugaltlink", "debug_types")
MAX_ORIGINS = 16  # In a chain of DW_AT_abstract_origin and DW_AT_specification.


def open_dwarf(sections: DebugSections) -> DWARFInfo:
    """A fresh reader. It caches every DIE, so each unit gets its own."""
    streams: dict[str, Any] = {f"{name}_sec": None for name in _UNREAD + _UNREAD_LINKS}
    for kind in _READ + _READ_LISTS:
        name = f".debug_{kind}"
        content = sections[name]
        descriptor = DebugSectionDescriptor(io.BytesIO(content), name, 0, len(content), 0)
        streams[f"debug_{kind}_sec"] = descriptor if content else None
    return DWARFInfo(DwarfConfig(True, "x64", 8), **streams)


def has_code(die: DIE | Shape) -> bool:
    return "DW_AT_ranges" in die.attributes or "DW_AT_high_pc" in die.attributes


class Unit:
    def __init__(self, sections: DebugSections, offset: int) -> None:
        self.sections = sections
        self.offset = offset
        self.header = open_dwarf(sections).get_CU_at(offset)
        self.version: int = self.header["version"]
        if self.header["address_size"] != 8:
            raise BadInputError(f"addresses of {self.header['address_size']} bytes")
        self.root = self.header.get_top_DIE()
        self.base: int = self.value(self.root, "DW_AT_low_pc") or 0

    def refuse_split(self) -> None:
        if self.root.attributes.keys() & {"DW_AT_dwo_name", "DW_AT_GNU_dwo_name"}:
            raise UnsupportedError("split DWARF is not supported; build without -gsplit-dwarf")

    @cached_property
    def outline(self) -> Outline:
        whole = self.sections.reader(INFO, self.offset, "a unit").sub(self.header.size, "a unit")
        return read_outline(self.header, whole.at(self.header.cu_die_offset, "the first DIE"))

    def die(self, offset: int) -> DIE:
        return self.header.get_DIE_from_refaddr(offset)

    def children(self, die: DIE) -> Iterator[DIE]:
        return map(self.die, self.outline.children.get(die.offset, ()))

    def descendants(self, die: DIE) -> Iterator[DIE]:
        """All DIEs under `die`, apart from other functions and what they hold."""
        for child in self.children(die):
            if child.tag != "DW_TAG_subprogram":
                yield child
                yield from self.descendants(child)

    def functions(self) -> Iterator[DIE]:
        """The subprograms that have code, at any depth."""
        for offset, shape in self.outline.shapes.items():
            if shape.tag == "DW_TAG_subprogram" and has_code(shape):
                yield self.die(offset)

    @staticmethod
    def value(die: DIE, name: str) -> Any:
        return die.attributes[name].value if name in die.attributes else None

    @staticmethod
    def inherited(die: DIE, *names: str) -> Any:
        """The value of one of the attributes, from the DIE or the nearest that it completes."""
        for _ in range(MAX_ORIGINS):
            for name in names:
                if name in die.attributes:
                    return die.attributes[name].value
            links = die.attributes.keys() & {"DW_AT_abstract_origin", "DW_AT_specification"}
            if not links:
                break
            die = die.get_DIE_from_attribute(min(links))
        return None

    def ranges(self, die: DIE) -> list[Range]:
        """In the order given, which puts the entry first. Empty ranges are left out."""
        found = []
        if "DW_AT_ranges" in die.attributes:
            stream = io.BytesIO(self.sections[RNGLISTS if self.version >= 5 else RANGES])
            lists = RangeLists(stream, self.header.structs, self.version, self.header.dwarfinfo)
            entries = lists.get_range_list_at_offset(self.value(die, "DW_AT_ranges"), self.header)
            found = [(start, end) for start, end, _ in self._absolute(entries)]
        elif "DW_AT_high_pc" in die.attributes and "DW_AT_low_pc" in die.attributes:
            low, high = self.value(die, "DW_AT_low_pc"), die.attributes["DW_AT_high_pc"]
            found = [(low, high.value if "addr" in high.form else low + high.value)]
        return [(start, end) for start, end in found if start < end]

    def locations(self, die: DIE, attribute: AttributeValue) -> list[tuple[int, int, bytes]]:
        """The start, end and expression of each entry of a location list."""
        stream = io.BytesIO(self.sections[LOCLISTS if self.version >= 5 else LOC])
        lists = LocationLists(stream, self.header.structs, self.version, self.header.dwarfinfo)
        entries = self._absolute(lists.get_location_list_at_offset(attribute.value, die))
        return [(start, end, bytes(entry.loc_expr)) for start, end, entry in entries]

    def _absolute(self, entries: list[Any]) -> Iterator[tuple[int, int, Any]]:
        base = self.base
        for entry in entries:
            if hasattr(entry, "base_address"):
                base = entry.base_address
            else:
                shift = 0 if entry.is_absolute else base
                yield entry.begin_offset + shift, entry.end_offset + shift, entry
