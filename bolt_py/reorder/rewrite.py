"""Turning an order of blocks into a fragment: branches, duplicated tails, alignment."""

from bisect import bisect_left
from collections import Counter

from bolt_py.elf.address_map import GOT_CALL
from bolt_py.emit.assembler import Assembler
from bolt_py.emit.fragment import OLD, Fragment, make_snippet
from bolt_py.lift.function import Block, Function
from bolt_py.lift.program import Program
from bolt_py.profile.counts import Counts
from bolt_py.reorder.blocks import Arrangement
from bolt_py.tune import T
from bolt_py.x86 import decode as x86
from bolt_py.x86.encode import invert

MAX_TAIL_SIZE = 24
LOOP_ALIGNMENT = 32
MIN_LOOP_TRIPS = 4


class Rewriter:
    """Writes one fragment, and tallies what the profiled run would execute in it."""

    def __init__(
        self, program: Program, function: Function, plan: Arrangement, tally: Counter[str]
    ) -> None:
        self._program, self._function, self._plan, self._tally = program, function, plan, tally
        self._out = Assembler(program.binary, function)
        self._hot_enough = 0

    def write(self, order: list[int], hot_enough: int) -> Fragment:
        """Blocks that ran at least `hot_enough` times may grow for speed."""
        function, counts, out = self._function, self._plan.counts, self._out
        self._hot_enough = hot_enough
        loops = self._find_loops(order)
        starts = [function.blocks[number].start for number in order]
        for number, following in zip(order, [*starts[1:], -1]):
            block = function.blocks[number]
            if number in loops:
                out.align(T("LA", LOOP_ALIGNMENT), loops[number], block.start)
            out.label(block.start)
            self._copy_body(block)
            self._tally["instructions"] += counts.blocks[number] * self._length(block)
            if block.exit == x86.JCC:
                self._branch(number, following)
            elif block.exit in (x86.JMP, x86.PLAIN):
                target = block.target if block.exit == x86.JMP else block.end
                self._go_to(number, self._plan.shortcuts.get(target, target), following)
        fragment = out.finish()
        if order[0] == 0:
            has_endbr = fragment.code.startswith(x86.ENDBR64)
            fragment.door = len(x86.ENDBR64) * has_endbr
        return fragment

    def _length(self, block: Block) -> int:
        end = bisect_left(
            self._function.addresses, block.body_end, block.first_index, block.end_index
        )
        return end - block.first_index

    def _copy_body(self, block: Block) -> None:
        """Calls of PLT stubs go straight through the GOT."""
        function, regions, start = self._function, self._program.regions, block.start
        calls = function.calls
        for row in calls[
            bisect_left(calls, block.first_index) : bisect_left(calls, block.end_index)
        ]:
            stub = regions.at(function.targets[row]) if function.kinds[row] == x86.CALL else None
            address = function.addresses[row]
            if stub and stub.got_slot and stub.start == function.targets[row] and T("GOT", 1):
                self._out.copy(start, address)
                call = make_snippet("call qword ptr [rip+@]")
                self._out.insert(call, address, [(OLD, stub.got_slot)], GOT_CALL)
                start = address + function.sizes[row]
        self._out.copy(start, block.body_end)

    def _branch(self, number: int, following: int) -> None:
        block, edges, shortcuts = (
            self._function.blocks[number],
            self._plan.counts.edges,
            self._plan.shortcuts,
        )
        condition = block.condition
        taken, other = (shortcuts.get(address, address) for address in (block.target, block.end))
        other_is_hotter = edges.get((number, other), 0) > edges.get((number, taken), 0)
        if following == taken or (following != other and other_is_hotter):
            condition, taken, other = invert(condition), other, taken
        self._out.branch(condition, taken, block.last)
        self._tally["conditional"] += sum(edges.get((number, a), 0) for a in {taken, other})
        self._tally["taken_conditional"] += edges.get((number, taken), 0) * (taken != other)
        self._go_to(number, other, following)

    def _go_to(self, number: int, target: int, following: int) -> None:
        if target == following:
            return
        function, block = self._function, self._function.blocks[number]
        count = self._plan.counts.edges.get((number, target), 0)
        tail = function.blocks[function.block_at[target]] if target in function.block_at else None
        if (
            tail
            and count >= self._hot_enough
            and tail.exit in (x86.RET, x86.INDIRECT_JMP)
            and tail.end - tail.start <= T("TAIL", MAX_TAIL_SIZE)
        ):
            self._copy_body(tail)
            return
        self._out.jump(target, function.origin_after(block))
        self._tally["unconditional"] += count

    def _find_loops(self, order: list[int]) -> dict[int, int]:
        """The blocks at the top of hot loops, each with the padding that it is worth."""
        function, counts = self._function, self._plan.counts
        position = {function.blocks[number].start: index for index, number in enumerate(order)}
        backward: Counter[int] = Counter()
        for (number, address), count in counts.edges.items():
            block = function.blocks[number]
            if block.exit != x86.INDIRECT_JMP and 0 < position.get(address, -1) <= position.get(
                block.start, -1
            ):
                backward[position[address]] += count
        loops = {}
        for index, count in backward.items():
            run_into = counts.edges.get((order[index - 1], function.blocks[order[index]].start), 0)
            if count >= self._hot_enough and count >= T("TRIPS", MIN_LOOP_TRIPS) * run_into:
                loops[order[index]] = T("LM", 15)
        return loops


def tally_original(function: Function, counts: Counts) -> Counter[str]:
    """What the profiled run executed in the function as it was."""
    tally: Counter[str] = Counter(calls=sum(count for _, _, count in counts.calls))
    for block, count in zip(function.blocks, counts.blocks):
        if count:
            is_branch = block.exit in (x86.JCC, x86.JMP)
            tally["instructions"] += count * (block.end_index - block.first_index - is_branch)
    for (number, address), count in counts.edges.items():
        block = function.blocks[number]
        if block.exit == x86.JCC:
            tally["conditional"] += count
            tally["taken_conditional"] += count * (address != block.end)
        elif block.exit != x86.PLAIN:
            tally["unconditional" if block.exit == x86.JMP else "indirect"] += count
    return tally
