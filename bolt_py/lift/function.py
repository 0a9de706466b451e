"""A lifted function: its blocks, its indirect jumps, and its unwind data."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from bolt_py.arch.x86 import decode as x86
from bolt_py.elf.cfi import Row
from bolt_py.elf.lsda import CallSite, TypeTable
from bolt_py.lift.regions import Region

if TYPE_CHECKING:
    import networkx as nx


class Doubt(Exception):
    """A function is not understood well enough to move. The message is for the user."""


@dataclass(slots=True)
class Block:
    """Straight-line code. Calls do not end a block."""

    start: int
    end: int
    body_end: int  # Where the final direct jump, or the padding, starts.
    last: int  # The address of the last instruction.
    exit: int  # JCC, JMP, INDIRECT_JMP or RET; PLAIN if it runs on into the next.
    condition: int
    target: int
    first_index: int  # Into the function's instructions.
    end_index: int

    @property
    def falls_through(self) -> bool:
        return self.exit in (x86.PLAIN, x86.JCC)


class Slot(NamedTuple):
    """An entry of a jump table, or any other stored address of a block."""

    offset: int  # In the file.
    base: int  # What a 32-bit entry is added to; 0 for a 64-bit address.
    target: int


@dataclass
class Table:
    slots: list[Slot]
    proven: int  # How many of the first slots are known to be entries.


@dataclass
class IndirectJump:
    targets: list[int] = field(default_factory=list)  # Inside the function; possibly incomplete.
    unresolved: bool = False  # Its target is computed in a way that is not understood.


@dataclass
class Unwind:
    """Rows and call sites of all parts, sorted by address."""

    starts: list[int]
    rows: list[Row]
    sites: list[CallSite]  # Empty if no part has an LSDA.
    types: TypeTable
    personality: tuple[bool, int] | None  # Whether it is indirect, and its address.

    def row_at(self, address: int) -> Row:
        return self.rows[bisect_right(self.starts, address) - 1]


@dataclass
class Function:
    index: int  # Of its first region.
    parts: list[Region]
    # One element for each instruction, as in `decode.Instructions`. Small arrays would be slow.
    addresses: list[int]
    targets: list[int]
    kinds: bytes
    sizes: bytes
    opcodes: bytes
    registers: bytes
    effects: bytes  # On the flags.
    operands: list[int]  # The indices of those that are no branch and are relative to %rip.
    positions: dict[int, int]  # From an instruction's address to its index.
    unwind: Unwind | None
    blocks: list[Block] = field(default_factory=list)  # The entry comes first.
    block_at: dict[int, int] = field(default_factory=dict)  # From a start to an index.
    calls: list[int] = field(default_factory=list)  # Instruction indices, direct or not.
    jumps: dict[int, IndirectJump] = field(default_factory=dict)  # By address.
    tables: list[Table] = field(default_factory=list)
    table_targets: list[int] = field(default_factory=list)  # Of whatever may be a relative table.
    landing_pads: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def start(self) -> int:
        return self.parts[0].start

    def contains(self, address: int) -> bool:
        first = self.parts[0]
        return first.start <= address < first.end or (
            len(self.parts) > 1 and any(part.start <= address < part.end for part in self.parts)
        )

    def origin_after(self, block: Block) -> int:
        """An address whose unwind row is right for a jump that is added after the block."""
        if block.exit != x86.PLAIN or any(part.end == block.end for part in self.parts):
            return block.last
        return block.end

    @cached_property
    def block_numbers(self) -> list[int]:
        """For each instruction, the index of its block."""
        numbers: list[int] = []
        for number, block in enumerate(self.blocks):
            numbers += [number] * (block.end_index - block.first_index)
        return numbers

    def destinations(self, block: Block) -> list[int]:
        """The addresses at which execution may go on, inside the function or not."""
        if block.exit == x86.JCC:
            return [block.target, block.end]
        if block.exit == x86.INDIRECT_JMP:
            return self.jumps[block.last].targets
        if block.exit == x86.RET:
            return []
        return [block.target if block.exit == x86.JMP else block.end]

    def edges(self) -> list[tuple[int, int]]:
        block_at = self.block_at
        return [
            (number, block_at[address])
            for number, block in enumerate(self.blocks)
            for address in self.destinations(block)
            if address in block_at
        ]

    def graph(self) -> "nx.DiGraph[int]":
        """The control-flow graph over block indices."""
        import networkx as nx

        graph: nx.DiGraph[int] = nx.DiGraph()
        graph.add_nodes_from(range(len(self.blocks)))
        graph.add_edges_from(self.edges())
        return graph
