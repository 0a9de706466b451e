"""What one unit changes in the debug sections, before its place in them is known."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from bolt_py.dwarf.sections import MAX_SECTION_SIZE, DebugSections
from bolt_py.errors import UnsupportedError


class Field(NamedTuple):
    """A number to store. With a `target`, it counts from what is added to that section."""

    section: str
    offset: int
    size: int
    value: int
    target: str | None = None


@dataclass
class Contribution:
    added: dict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    links: list[Field] = field(default_factory=list)  # Their offsets are into `added`.
    edits: list[Field] = field(default_factory=list)  # Their offsets are into the old sections.

    def append(self, section: str, data: bytes) -> int:
        self.added[section] += data
        return len(self.added[section]) - len(data)


def apply_contributions(
    sections: DebugSections, contributions: Iterable[Contribution]
) -> dict[str, bytes]:
    """The new content of each section that changes."""
    contents: dict[str, bytearray] = {}
    for contribution in contributions:
        starts = {}
        for name in [*contribution.added, *(edit.section for edit in contribution.edits)]:
            if name not in contents:
                contents[name] = bytearray(sections[name])
        for name, data in contribution.added.items():
            starts[name] = len(contents[name])
            contents[name] += data
            if len(contents[name]) >= MAX_SECTION_SIZE:
                raise UnsupportedError(f"{name} would outgrow the 4 GiB of 32-bit DWARF")
        links = [
            link._replace(offset=starts[link.section] + link.offset) for link in contribution.links
        ]
        for section, offset, size, value, target in links + contribution.edits:
            value += starts[target] if target else 0
            contents[section][offset : offset + size] = value.to_bytes(size, "little")
    return {name: bytes(content) for name, content in contents.items()}
