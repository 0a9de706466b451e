"""A dynamic loader, as Linux before 6.7 maps it.

For an interpreter, those kernels make `.bss` only after the last segment, and always clear the rest
of the last page that comes from the file. So the old `.bss` is stored as zeros, and a last segment
that cannot be written ends at a page boundary.
"""

from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary

MAX_STORED_BSS = 1 << 20  # A loader has a few kilobytes.


def may_be_interpreter(binary: Binary) -> bool:
    """It has an entry, needs nothing itself, and is not marked as a program."""
    *others, last = binary.loads
    return (
        binary.is_position_independent
        and binary.header.entry != 0
        and not binary.segment(c.PT_INTERP)
        and c.DT_NEEDED not in binary.dynamic
        and not binary.dynamic.get(c.DT_FLAGS_1, 0) & c.DF_1_PIE
        and last.memory_size - last.file_size <= MAX_STORED_BSS
        and all(load.file_size == load.memory_size for load in others)
        and all(s.offset + s.file_size <= last.offset + last.file_size for s in binary.segments)
    )


def stored_bss(binary: Binary) -> int:
    """The number of zeros that the output holds in place of `.bss`."""
    last = binary.loads[-1]
    return last.memory_size - last.file_size if may_be_interpreter(binary) else 0
