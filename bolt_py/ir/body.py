"""The planned copy of a function: a graph of nodes, which passes change and the emitter writes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.encode import invert
from bolt_py.arch.x86.operands import Memory
from bolt_py.ir.fixups import Fixup
from bolt_py.ir.function import Function, Table

CACHE_LINE = 64


@dataclass
class Counts:
    """How often the parts of a function ran."""

    blocks: list[int]
    edges: dict[tuple[int, int], int] = field(default_factory=dict)  # By block and destination.
    calls: list[tuple[int, int, int]] = field(default_factory=list)  # Site, target, count.
    entries: int = 0
    # From samples: for each well-sampled forward branch, whether it is mostly taken.
    forward_taken: list[bool] = field(default_factory=list)


class Copy(NamedTuple):
    start: int
    end: int


class GotCall(NamedTuple):
    """A call of a PLT stub, or a jump to it, made through its slot."""

    site: int
    slot: int
    is_tail: bool


class Enter(NamedTuple):
    """An inlined call: it pushes the address of `resume`, through a free register if any."""

    site: int
    resume: "Node"
    register: int | None


class Return(NamedTuple):
    site: int


class CaseTest(NamedTuple):
    """Compares the target of an indirect jump with a label. Its node branches on the result."""

    site: int
    label: Fixup
    borrowed: tuple[int, int] | None  # A register to compare with, and the address that it holds.


class CallGuard(NamedTuple):
    """Unless the indirect call leads to `callee`, go to `otherwise`."""

    site: int
    callee: int
    otherwise: "Node"


class Dispatch(NamedTuple):
    """A load from a clone of a table. With another table, or past the clone, go to `otherwise`."""

    site: int
    memory: Memory
    clone: "Clone"
    checks_base: bool
    otherwise: "Node"


Step = Copy | GotCall | Enter | Return | CaseTest | CallGuard | Dispatch


@dataclass
class Clone:
    table: Table
    length: int


@dataclass(slots=True)
class Edge:
    address: int  # In the old code. Without a node, the edge leaves the body for it or its copy.
    node: "Node | None"
    count: float


@dataclass(slots=True, eq=False)
class Node:
    """Straight-line code, from one block of `function`."""

    function: Function
    context: int  # 0, or 1 + the index of the inlined call that it runs in.
    number: int  # Of the block.
    address: int
    steps: list[Step]
    count: float
    label: int = 0  # The old address that it stands for when other code refers to it, if any.
    condition: int = 0
    taken: Edge | None = None
    onward: Edge | None = None  # Where it goes if it does not branch, return or dispatch.
    resumes: int = 0  # The inlined call that returns to it.
    needs_jump: bool = False  # `onward` is not next in the order.
    alignment: tuple[int, int] | None = None  # To what, and with how many bytes at most.

    @property
    def edges(self) -> Iterator[Edge]:
        return filter(None, (self.taken, self.onward))

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        size = 3 if self.taken else 0
        for step in self.steps:
            size += step.end - step.start if type(step) is Copy else 7
        return size

    @property
    def jump_origin(self) -> "tuple[Node, int]":
        """For the jump to `onward`: the node and the old address whose unwind data it has."""
        target = self.onward.node if self.onward else None
        if target and (target.resumes or target.context != self.context):
            return target, target.address
        return self, self.function.origin_after(self.function.blocks[self.number])

    def exits(self, following: "Node | None") -> tuple[Edge | None, Edge | None, int]:
        """The branch, the way on and the condition, as they are best with `following` next."""
        taken, onward = self.taken, self.onward
        if not taken or not onward or (following and onward.node is following):
            return taken, onward, self.condition
        if (following and taken.node is following) or onward.count > taken.count:
            return onward, taken, invert(self.condition)
        return taken, onward, self.condition


class Instance(NamedTuple):
    """One function's share in a body: its own, or that of an inlined call."""

    function: Function
    counts: Counts
    share: float
    caller: int = 0  # A context.
    site: int = 0


@dataclass
class Body:
    instances: list[Instance]  # By context.
    hot: list[Node]  # In their order. The entry is first.
    entry_site: int  # Of the jump that replaces old instructions, or 0.
    cold: list[Node] = field(default_factory=list)  # Blocks in neither list stay in the old body.
    clones: list[Clone] = field(default_factory=list)
    landings: dict[int, Node | None] = field(default_factory=dict)  # By pad. None: through a stub.
    alignment: int = 1
    is_often_unwound: bool = False

    @property
    def function(self) -> Function:
        return self.instances[0].function

    @property
    def counts(self) -> Counts:
        return self.instances[0].counts

    @property
    def nodes(self) -> list[Node]:
        return self.hot + self.cold


def make_nodes(instance: Instance, context: int, numbers: Iterable[int]) -> list[Node]:
    """A node for each of these blocks. Their edges have yet to be connected."""
    function, counts, share = instance[:3]
    count_of, nodes = counts.edges.get, []
    for number in numbers:
        block = function.blocks[number]
        start, kind = block.start, block.exit
        steps: list[Step] = [Copy(start, block.body_end)] if block.body_end > start else []
        node = Node(function, context, number, start, steps, share * counts.blocks[number])
        node.label = 0 if context else start
        if kind <= x86.JMP:
            onward = block.target if kind == x86.JMP else block.end
            node.onward = Edge(onward, None, share * count_of((number, onward), 0))
        if kind == x86.JCC:
            node.condition = block.condition
            count = count_of((number, block.target), 0) if block.target != block.end else 0
            node.taken = Edge(block.target, None, share * count)
        nodes.append(node)
    return nodes


def connect(nodes: list[Node]) -> None:
    """Let each open edge lead to the node of its address, if one of these has it."""
    node_at = {node.address: node for node in nodes}.get
    for node in nodes:
        if (edge := node.taken) and not edge.node:
            edge.node = node_at(edge.address)
        if (edge := node.onward) and not edge.node:
            edge.node = node_at(edge.address)


def cut_out(node: Node, start: int, end: int) -> tuple[list[Step], list[Step]]:
    """The node's steps before some copied instructions, and those after them."""
    for index, step in enumerate(node.steps):
        if type(step) is Copy and step.start <= start < step.end:
            before: list[Step] = [Copy(step.start, start)] * (step.start < start)
            after: list[Step] = [Copy(end, step.end)] * (end < step.end)
            return node.steps[:index] + before, after + node.steps[index + 1 :]
    raise AssertionError(f"the node does not copy {start:#x}")
