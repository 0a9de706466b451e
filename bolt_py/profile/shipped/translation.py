"""From a recording of an optimized file to the one that its input would have given.

Jumps are not translated, since layout adds and removes them. Instead, wherever execution leaves
a piece, two places are found: where the same instruction leads in the input, and the *goal*, which
is the next instruction that the output really runs. Only jumps and no-ops lie between the two, and
those of the input are followed and counted. For example:

    input                      output           if `jne` is taken
    a: je c                    a': jne d'       a falls through to b,
    b: jmp d                   c': ...          and b jumps to d
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Ints, distinct, find
from bolt_py.elf import address_map as maps
from bolt_py.elf.binary import Binary
from bolt_py.origin.instructions import decode_at
from bolt_py.origin.new_code import NewCode
from bolt_py.profile.model import EXTERNAL, NO_SOURCE, Recording, no_rows, sum_rows

MAX_JUMPS = 32  # In a row.
DIRECT = (x86.CALL, x86.JCC, x86.JMP)


class Exits(NamedTuple):
    """Ways out of an instruction of the output, as parallel arrays."""

    piece: Ints  # -1 outside the new code.
    source: Ints  # The instruction's old address.
    onward: Ints  # Where the output goes on.
    counts: Ints  # Rows of count and mispredicted.

    def where(self, chosen: Bools) -> "Exits":
        return Exits(*(column[chosen] for column in self))


def translate_recording(recording: Recording, code: NewCode, original: Binary) -> Recording:
    ips = recording.ips.copy()
    ips[:, 0] = code.old_addresses(ips[:, 0])
    replay = _Replay(code, original)
    replay.add_traces(recording.traces)
    replay.add_branches(recording.branches)
    return replace(
        recording,
        branches=replay.branches(),
        traces=replay.traces(),
        ips=sum_rows([ips], 1),
    )


def original_branches(code: NewCode, original: Binary, branches: Ints, pieces: Ints) -> Ints:
    """The branches that the input takes in place of each of `branches` (rows of source and target)
    and then of each run through the end of one of `pieces`.

    Returns rows of the index of what it stands for, source and target, in the order of execution.
    """
    indices = np.arange(len(branches) + len(pieces))
    as_counts = np.column_stack([indices, np.zeros_like(indices)])  # Which the replay passes on.
    replay = _Replay(code, original)
    replay.add_branches(np.column_stack([branches, as_counts[: len(branches)]]))
    ends = Exits(pieces, code.olds[pieces], code.ends[pieces], as_counts[len(branches) :])
    replay.leave_pieces(ends)
    rows = np.concatenate(replay.taken)[:, [2, 0, 1]]
    return rows[np.argsort(rows[:, 0], kind="stable")]


class _Replay:
    """Collects what the input would have executed."""

    def __init__(self, code: NewCode, original: Binary) -> None:
        self._code = code
        self._original = original
        self.taken = [no_rows(4)]
        self._arrivals = [no_rows(3)]  # Target, source and count of branches that begin a trace.
        self._runs = [no_rows(3)]  # From one address straight on to another, and the count.
        self._old_traces = no_rows(4)

    def add_traces(self, traces: Ints) -> None:
        code, (_, starts, ends, counts) = self._code, traces.T
        first, last = code.piece_at(starts), code.piece_at(ends)
        jumps_before = np.append(0, np.cumsum(code.kinds == maps.JUMP))
        fits = (first >= 0) & (last >= 0) & (starts <= ends)
        fits &= jumps_before[first] == jumps_before[last]
        self._keep_traces(traces[~fits])
        starts, ends, counts, first, last = (x[fits] for x in (starts, ends, counts, first, last))
        changes = np.zeros(len(code.kinds), np.int64)
        np.add.at(changes, first, counts)
        np.subtract.at(changes, last, counts)
        passes = np.cumsum(changes)  # How often each piece is left through its end.
        left = np.flatnonzero(passes)
        # Each piece that is left counts as a whole, less the part before the start of a trace.
        for pieces, bounds, weights in (
            (left, code.ends[left], passes[left]),
            (last, ends, counts),
            (first, starts, -counts),
        ):
            is_copy = code.kinds[pieces] == maps.COPY
            olds, lengths = code.olds[pieces], bounds - code.starts[pieces]
            self._runs.append(np.column_stack([olds, olds + lengths, weights])[is_copy])
        counted = np.column_stack([passes[left], np.zeros_like(left)])
        self.leave_pieces(Exits(left, code.olds[left], code.ends[left], counted))

    def _keep_traces(self, traces: Ints) -> None:
        """Those of old code stay. One that cannot have happened is made to run backwards."""
        code, kept = self._code, traces.copy()
        for column in range(3):
            kept[:, column] = code.old_addresses(traces[:, column])
        source = code.piece_at(traces[:, 0])
        kept[(source >= 0) & (code.kinds[source] == maps.JUMP), 0] = NO_SOURCE
        is_wrong = code.holds(traces[:, 1:3]).any(axis=1) & (kept[:, 1:3] != EXTERNAL).all(axis=1)
        kept[is_wrong, 1] = kept[is_wrong, 2] + 1
        self._old_traces = kept

    def leave_pieces(self, exits: Exits) -> None:
        code, kinds = self._code, self._code.kinds[exits.piece]
        copies = exits.where(kinds == maps.COPY)
        self._follow(copies.source + code.sizes[copies.piece], copies)
        loads = exits.where(kinds == maps.DISPATCH)
        self._run_on(loads, decode_at(self._original, loads.source).end)
        self._leave_branches(exits.where(kinds == maps.BRANCH), is_taken=False)
        self._leave_tests(exits.where(kinds == maps.CASE))
        calls = exits.where(kinds == maps.ENTER)
        call = decode_at(self._original, calls.source)
        self._branch(calls, np.where(call.kind == x86.CALL, call.target, self._goals(calls)[0]))
        returns = exits.where((kinds == maps.RETURN) & (code.map.contexts[exits.piece] > 0))
        sites = code.map.inlined[code.map.contexts[returns.piece] - 1, 1]
        self._branch(returns, decode_at(self._original, sites).end)

    def add_branches(self, branches: Ints) -> None:
        code, sources = self._code, branches[:, 0]
        pieces = code.piece_at(sources)
        exits = Exits(pieces, code.old_addresses(sources), branches[:, 1], branches[:, 2:])
        kinds = np.where(pieces >= 0, code.kinds[pieces], maps.COPY)
        is_entry_jump = find(distinct(code.entry_jumps[1]), sources) >= 0
        self._follow(sources[is_entry_jump], exits.where(is_entry_jump))
        self._leave_branches(exits.where(kinds == maps.BRANCH), is_taken=True)
        self._leave_tests(exits.where(kinds == maps.CASE))
        is_kept = np.isin(kinds, (maps.COPY, maps.GOT_CALL, maps.DISPATCH)) & ~is_entry_jump
        exits, is_through_got = exits.where(is_kept), kinds[is_kept] == maps.GOT_CALL
        old = decode_at(self._original, exits.source)
        direct = np.isin(old.kind, DIRECT) & ((exits.onward != EXTERNAL) | is_through_got)
        self._branch(exits.where(direct), old.target[direct])
        stubs = exits.where(is_through_got)._replace(source=old.target[is_through_got])
        self._branch(stubs, code.old_targets(stubs.onward))
        exits, is_return = exits.where(~direct), old.kind[~direct] == x86.RET
        is_return |= (exits.source == EXTERNAL) & code.follows_call(exits.onward)
        returned = code.old_return_addresses(exits.onward, self._original)
        self._branch(exits, np.where(is_return, returned, code.old_targets(exits.onward)))

    def _leave_branches(self, exits: Exits, is_taken: bool) -> None:
        old = decode_at(self._original, exits.source)
        new = decode_at(self._code.output, self._code.starts[exits.piece])
        was_taken = (old.condition == new.condition) == is_taken
        self._branch(exits.where(was_taken), old.target[was_taken])
        self._run_on(exits.where(~was_taken), old.end[~was_taken])

    def _leave_tests(self, exits: Exits) -> None:
        """A test that hits stands for the indirect jump. One that misses goes on to it."""
        goals = self._goals(exits)[0]
        self._branch(exits.where(goals != exits.source), goals[goals != exits.source])

    def _branch(self, exits: Exits, targets: Ints) -> None:
        self._note_branches(exits.source, targets, exits, *self._goals(exits))
        self._follow(targets, exits)

    def _run_on(self, exits: Exits, ends: Ints) -> None:
        self._runs.append(np.column_stack([exits.source, ends, exits.counts[:, 0]]))
        self._follow(ends, exits)

    def _follow(self, places: Ints, exits: Exits) -> None:
        """Count the input's jumps and no-ops from `places` up to the goals of the exits."""
        goals, is_old = self._goals(exits)
        exits = exits._replace(counts=exits.counts * (1, 0))
        for _ in range(MAX_JUMPS):
            on = (places != goals) & (places != EXTERNAL)
            old = decode_at(self._original, places[on])
            is_passed = np.isin(old.kind, (x86.JMP, x86.NOP))
            on[on] = is_passed
            if not on.any():
                break
            places, exits, goals, is_old = places[on], exits.where(on), goals[on], is_old[on]
            jumps = old.kind[is_passed] == x86.JMP
            onward = np.where(jumps, old.target[is_passed], old.end[is_passed])
            self._runs.append(np.column_stack([places, onward, exits.counts[:, 0]])[~jumps])
            self._note_branches(
                places[jumps], onward[jumps], exits.where(jumps), goals[jumps], is_old[jumps]
            )
            places = onward

    def _note_branches(
        self, sources: Ints, targets: Ints, exits: Exits, goals: Ints, is_old: Bools
    ) -> None:
        self.taken.append(np.column_stack([sources, targets, exits.counts]))
        has_trace = (targets == EXTERNAL) | (is_old & (targets == goals))
        self._arrivals.append(np.column_stack([targets, sources, exits.counts[:, 0]])[~has_trace])

    def _goals(self, exits: Exits) -> tuple[Ints, Bools]:
        """The old address of the next instruction that matters, and whether it runs there."""
        code, places = self._code, exits.onward.copy()
        for _ in range(MAX_JUMPS):
            pieces = code.piece_at(places)
            kinds = np.where(pieces >= 0, code.kinds[pieces], maps.COPY)
            jumps, idle = kinds == maps.JUMP, np.isin(kinds, (maps.PADDING, maps.RESUME))
            if not (jumps | idle).any():
                break
            places[idle] = code.ends[pieces[idle]]
            places[jumps] = decode_at(code.output, places[jumps]).target
        return code.old_addresses(places), ~code.holds(places)

    def branches(self) -> Ints:
        return sum_rows(self.taken, 2)

    def traces(self) -> Ints:
        """The runs, joined into traces that begin where branches arrive.

        Which start goes with which end does not matter: each address is passed equally often.
        """
        runs, arrivals = np.concatenate(self._runs), sum_rows(self._arrivals, 2)
        places = distinct(runs[:, 0], runs[:, 1], arrivals[:, 0])
        ending = np.zeros(len(places), np.int64)
        for addresses, counts in (
            (arrivals[:, 0], arrivals[:, 2]),
            (runs[:, 1], runs[:, 2]),
            (runs[:, 0], -runs[:, 2]),
        ):
            np.add.at(ending, np.searchsorted(places, addresses), counts)
        unexplained = np.column_stack([places, np.full_like(places, NO_SOURCE), -ending])
        starts = sum_rows([arrivals, unexplained[ending < 0]], 2)
        begun, ended = np.cumsum(starts[:, 2]), np.cumsum(ending[ending > 0])
        marks = distinct(begun, ended)
        start, end = starts[np.searchsorted(begun, marks)], np.searchsorted(ended, marks)
        columns = start[:, 1], start[:, 0], places[ending > 0][end], np.diff(marks, prepend=0)
        return sum_rows([np.column_stack(columns), self._old_traces], 3)
