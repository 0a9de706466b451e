"""What ran, as straight-line ranges and branches: the form in which compilers want it."""

from functools import partial

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, find
from bolt_py.ir.body import Counts
from bolt_py.ir.function import Function
from bolt_py.ir.reasons import Doubt
from bolt_py.lift.cfg import lift_functions
from bolt_py.lift.program import Program
from bolt_py.profile.addresses import AddressProfile
from bolt_py.profile.counts import Records, group_records
from bolt_py.profile.inference.samples import count_function
from bolt_py.profile.model import EXTERNAL, Recording, no_rows
from bolt_py.workers import Workers


def recorded_execution(recording: Recording) -> tuple[Ints, Ints]:
    """Rows of first instruction, last instruction and count; and of from, to and count."""
    traces = recording.traces[:, 1:]
    return traces[(traces[:, 0] >= 0) & (traces[:, 0] <= traces[:, 1])], recording.branches[:, :3]


def counted_execution(
    program: Program, profile: AddressProfile, workers: Workers
) -> tuple[Ints, Ints]:
    """The same for a profile without traces: each block is a range."""
    records = group_records(program, profile)
    owners = list(records.spans)
    work = partial(_count_batch, program, records)
    found = list(workers.map("Counting blocks", work, owners, [*map(program.size_of, owners)]))
    ranges, calls, entries = (
        np.concatenate([no_rows(3), *(part[i] for part in found)]) for i in range(3)
    )
    if not profile.is_sampled:
        return ranges, profile.branches[:, :3]
    # Samples show no call through a pointer and no tail call, and GCC scales a function's counts
    # by its calls. So the entries that no known call explains come from outside.
    entries = entries[entries[:, 1].argsort()]
    callees = find(entries[:, 1], calls[:, 1])
    np.subtract.at(entries[:, 2], callees[callees >= 0], calls[callees >= 0, 2])
    return ranges, np.concatenate([calls, entries[entries[:, 2] > 0]])


def _count_batch(program: Program, records: Records, batch: list[int]) -> list[Ints]:
    ranges, calls, entries = [], [], []
    for _, function in lift_functions(program, batch):
        if isinstance(function, Doubt):
            continue
        try:
            counts = count_function(program, function, records)
        except Doubt:
            continue
        ranges += [(b.start, b.last, n) for b, n in zip(function.blocks, counts.blocks) if n]
        calls += counts.calls
        if records.are_samples:
            entries.append((EXTERNAL, function.blocks[0].start, _times_entered(function, counts)))
    return [np.array(rows, np.int64).reshape(-1, 3) for rows in (ranges, calls, entries)]


def _times_entered(function: Function, counts: Counts) -> int:
    """Estimates need not agree, so this takes the largest. A function with samples was entered."""
    start = function.blocks[0].start
    loops = sum(count for (_, target), count in counts.edges.items() if target == start)
    returns = sum(n for block, n in zip(function.blocks, counts.blocks) if block.exit == x86.RET)
    return max(counts.blocks[0] - loops, returns, 1)
