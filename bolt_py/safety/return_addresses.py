"""Code whose place the program learns, or changes, through a return address."""

from collections.abc import Iterator
from enum import IntFlag
from itertools import islice

import numpy as np

from bolt_py.arch.x86.operands import RAX, Memory, Operand, Register
from bolt_py.arch.x86.stack import WORD
from bolt_py.arrays import Bools, Ints, distinct, find, ints
from bolt_py.elf.binary import within
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.program import Program
from bolt_py.lift.survey import CALLED
from bolt_py.lift.traits import Trait
from bolt_py.safety.holders import Step, follow, read_step
from bolt_py.safety.neighbours import Neighbours
from bolt_py.safety.ranges import Range
from bolt_py.safety.stack_paths import Touch, walk_paths

MAX_STEPS = 500  # Instructions along which a return address is followed.
WALKER_DEPTH = 2  # Calls from a function to one that may replace its return address.


class Use(IntFlag):
    """What becomes of a return address."""

    NONE = 0
    RECORDED = 1  # It is stored or passed on, as for a log.
    RETURNED = 2
    USED = 4  # It is changed, read through, compared or computed with.
    ADVANCED = 8  # Besides, that leads to what follows the call.


class ReturnUses:
    """What each callee does with its return address: itself, by tail calls, or by its callees."""

    def __init__(self, neighbours: Neighbours) -> None:
        self._neighbours, self._program = neighbours, neighbours.program
        program, rows = self._program, self._program.survey.relative
        self._calls = rows[rows.use == CALLED]
        self._by_region = np.zeros(len(program.regions.all) + 1, np.int64)
        self._held = distinct(program.taken_addresses, program.pointers.held)
        tails = rows[find(program.survey.tail_calls, rows.end) >= 0]
        tails = tails[program.owners_of(tails.end - 1) != program.owners_of(tails.target)]
        # The sweep has judged only the starts of the regions that it could decode.
        self._judged = program.regions.starts[~program.survey.has(Trait.UNSOUND)[:-1]]
        entries = distinct(self._calls.target[self._calls.target != self._calls.end], tails.target)
        self._odd_entries = entries[find(self._judged, entries) < 0]
        self._by_odd_entry = ints([*map(self._walk, self._odd_entries.tolist()), Use.NONE])
        self._add_own_uses()
        self._add_reaching_callees()
        sources = program.owners_of(tails.end - 1)
        while (grows := self._at(tails.target) & ~self._by_region[sources] != 0).any():
            np.bitwise_or.at(self._by_region, sources[grows], self._at(tails.target[grows]))
        self._of_calls = self._at(self._calls.target)

    @property
    def are_seen(self) -> bool:
        """Whether any function that is called, or whose address is held, looks at one."""
        held = self._held[self._held != self._program.binary.header.entry]
        return bool(self._of_calls.any() or self._at(held).any())

    @property
    def users(self) -> Bools:
        return np.asarray(self._by_region > 0)

    def callers_that_stay(self) -> Iterator[Range]:
        """Such a callee may read what follows the call, return past it, or look the address up.

        If the address is only recorded, the caller is free unless the program can compare the two.
        """
        program, ends = self._program, self._calls.end[self._of_calls > 0]
        held = distinct(self._held, program.labels.listed.target)
        callers = program.regions.starts[program.owners_of(ends - 1)]
        # An exported function's address is taken for `dlsym`, and `dladdr` names its copy too.
        is_held = (find(held, callers) >= 0) & ~np.isin(callers, program.dynamic_symbols.values)
        uses = self._of_calls[self._of_calls > 0]
        for end, use, is_comparable in zip(ends.tolist(), uses.tolist(), is_held.tolist()):
            if use & Use.RETURNED:
                use = use & ~Use.RETURNED | _follow_use(program, end, Register(RAX, WORD))
            if use & Use.USED or (use and is_comparable):
                yield end - 1, end, Pin(Reason.RETURN_ADDRESS_USED, end)

    def has_skipping_pointer(self) -> bool:
        """Any indirect call may then return elsewhere, or have data after it."""
        program, survey = self._program, self._program.survey
        is_entry = program.parents == np.arange(len(program.parents))
        changes = (survey.has(Trait.CHANGES_RETURN) & survey.has(Trait.BALANCED))[:-1] & is_entry
        if np.isin(program.regions.starts[changes], self._held).any():
            return True
        held = self._held[within(program.binary.code_areas, self._held)]
        is_unjudged = find(self._judged, held) < 0
        is_entered = (find(program.regions.starts, held) >= 0) | (program.regions.locate(held) < 0)
        for entry in held[is_entered & (is_unjudged | (self._at(held) & Use.USED > 0))].tolist():
            touches, is_code = walk_paths(program, entry)
            own = (_find_use(program, step) for step, level in touches if is_code and not level)
            if any(use & Use.ADVANCED for use in own):
                return True
        return False

    def find_walked_frames(self) -> Bools:
        """For each region, whether a callee, or a path, may reach its return address."""
        found = self._program.survey.has(Trait.WALKS_FRAMES)
        for _ in range(WALKER_DEPTH):
            found |= self._neighbours.callers_of(found)
        return found | self.users

    def _at(self, entries: Ints) -> Ints:
        by_region = self._by_region[self._program.regions.locate(entries)]
        return np.asarray(by_region | self._by_odd_entry[find(self._odd_entries, entries)])

    def _add_own_uses(self) -> None:
        program, regions, uses = self._program, self._program.regions, self._by_region
        sites = program.survey.return_uses
        for site, owner in zip(sites.tolist(), program.owners_of(sites).tolist()):
            if not uses[owner] & Use.USED:
                uses[owner] |= _find_use(program, read_step(program, site))
        for owner in distinct(program.parents[program.survey.has(Trait.HAS_PATHS)[:-1]]).tolist():
            use = self._walk(regions.all[owner].start)
            uses[owner] |= use
        for index in np.flatnonzero(uses).tolist():
            if stub := regions.addresses.get(f"{regions.all[index].name}@PLT"):
                uses[regions.index_at(stub)] = uses[index]

    def _add_reaching_callees(self) -> None:
        """Above its stack arguments, a callee finds its caller's return address."""
        program, calls, survey = self._program, self._calls, self._program.survey
        callees = find(program.regions.starts, calls.target)
        reaches = np.append(survey.reaches, 0)[callees] == survey.call_depths + WORD
        self._by_region[program.owners_of(calls.end[reaches] - 1)] |= Use.USED

    def _walk(self, entry: int) -> int:
        """The uses of its own return address. Those of its callers' are noted for them."""
        own = Use.NONE
        for touch in walk_paths(self._program, entry).touches:
            if touch.level:
                self._add_outer_use(entry, touch)
            else:
                own |= _find_use(self._program, touch.step)
        return own

    def _add_outer_use(self, entry: int, touch: Touch) -> None:
        program, use = self._program, _find_use(self._program, touch.step)
        callers = self._neighbours.mask(program.regions.locate(ints([entry])))
        for _ in range(touch.level):
            callers = self._neighbours.callers_of(callers)
        self._by_region[program.parents[callers[:-1]]] |= Use.USED if use & Use.RETURNED else use


def _find_use(program: Program, touch: Step) -> Use:
    """What comes of an instruction that touches a return address."""
    if touch.mnemonic == "mov" and isinstance(touch.source, Memory) and touch.source.size == WORD:
        return _follow_use(program, touch.end, touch.target)
    if touch.mnemonic == "pop":
        return Use.USED | _follow_use(program, touch.end, touch.target) & Use.ADVANCED
    is_advanced = touch.mnemonic in ("add", "inc") and isinstance(touch.target, Memory)
    return Use.USED | Use.ADVANCED if is_advanced else Use.USED


def _follow_use(program: Program, start: int, holder: Operand) -> Use:
    """What the code from `start` on does with the value in a register or a stack slot."""
    found = Use.NONE
    for count, step in enumerate(follow(program, start, holder, into_callees=False)):
        if count > MAX_STEPS or step.reads:
            return Use.USED | Use.ADVANCED if _advances(step) else Use.USED
        if step.passes and _is_compared_by_callee(program, step):
            return Use.USED
        if step.passes or (step.copies and isinstance(step.target, Memory)):
            found |= Use.RECORDED
        if step.mnemonic == "ret" and step.register == RAX:
            found |= Use.RETURNED
    return found


def _is_compared_by_callee(program: Program, call: Step) -> bool:
    if not call.destination:
        return False
    steps = follow(program, call.destination, call.holder, into_callees=True)
    return any(step.reads and step.mnemonic in ("cmp", "sub") for step in islice(steps, MAX_STEPS))


def _advances(step: Step) -> bool:
    """Profilers step back to the call. Only what looks beyond it depends on what follows."""
    if memory := step.addressed:
        return memory.offset >= 0
    is_back = isinstance(step.source, int) and not 0 < step.source < 1 << 31
    return step.mnemonic in ("add", "inc") and step.reads and not is_back
