"""A function as it is: its instructions, blocks, tables of labels and unwind data."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, count
from typing import TYPE_CHECKING

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.operands import Operation, read_operation
from bolt_py.elf.cfi import Row
from bolt_py.elf.eh_frame import Fde
from bolt_py.elf.lsda import CallSite, TypeTable
from bolt_py.ir.reasons import Pin

if TYPE_CHECKING:
    import networkx as nx


@dataclass(slots=True)
class Region:
    """A function, one `.cold` part of a function, or a PLT stub."""

    start: int
    end: int
    name: str  # As in fdata.
    fde: Fde | None = None
    pin: Pin | None = None  # Why it cannot even be read as a function.
    got_slot: int = 0  # For a PLT stub that does nothing but jump through this slot.
    is_stub: bool = False


@dataclass(slots=True)
class Block:
    """Straight-line code. Calls do not end a block."""

    start: int
    end: int
    body_end: int  # Where the final direct jump, or the padding, starts.
    last: int  # The address of the last instruction.
    exit: int  # A Kind: JCC, JMP, INDIRECT_JMP or RET; PLAIN if it runs on into the next.
    condition: int
    target: int
    first_index: int  # Into the function's instructions.
    end_index: int

    @property
    def is_padding(self) -> bool:
        return self.exit == x86.PLAIN and self.body_end == self.start

    @property
    def falls_through(self) -> bool:
        return self.exit in (x86.PLAIN, x86.JCC)


@dataclass
class Table:
    """A run of words that read as the addresses of code, or as distances to it from the first."""

    address: int
    entry_size: int  # 4 for distances, 8 for addresses.
    targets: list[int]
    exits: list[int] = field(default_factory=list)  # Where else its run leads, in other functions.
    # These hold the indices of instructions.
    users: list[int] = field(default_factory=list)  # They name an address in the table.
    # These read an entry. True for one that is the first on some path from a user.
    loads: dict[int, bool] = field(default_factory=dict)
    jumps: set[int] = field(default_factory=set)  # They go where an entry leads.
    leak: int = 0  # The address of an instruction that uses it for anything else.

    @property
    def end(self) -> int:
        return self.address + self.entry_size * len(self.targets)

    def labels(self, function: "Function") -> set[int]:
        return function.positions.keys() & self.targets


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

    @cached_property
    def site_ends(self) -> list[int]:
        return [site.end for site in self.sites]

    def row_at(self, address: int) -> Row:
        return self.rows[bisect_right(self.starts, address) - 1]


@dataclass
class Function:
    index: int  # Of its first region.
    parts: list[Region]
    code: bytes  # Of all parts.
    # One element for each instruction, as in `decode.Instructions`. Small arrays would be slow.
    addresses: list[int]
    targets: list[int]
    kinds: bytes
    sizes: bytes
    opcodes: bytes
    effects: bytes  # On the flags.
    operands: list[int]  # The indices of those that are no branch and are relative to %rip.
    positions: dict[int, int]  # From an instruction's address to its index.
    unwind: Unwind | None
    blocks: list[Block] = field(default_factory=list)  # The entry comes first.
    block_at: dict[int, int] = field(default_factory=dict)  # From a start to an index.
    calls: list[int] = field(default_factory=list)  # Instruction indices, direct or not.
    jumps: dict[int, IndirectJump] = field(default_factory=dict)  # By address.
    tables: list[Table] = field(default_factory=list)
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

    def is_label(self, address: int) -> bool:
        """Whether it is an instruction other than the first, or just past the last."""
        if address in self.positions:
            return address != self.start
        return any(part.end == address for part in self.parts)

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(self.sizes)]

    def operation(self, row: int) -> Operation:
        offsets = self._offsets
        return read_operation(self.code[offsets[row] : offsets[row + 1]])

    def is_straight(self, row: int) -> bool:
        """Whether the instruction is no call and no branch, not even one over a lock prefix."""
        return self.kinds[row] <= x86.NOP and not self.operation(row).mnemonic.startswith("j")

    def row_before(self, end: int) -> int:
        """The instruction that ends at an address."""
        return self.positions[next(at for at in count(end - 1, -1) if at in self.positions)]

    def rows_before(self, row: int, limit: int) -> Iterator[int]:
        """The instructions that run on into one, nearest first."""
        for before in range(row - 1, max(0, row - limit) - 1, -1):
            is_adjacent = self.addresses[before] + self.sizes[before] == self.addresses[before + 1]
            if self.kinds[before] > x86.JCC or not is_adjacent:
                break
            yield before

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
