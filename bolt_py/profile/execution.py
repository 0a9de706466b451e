"""What ran, as straight-line ranges and branches: the form in which compilers want it."""

from functools import partial

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.ir.reasons import Doubt
from bolt_py.lift.cfg import lift_functions
from bolt_py.lift.program import Program
from bolt_py.profile.addresses import AddressProfile
from bolt_py.profile.counts import Records, group_records
from bolt_py.profile.inference.samples import count_function
from bolt_py.profile.model import Recording, no_rows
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
    ranges, calls = (np.concatenate([no_rows(3), *(part[i] for part in found)]) for i in (0, 1))
    return ranges, calls if profile.is_sampled else profile.branches[:, :3]


def _count_batch(program: Program, records: Records, batch: list[int]) -> tuple[Ints, Ints]:
    ranges, calls = [], []
    for _, function in lift_functions(program, batch):
        if isinstance(function, Doubt):
            continue
        try:
            counts = count_function(program, function, records)
        except Doubt:
            continue
        ranges += [(b.start, b.last, n) for b, n in zip(function.blocks, counts.blocks) if n]
        calls += counts.calls
    return np.array(ranges, np.int64).reshape(-1, 3), np.array(calls, np.int64).reshape(-1, 3)
