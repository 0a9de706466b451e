"""Turning an order of blocks into a fragment: branches, duplicated tails, alignment."""

from bisect import bisect_left
from collections import Counter

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.encode import invert
from bolt_py.elf.address_map import GOT_CALL
from bolt_py.emit.assembler import Assembler
from bolt_py.emit.fragment import OLD, Fragment, make_snippet
from bolt_py.lift.function import Block, Function
from bolt_py.lift.program import Program
from bolt_py.optimizer.blocks import Arrangement
from bolt_py.profile.counts import Counts

SHORT_TAIL, LONG_TAIL = 24, 64  # Bytes that may be duplicated to save a hot jump.
LONG_TAIL_HEAT = 4  # How much hotter than "hot enough" a jump must be for a long tail.
LOOP_ALIGNMENT, MAX_LOOP_PADDING = 32, 15
MIN_LOOP_TRIPS = 4
# A fetch ends with its cache line. So very hot code that only jumps reach starts in its first half.
CACHE_LINE, MAX_TARGET_PADDING, TARGET_HEAT = 64, 31, 4
UNWOUND_HEAT = 100  # A landing costs as much as running this many blocks, at least.
CALL_THROUGH_GOT, JUMP_THROUGH_GOT = "call qword ptr [rip+@]", "jmp qword ptr [rip+@]"


class Rewriter:
    """Writes one fragment, and tallies what the profiled run would execute in it."""

    def __init__(
        self, program: Program, function: Function, plan: Arrangement, tally: Counter[str]
    ) -> None:
        self._function, self._plan, self._tally = function, plan, tally
        self._got_slots = program.regions.got_slots
        self._out = Assembler(program.binary, function)
        self._hot_enough = 0
        self._following: dict[int, int] = {}  # From a block to the address of the next in order.
        self._duplicated: Counter[int] = Counter()  # How many of a block's runs are in duplicates.

    def write(self, order: list[int], hot_enough: int) -> Fragment:
        """Blocks that ran at least `hot_enough` times may grow for speed."""
        blocks, counts, out = self._function.blocks, self._plan.counts, self._out
        self._hot_enough = hot_enough
        self._following = dict(zip(order, [*(blocks[number].start for number in order[1:]), -1]))
        loops = self._find_loops(order)
        is_run_into = True
        for number, following in self._following.items():
            block = blocks[number]
            if number in loops:
                out.align(LOOP_ALIGNMENT, MAX_LOOP_PADDING, block.start)
            elif not is_run_into and counts.blocks[number] >= TARGET_HEAT * hot_enough:
                out.align(CACHE_LINE, MAX_TARGET_PADDING, block.start)
            out.label(block.start)
            self._copy_body(block)
            onward = self._branch(number, following, 1)
            is_run_into = onward == following
            if onward is not None and not is_run_into:
                self._go_to(block, onward, counts.edges.get((number, onward), 0), following)
        for number, count in self._duplicated.items():
            self._tally_exit(number, count)
        pads = (self._function.block_at[pad] for pad in self._function.landing_pads)
        is_unwound = UNWOUND_HEAT * sum(counts.blocks[pad] for pad in pads) >= hot_enough
        fragment = out.finish(is_unwound=is_unwound)
        if order[0] == 0:
            if counts.entries >= TARGET_HEAT * hot_enough:
                fragment.alignment = max(fragment.alignment, CACHE_LINE)
            fragment.door = len(x86.ENDBR64) * fragment.code.startswith(x86.ENDBR64)
        return fragment

    def _copy_body(self, block: Block) -> None:
        """Calls of PLT stubs go straight through the GOT."""
        function, start, calls = self._function, block.start, self._function.calls
        first, end = bisect_left(calls, block.first_index), bisect_left(calls, block.end_index)
        for row in calls[first:end]:
            slot = self._got_slots.get(function.targets[row])
            if slot and function.kinds[row] == x86.CALL:
                address = function.addresses[row]
                self._out.copy(start, address)
                self._out.insert(make_snippet(CALL_THROUGH_GOT), address, [(OLD, slot)], GOT_CALL)
                start = address + function.sizes[row]
        self._out.copy(start, block.body_end)

    def _ways_out(self, number: int, following: int) -> tuple[int | None, int | None, int]:
        """Where the block's branch leads, where it goes on otherwise, and the condition."""
        block, shortcut = self._function.blocks[number], self._plan.shortcuts.get
        if block.exit != x86.JCC:
            target = block.target if block.exit == x86.JMP else block.end
            return None, shortcut(target, target) if block.exit <= x86.JMP else None, 0
        taken, other = shortcut(block.target, block.target), shortcut(block.end, block.end)
        count = self._plan.counts.edges.get
        if following == taken or (
            following != other and count((number, other), 0) > count((number, taken), 0)
        ):
            return other, taken, invert(block.condition)
        return taken, other, block.condition

    def _branch(self, number: int, following: int, share: float) -> int | None:
        """Write the block's branch, for a `share` of its runs. Returns where it goes on."""
        taken, other, condition = self._ways_out(number, following)
        if taken is not None:
            self._out.branch(condition, taken, self._function.blocks[number].last)
            if taken != other:
                count = self._plan.counts.edges.get((number, taken), 0)
                self._tally["taken_conditional"] += round(share * count)
        return other

    def _tally_exit(self, number: int, runs: int) -> None:
        """Take the runs of a block's duplicates off the jumps at the block's own end."""
        counts, following = self._plan.counts, self._following.get(number, -1)
        taken, other, _ = self._ways_out(number, following)
        for address, name in ((taken, "taken_conditional"), (other, "unconditional")):
            if address is not None and address != following:
                count = runs * counts.edges.get((number, address), 0) // counts.blocks[number]
                self._tally[name] -= min(count, self._tally[name])

    def _go_to(self, source: Block, target: int, count: int, following: int) -> None:
        function, counts = self._function, self._plan.counts
        tail = self._find_tail(target, count, following) if count >= self._hot_enough else []
        for position, number in enumerate(tail, 1):
            source, share = function.blocks[number], count / counts.blocks[number]
            self._copy_body(source)
            self._duplicated[number] += count
            after = function.blocks[tail[position]].start if position < len(tail) else following
            if (onward := self._branch(number, after, share)) is None:
                return
            target, count = onward, round(share * counts.edges.get((number, onward), 0))
        slot = self._got_slots.get(target)
        if slot and source.exit == x86.JMP and source.target == target:
            self._out.insert(make_snippet(JUMP_THROUGH_GOT), source.last, [(OLD, slot)], GOT_CALL)
            self._tally["indirect"] += count
        elif target != following:
            self._out.jump(target, function.origin_after(source))
            self._tally["unconditional"] += count

    def _find_tail(self, address: int, count: int, following: int) -> list[int]:
        """The likely path from `address` up to where it would be left by a jump anyway.

        A copy of it saves the jump that leads there, and gives a dispatch a history of its own.
        """
        function, counts = self._function, self._plan.counts
        tail: list[int] = []
        room = LONG_TAIL if count >= LONG_TAIL_HEAT * self._hot_enough else SHORT_TAIL
        while (number := function.block_at.get(address, -1)) in self._following:
            block = function.blocks[number]
            room -= block.end - block.start
            if room < 0 or number in tail or counts.blocks[number] < count // 2 + 1:
                break
            tail.append(number)
            taken, other, _ = self._ways_out(number, -1)
            if other is None:
                return tail
            address = other if taken is None else taken
            if address == following or address != self._following[number]:
                return tail if taken is not None or address == following else []
        return []

    def _find_loops(self, order: list[int]) -> set[int]:
        """The blocks at the top of hot loops."""
        blocks, counts = self._function.blocks, self._plan.counts
        if max(counts.blocks) < self._hot_enough:
            return set()
        position = {blocks[number].start: index for index, number in enumerate(order)}
        backward: Counter[int] = Counter()
        for (number, address), count in counts.edges.items():
            block = blocks[number]
            is_backward = 0 < position.get(address, -1) <= position.get(block.start, -1)
            if is_backward and block.exit != x86.INDIRECT_JMP:
                backward[position[address]] += count
        loops = set()
        for index, count in backward.items():
            run_into = counts.edges.get((order[index - 1], blocks[order[index]].start), 0)
            if count >= max(self._hot_enough, MIN_LOOP_TRIPS * run_into):
                loops.add(order[index])
        return loops


def tally_original(function: Function, counts: Counts) -> Counter[str]:
    """What the profiled run executed in the function as it was. Direct jumps count apart."""
    instructions = conditional = taken = unconditional = indirect = 0
    for block, count in zip(function.blocks, counts.blocks):
        if count:
            is_jump = block.exit in (x86.JCC, x86.JMP)
            instructions += count * (block.end_index - block.first_index - is_jump)
    for (number, address), count in counts.edges.items():
        block = function.blocks[number]
        if block.exit == x86.JCC:
            conditional += count
            taken += count * (address != block.end)
        elif block.exit == x86.JMP:
            unconditional += count
        elif block.exit != x86.PLAIN:
            indirect += count
    return Counter(
        instructions=instructions,
        conditional=conditional,
        taken_conditional=taken,
        unconditional=unconditional,
        indirect=indirect,
        calls=sum(count for _, _, count in counts.calls),
    )
