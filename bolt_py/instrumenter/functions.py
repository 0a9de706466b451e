"""Copying a function with counters, and describing its graph for whoever reads them."""

from array import array
from dataclasses import dataclass, field

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.snippets import RED_ZONE, Snippet, make_snippet
from bolt_py.elf.address_map import COUNTER
from bolt_py.emit.assembler import Assembler
from bolt_py.emit.fragment import Fragment
from bolt_py.instrumenter import dispatch
from bolt_py.instrumenter.dispatch import RESTORE_FLAGS, SAVE_FLAGS
from bolt_py.instrumenter.placement import Edge, place_counters
from bolt_py.ir.fixups import Fixup, Space
from bolt_py.ir.function import Block, Function
from bolt_py.ir.reasons import Pin
from bolt_py.lift.liveness import FlagLiveness
from bolt_py.lift.program import Program
from bolt_py.profile.formats.counter_file import pack_chunk
from bolt_py.profile.formats.spanning import ENTERED, NO_TARGET, NONE
from bolt_py.safety.entries import find_entry_site
from bolt_py.safety.moves import lift_movable
from bolt_py.safety.permits import Permits

COUNT = "atomic inc qword ptr [rip+@]"
COUNT_KEEPING_FLAGS = f"""
    lea rsp, [rsp-{RED_ZONE:#x}]; push rax; {SAVE_FLAGS}
    {COUNT}
    {RESTORE_FLAGS}; pop rax; lea rsp, [rsp+{RED_ZONE:#x}]
"""
ENTER = f"lea rsp, [rsp-{RED_ZONE:#x}]; push 0x22222222; call @; lea rsp, [rsp+{RED_ZONE + 8:#x}]"
# After these a new process may be running, which needs counters of its own.
FORKING_CALLS = ("fork", "__fork", "_Fork", "daemon", "forkpty", "syscall")
FORKING_NUMBERS = [b"\xb8" + number.to_bytes(4, "little") for number in (56, 57, 435)]
SYSCALL = b"\x0f\x05"


@dataclass
class Batch:
    fragments: list[Fragment] = field(default_factory=list)  # `first_counter` counts from here.
    entry_sites: dict[int, int] = field(default_factory=dict)
    counters: int = 0
    graphs: bytes = b""
    indirect_calls: list[int] = field(default_factory=list)  # Flat rows of address and size.
    with_tables: list[int] = field(default_factory=list)
    pins: dict[int, Pin] = field(default_factory=dict)


def find_fork_targets(program: Program) -> set[int]:
    """The PLT stubs and GOT slots through which a call may fork."""
    relocations, symbols = program.dynamic_relocations, program.dynamic_symbols
    targets = {program.regions.addresses.get(f"{name}@PLT", 0) for name in FORKING_CALLS}
    for place, symbol in zip(relocations.places.tolist(), relocations.symbols.tolist()):
        if 0 < symbol < len(symbols.entries) and symbols.name(symbol) in FORKING_CALLS:
            targets.add(place)
    return targets


def instrument_batch(permits: Permits, fork_targets: set[int], indices: list[int]) -> Batch:
    program, batch, words = permits.program, Batch(), array("i")
    for index, function in lift_movable(permits, indices):
        if isinstance(function, Pin):
            batch.pins[index] = function
            continue
        writer = _Writer(program, function, fork_targets)
        fragment = writer.write()
        fragment.first_counter = 8 * batch.counters
        batch.fragments.append(fragment)
        batch.entry_sites[index] = find_entry_site(permits, function)
        batch.with_tables += [index] * bool(function.tables)
        batch.counters += writer.counting.count
        words.extend(writer.describe())
        for row in function.calls:
            if function.kinds[row] == x86.INDIRECT_CALL:
                batch.indirect_calls += (function.addresses[row], function.sizes[row])
    batch.graphs = pack_chunk(words.tobytes())
    return batch


def _enter(identifier: int) -> Snippet:
    """Every way into instrumented code from outside passes through the runtime's `enter`."""
    snippet = make_snippet(ENTER)
    code = snippet.code.replace(b"\x22" * 4, identifier.to_bytes(4, "little"), 1)
    return Snippet(code, *snippet[1:])


class _Writer:
    def __init__(self, program: Program, function: Function, fork_targets: set[int]) -> None:
        self._program, self._function = program, function
        self._out = Assembler(program.binary, function)
        self._flags = FlagLiveness(program, function)
        self.counting = place_counters(program, function)
        self._at_start = dict(self.counting.block_counters)
        self._detours: list[tuple[int, Edge]] = []
        self._tables: dict[tuple[tuple[int, ...], bool], dispatch.Table] = {}
        self._indirect_edges: list[Edge] = []
        self._fork_checks = self._find_forks(fork_targets)

    def write(self) -> Fragment:
        function, out, counting = self._function, self._out, self.counting
        for edges in counting.edges:
            if edges and edges[0].is_taken and self._can_count_at_target(edges[0]):
                self._at_start[edges[0].target] = edges[0].counter
        entry = out.new_label()
        out.label(entry)
        identifier = function.start - self._program.binary.loads[0].address
        out.insert(COUNTER, _enter(identifier), function.start, [Fixup(Space.RUNTIME, 0)])
        following = [*(block.start for block in function.blocks[1:]), -1]
        for number, block in enumerate(function.blocks):
            self._write_block(number, block, following[number])
        for label, edge in self._detours:
            origin = function.blocks[edge.source].last
            out.label(label)
            self._count(edge.counter, edge.address, origin)
            out.jump(edge.address, origin)
        for table in self._tables.values():
            dispatch.emit_table(out, function, table)
        pads = {site.landing_pad for site in function.unwind.sites} if function.unwind else set()
        out.land_through_stubs(sorted(pads - function.landing_pads - {0}))
        return out.finish(entry)[0]

    def _can_count_at_target(self, edge: Edge) -> bool:
        if edge.counter == NONE or edge.target == NONE:
            return False
        return (
            self.counting.arrivals[edge.target] == 1
            and not self.counting.passages[edge.target] & ENTERED
        )

    def _write_block(self, number: int, block: Block, following: int) -> None:
        out, start = self._out, block.start
        out.label(start)
        if number in self._at_start:
            if self._program.binary.read(start, 4) == x86.ENDBR64 and start + 4 < block.body_end:
                out.copy(start, start + 4)
                start += 4
            self._count(self._at_start[number], block.start, start)
        for address in self._fork_checks:
            if start < address <= block.body_end:
                out.copy(start, address)
                out.insert(COUNTER, _enter(0), address - 1, [Fixup(Space.RUNTIME, 0)])
                start = address
        if block.exit == x86.INDIRECT_JMP:
            out.copy(start, block.last)
            self._write_indirect_jump(number, block)
            return
        out.copy(start, block.body_end)
        for edge in self.counting.edges[number]:
            if edge.is_taken:
                target = edge.address
                if edge.counter != NONE and not self._can_count_at_target(edge):
                    target = out.new_label()
                    self._detours.append((target, edge))
                out.branch(block.condition, target, block.last)
            elif edge.counter != NONE or edge.address != following:
                origin = self._function.origin_after(block)
                if edge.counter != NONE:
                    self._count(edge.counter, edge.address, origin)
                if edge.address != following:
                    out.jump(edge.address, origin)

    def _count(self, counter: int, before: int, origin: int) -> None:
        source = COUNT_KEEPING_FLAGS if self._flags.at(before) else COUNT
        self._out.insert(
            COUNTER, make_snippet(source), origin, [Fixup(Space.COUNTERS, 8 * counter)]
        )

    def _write_indirect_jump(self, number: int, block: Block) -> None:
        function, jump = self._function, self._function.jumps[block.last]
        code = self._program.binary.read(block.last, block.end - block.last)
        if not jump.targets or (push := dispatch.push_of_operand(code)) is None:
            self._out.copy(block.last, block.end)
            return
        key = tuple(jump.targets), self._flags.before(block.end_index - 1)
        if key not in self._tables:
            label = self._out.new_label()
            self._tables[key] = dispatch.make_table(function, jump.targets, label, key[1])
        table = self._tables[key]
        first = self.counting.new_counters(len(table.slots))
        dispatch.emit_lookup(self._out, function, block, push, table, first)
        self._indirect_edges += [
            Edge(number, function.block_at[target], target, False, counter=first + index)
            for index, target in enumerate(table.slots)
            if target
        ]

    def _find_forks(self, targets: set[int]) -> list[int]:
        """The addresses that follow a call or a system call that may fork."""
        function, regions, binary = self._function, self._program.regions, self._program.binary
        rows = [row for row in function.calls if function.targets[row] in targets]
        code = binary.read(function.start, regions.all[function.index].end - function.start)
        if SYSCALL in code and any(number in code for number in FORKING_NUMBERS):
            for row, address in enumerate(function.addresses):
                before = binary.read(address - 64, 64)
                if binary.read(address, 2) == SYSCALL and any(n in before for n in FORKING_NUMBERS):
                    rows.append(row)
        return sorted(function.addresses[row] + function.sizes[row] for row in rows)

    def describe(self) -> list[int]:
        """The function's record in the counter file."""
        function, counting, start = self._function, self.counting, self._function.start
        blocks, numbers = function.blocks, function.block_numbers
        edges = [edge for edges in counting.edges for edge in edges] + self._indirect_edges
        open_blocks = [(n, passage) for n, passage in enumerate(counting.passages) if passage]
        words = [start - self._program.binary.loads[0].address, counting.count, len(blocks)]
        words += (len(edges), len(open_blocks), len(function.calls))
        for edge in edges:
            last = blocks[edge.source].last - start
            words += (edge.source, edge.target, edge.counter, last, edge.address - start)
        for number, passage in open_blocks:
            counter = counting.block_counters.get(number, NONE)
            words += (number, passage, counter, blocks[number].start - start)
        for row in function.calls:
            target = function.targets[row] - start if function.kinds[row] == x86.CALL else NO_TARGET
            words += (numbers[row], function.addresses[row] - start, target)
        return words
