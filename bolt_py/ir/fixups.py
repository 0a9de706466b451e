"""Fields of new code whose values are known only once everything has an address."""

from enum import IntEnum
from typing import NamedTuple


class FixupKind(IntEnum):
    REL32 = 0  # A distance from a base, which need not be the field's end.
    ABS32 = 1


class Space(IntEnum):
    """What a fixup's target is counted in."""

    CODE = 0  # Old addresses; the copy is meant, if there is one.
    OLD = 1  # Old addresses, as they are.
    POINTER = 2  # Old addresses of functions; the value that pointers to them have is meant.
    LABEL = 3  # Labels of the same function. The assembler turns these into the next two.
    HOT = 4  # Offsets in the function's first fragment.
    COLD = 5  # Offsets in its second.
    CLONES = 6  # Offsets in its cloned tables.
    COUNTERS = 7  # Offsets in its counters.
    RUNTIME = 8  # Offsets in the start-up code.


class Fixup(NamedTuple):
    space: Space
    target: int
    kind: FixupKind = FixupKind.REL32
