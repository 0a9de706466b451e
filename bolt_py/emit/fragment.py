"""A run of new code before it has an address."""

from array import array
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from bolt_py.elf.lsda import CallSite, TypeTable

_numbers = partial(array, "q")


class Frame(NamedTuple):
    """What one FDE and its LSDA say of a stretch of a fragment."""

    offset: int
    size: int
    program: bytes
    personality: tuple[bool, int] | None = None
    # Offsets in the stretch. A pad is 1 + its offset in the hot fragment, negated for the cold.
    sites: list[CallSite] | None = None
    types: TypeTable | None = None


@dataclass(slots=True)
class Fragment:
    """The tables are flat, so that they cross between processes cheaply."""

    function: int  # The index of its function's first region, or -1.
    code: bytes
    frames: list[Frame] = field(default_factory=list)
    pieces: "array[int]" = field(default_factory=_numbers)  # Kind, size, old address, context.
    fixups: "array[int]" = field(default_factory=_numbers)  # Kind, field, base, space, target.
    labels: "array[int]" = field(default_factory=_numbers)  # Old address, offset.
    locks: "array[int]" = field(default_factory=_numbers)  # Prefixes that threads turn into `lock`.
    # Only a function's first fragment has the next two.
    inlined: "array[int]" = field(default_factory=_numbers)  # The caller's context, the call.
    clones: "array[int]" = field(default_factory=_numbers)  # Entry size, base, old target.
    alignment: int = 1
    is_cold: bool = False
    entry: int = -1  # The offset to which the function's old entry should jump, if any.
    first_counter: int = 0  # In bytes.
