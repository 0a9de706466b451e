"""Control flow: from every new instruction, execution goes on as it did from the old one.

Two addresses correspond if, after all no-ops and unconditional jumps in each file, execution
stands at the same old instruction or at a copy of it. Every way out of a copy keeps that
correspondence, so by induction the output runs the same instructions as the input.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bolt_py.arch.x86 import disassembly, flags
from bolt_py.arrays import Bools, Ints, find, joined
from bolt_py.elf import address_map as maps
from bolt_py.verify.copies import NewCode
from bolt_py.verify.subject import NOWHERE, Subject, read_integers
from bolt_py.verify.walk import ENDBR64, glimpse, settle

ROWS_AT_ONCE = 1 << 16
MAX_HOPS = 8


@dataclass(frozen=True)
class Flow:
    subject: Subject
    code: NewCode
    redirected: dict[int, int]  # From a pointer's new value to its old.
    deferred: list[tuple[Ints, Ints, Ints, str]] = field(default_factory=list)

    @cached_property
    def _working(self) -> tuple[Ints, Ints]:
        """The end and the context of each piece that is not padding."""
        pieces, contexts = self.subject.map.pieces, self.subject.map.contexts
        rows = np.flatnonzero(pieces[:, 0] != maps.PADDING)
        return self.subject.piece_starts[rows] + pieces[rows, 1], np.append(contexts[rows], 0)

    def _is_entry(self, addresses: Ints) -> Bools:
        """Whether the code from each address on, past padding, stands for a function's start."""
        ends = self._working[0]
        onward = np.searchsorted(ends, addresses, "right")
        pieces = self.subject.pieces_at(ends[np.minimum(onward, len(ends) - 1)] - 1)
        is_entry = find(self.subject.functions.entries, self.subject.map.pieces[pieces, 2]) >= 0
        return np.asarray(is_entry | (onward == len(ends)))

    def context_at(self, addresses: Ints) -> Ints:
        """Of the first instruction from there on that is no padding. Old code has 0."""
        if not len(self.subject.map.inlined):
            return np.zeros_like(addresses)
        ends, contexts = self._working
        return np.asarray(
            contexts[np.searchsorted(ends, addresses, "right")] * self.subject.is_new(addresses)
        )

    @cached_property
    def _flag_events(self) -> Ints:
        listing = self.code.listing
        ends = (listing.kind >= disassembly.INDIRECT_CALL) | (listing.kind == disassembly.TRAP)
        return np.append(np.flatnonzero((listing.effect != flags.KEEPS) | ends), len(ends) - 1)

    def reads_flags(self, addresses: Ints) -> Bools:
        """Whether the new code from each address on reads the flags before it sets them."""
        listing, events = self.code.listing, self._flag_events
        found, rows = np.zeros(len(addresses), bool), np.arange(len(addresses))
        for _ in range(MAX_HOPS):
            rows, addresses = (each[self.subject.is_new(addresses)] for each in (rows, addresses))
            reached = events[
                np.searchsorted(events[:-1], np.searchsorted(listing.address, addresses))
            ]
            found[rows] = listing.effect[reached] == flags.READS
            jumps = listing.kind[reached] == disassembly.JMP
            jumps &= ~self._is_entry(listing.target[reached])  # A tail call passes no flags.
            rows, addresses = rows[jumps], listing.target[reached[jumps]]
        return found

    def defer(self, sites: Ints, new: Ints, old: Ints, what: str) -> None:
        """As `require` for an indirect branch, but with many others."""
        self.deferred.append((sites, new, old, what))

    def corresponds(self, new: Ints, old: Ints) -> Bools:
        """Whether each address of the output does what its address of the input did."""
        reached = self.stands_for(new)
        return np.asarray((reached == settle(self.subject.original, old)) & (reached != NOWHERE))

    def stands_for(self, new: Ints) -> Ints:
        """The old instruction that execution from each address of the output comes to first."""
        subject, starts = self.subject, self.code.listing.address
        sound = ~subject.inside_entry_patch(new)
        moved = subject.is_new(new)
        sound[moved] = find(starts, new[moved]) >= 0
        reached = settle(subject.output, new)
        sound &= ~subject.inside_entry_patch(reached)
        moved = subject.is_new(reached)
        rows = find(starts, reached[moved])
        rows[self.code.is_inner[rows]] = -1
        reached[moved] = np.where(rows >= 0, self.code.old[rows], NOWHERE)
        skips = np.flatnonzero(moved)[(rows >= 0) & (self.code.role[rows] == maps.GOT_CALL)]
        reached[skips] = settle(subject.original, reached[skips])  # A tail call is its stub.
        return np.where(sound, reached, NOWHERE)

    def can_replace(self, new: Ints, old: Ints) -> Bools:
        """As `corresponds`, for the target of an indirect branch: it keeps its endbr64."""
        marked = read_integers(self.subject.original, old, "<u4") == ENDBR64
        kept = read_integers(self.subject.output, new, "<u4") == ENDBR64
        return np.asarray(self.corresponds(new, old) & (kept | ~marked))

    def require(
        self,
        sites: Ints,
        new: Ints,
        old: Ints,
        what: str,
        indirect: bool = False,
        is_local: bool = False,
    ) -> None:
        """Only a way that `is_local` may lead into a context; `inlining` checks which."""
        sound = self.can_replace(new, old) if indirect else self.corresponds(new, old)
        if not is_local:
            sound &= self.context_at(new) == 0
        if not sound.all():
            site, found, wanted = (int(column[sound.argmin()]) for column in (sites, new, old))
            in_copy = self.subject.map.code_address <= site < self.subject.code_end
            owner = wanted if indirect and not in_copy else None
            problem = f"{what} leads to {found:#x}, which does not stand for {wanted:#x}"
            raise self.subject.error_at(site, problem, owner)


def check_flow(flow: Flow) -> None:
    for low in range(0, len(flow.code.old), ROWS_AT_ONCE):
        rows = np.arange(low, min(low + ROWS_AT_ONCE, len(flow.code.old)))
        _check_conditional_jumps(flow, rows[flow.code.role[rows] == maps.BRANCH])
        _check_calls(flow, rows[flow.code.role[rows] == maps.COPY])
        _check_fall_throughs(flow, rows)
    _check_jumps(flow)
    if flow.deferred:
        sites, new, old, (what, *_) = zip(*flow.deferred)
        flow.require(joined(sites), joined(new), joined(old), what, indirect=True)


def _check_conditional_jumps(flow: Flow, rows: Ints) -> None:
    new, old = flow.code.listing[rows], glimpse(flow.subject.original, flow.code.old[rows])
    inverted = new.condition != old.condition
    same_test = new.condition >> 1 == old.condition >> 1
    flow.subject.require(same_test, new.address, "the jump tests another condition")
    flow.require(
        new.address,
        new.target,
        np.where(inverted, old.end, old.target),
        "the branch",
        is_local=True,
    )
    onward = np.where(inverted, old.target, old.end)
    flow.require(new.address, new.end, onward, "the fall-through", is_local=True)


def _check_calls(flow: Flow, rows: Ints) -> None:
    rows = rows[
        flow.code.listing.is_branch[rows] & (flow.code.listing.kind[rows] != disassembly.JCC)
    ]
    new = flow.code.listing[rows]
    end = flow.code.old[rows] + new.size
    old_targets = end + read_integers(flow.subject.original, end - 4, "<i4")
    flow.require(new.address, new.target, old_targets, "the call")


def _check_fall_throughs(flow: Flow, rows: Ints) -> None:
    """Nothing is left to check where the next instruction is a copy of the old next one."""
    code = flow.code
    role, following = code.role[rows], np.minimum(rows + 1, len(code.old) - 1)
    old_end = code.old[rows] + code.old_size[rows]
    onward = np.isin(role, (maps.COPY, maps.GOT_CALL, maps.DISPATCH)) & (
        code.listing.kind[rows] != disassembly.EXIT
    )
    onward &= (code.old[following] != old_end) | np.isin(
        code.role[following], (maps.JUMP, maps.RESUME)
    )
    new = code.listing[rows[onward]]
    flow.require(new.address, new.end, old_end[onward], "the fall-through", is_local=True)


def _check_jumps(flow: Flow) -> None:
    """A jump is the way on from the instruction before it, or stands for its own old address."""
    code = flow.code
    rows = np.flatnonzero(code.role == maps.JUMP)
    rows = rows[~continues_previous(code, rows)]
    if flow.subject.is_instrumented:  # One after a counter ends an edge, and has its source's row.
        rows = rows[code.role[rows - 1] != maps.PADDING]
    jumps = code.listing[rows]
    flow.require(jumps.address, jumps.target, code.old[rows], "the jump", is_local=True)
    jumps = code.listing[np.flatnonzero(code.role == maps.JUMP)]
    sound = ~flow.subject.is_new(jumps.target) | (find(code.listing.address, jumps.target) >= 0)
    sound &= ~flow.subject.inside_entry_patch(jumps.target)
    flow.subject.require(sound, jumps.address, "the jump lands inside an instruction")


def continues_previous(code: NewCode, rows: Ints) -> Bools:
    """Which jumps have the old address of the instruction that runs on into them."""
    previous = np.maximum(rows - 1, 0)
    distance = code.old[rows] - code.old[previous]
    within = (distance >= 0) & (distance < code.old_size[previous])
    has_way_on = (code.role[previous] < maps.ENTER) | (code.role[previous] == maps.CASE)
    return np.asarray(within & runs_on(code, previous) & (rows > 0) & has_way_on)


def runs_on(code: NewCode, rows: Ints) -> Bools:
    """Which instructions stand for old ones and may be followed by the next."""
    kind = code.listing.kind[rows]
    return np.asarray(
        (code.role[rows] != maps.PADDING) & (kind != disassembly.EXIT) & (kind != disassembly.JMP)
    )
