"""A run of new code before it has an address."""

from array import array
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from bolt_py.arch.x86.encode import assemble
from bolt_py.arch.x86.engine import disassemble
from bolt_py.elf.lsda import CallSite, TypeTable

# What the target of a fixup is.
CODE = 0  # An old address; its copy is meant, if it has one.
OLD = 1  # An old address, as it is.
LABEL = 2  # A label of the same fragment.
COUNTER = 3  # A byte offset in the function's counters.
RUNTIME = 4  # A byte offset in the start-up code.
LOCK = 5  # Nothing: the field is a prefix that becomes `lock` once a second thread runs.

INSERTED = -1  # A kind of piece that only instrumented files have.
PLACEHOLDER = 0x11111111
UNLOCKED = 0x3E  # A segment prefix with no effect.


class Snippet(NamedTuple):
    code: bytes
    fields: tuple[tuple[int, int], ...] = ()  # Each displacement's offset, and what it counts from.
    locks: tuple[int, ...] = ()
    depths: tuple[tuple[int, int], ...] = ((0, 0),)  # From each offset on, how far %rsp has moved.


@cache
def make_snippet(source: str, depth: int = 0) -> Snippet:
    """Assemble code whose stack depth can be read from top to bottom.

    `[rip+@]` and `call @` are filled in later, and `atomic` marks an increment of a counter.
    """
    source = source.replace("call @", f".byte 0xe8; .long {PLACEHOLDER:#x}")
    source = source.replace("@", hex(PLACEHOLDER)).replace("atomic", f".byte {UNLOCKED:#x};")
    code = assemble(source.replace("notrack", ".byte 0x3e;"))
    fields, locks, depths = [], [], [(0, depth)]
    for offset, size, mnemonic, operands in disassemble(code, 0):
        end = offset + size
        if (at := code.find(PLACEHOLDER.to_bytes(4, "little"), offset, end)) >= 0:
            fields.append((at, end))
        if mnemonic == "inc" and code[offset] == UNLOCKED:
            locks.append(offset)
        if mnemonic.startswith(("push", "pop")):
            depth += 8 if mnemonic.startswith("push") else -8
        elif mnemonic == "lea" and operands.startswith("rsp, [rsp"):
            depth -= int(operands[9:-1].replace(" ", ""), 0)
        if depth != depths[-1][1] and end < len(code):
            depths.append((end, depth))
    return Snippet(code, tuple(fields), tuple(locks), tuple(depths))


class Frame(NamedTuple):
    """What one FDE and its LSDA say of a stretch of a fragment."""

    offset: int
    size: int
    program: bytes
    personality: tuple[bool, int] | None = None
    sites: list[CallSite] | None = None  # Offsets in the stretch; pads are old addresses.
    types: TypeTable | None = None


@dataclass(slots=True)
class Fragment:
    function: int  # The index of its function's first region, or -1.
    code: bytes
    frames: list[Frame] = field(default_factory=list)
    # Flat tables, which cross between processes cheaply.
    pieces: "array[int]" = field(default_factory=lambda: array("q"))  # Kind, size, old address.
    fixups: "array[int]" = field(default_factory=lambda: array("q"))  # Field, base, space, target.
    labels: "array[int]" = field(default_factory=lambda: array("q"))  # Old address, offset.
    alignment: int = 1
    is_cold: bool = False
    door: int = -1  # The offset to which the function's old entry should jump, if any.
    first_counter: int = 0  # In bytes.
