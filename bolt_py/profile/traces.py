"""From a recording's branches and straight-line traces to the edges that fdata lists."""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, distinct, find_range, windows
from bolt_py.elf.binary import within
from bolt_py.ir.function import Function
from bolt_py.ir.reasons import Doubt
from bolt_py.lift.cfg import lift_functions
from bolt_py.lift.program import Program
from bolt_py.lift.regions import FILLER
from bolt_py.profile.addresses import AddressProfile
from bolt_py.profile.model import EXTERNAL, NO_SOURCE, Recording, sum_rows
from bolt_py.workers import Workers

RETURNS = (0xC3, 0xC2)
PREFIXED_RETURNS = (0xC3F3, 0xC3F2)  # rep ret and bnd ret, read as 16-bit numbers.


@dataclass(frozen=True)
class Aggregation:
    profile: AddressProfile
    traces: int = 0
    mismatching: int = 0
    out_of_range: int = 0
    # Why the traces of some functions could not be followed.
    doubts: dict[str, str] = field(default_factory=dict)


def aggregate_recording(program: Program, recording: Recording, workers: Workers) -> Aggregation:
    regions, locate = program.regions, partial(_locate, program)
    rows = recording.branches[:, [0, 2]] if recording.has_branches else recording.ips
    inside = locate(rows[:, 0]) >= 0
    undescribed = int(rows[~inside & within(program.binary.code_areas, rows[:, 0]), 1].sum())
    if not recording.has_branches:
        profile = AddressProfile(
            samples=rows[inside], events=recording.events, undescribed=undescribed
        )
        return Aggregation(profile, out_of_range=int(recording.ips[~inside, 1].sum()))
    traces, counts = recording.traces, recording.traces[:, 3]
    first, last = locate(traces[:, 1]), locate(traces[:, 2])
    outside = (first < 0) | (last < 0)
    wrong = ~outside & ((first != last) | (traces[:, 1] > traces[:, 2]))
    is_stub = np.array([region.is_stub for region in regions.all])
    wanted = ~outside & ~wrong & ~is_stub[first]
    groups: dict[int, list[list[int]]] = defaultdict(list)
    for owner, row in zip(program.parents[first[wanted]].tolist(), traces[wanted].tolist()):
        groups[owner].append(row)
    owners = sorted(groups)
    follow = partial(_follow_batch, program, groups)
    tables, mismatching, doubts = [_without_returns(program, recording.branches)], 0, {}
    sizes = [program.size_of(owner) for owner in owners]
    for rows, missed, reasons in workers.map("Following traces", follow, owners, sizes):
        tables.append(rows)
        mismatching += missed
        doubts.update(reasons)
    return Aggregation(
        AddressProfile(branches=sum_rows(tables, 2), undescribed=undescribed),
        int(counts.sum()),
        mismatching + int(counts[wrong].sum()),
        int(counts[outside].sum()),
        doubts,
    )


def _locate(program: Program, addresses: Ints) -> Ints:
    """The region of each address, or -1. Filler belongs to the region before it; code does not."""
    regions = program.regions
    found = find_range(regions.starts, regions.padded_ends, addresses)
    beyond = (found >= 0) & (addresses >= regions.ends[found])
    gaps = distinct(found[beyond])
    bounds = zip(regions.ends[gaps].tolist(), regions.padded_ends[gaps].tolist())
    is_code = [not FILLER.fullmatch(program.binary.read(low, high - low)) for low, high in bounds]
    found[beyond & np.isin(found, gaps[np.array(is_code, bool)])] = -1
    return found


def _without_returns(program: Program, branches: Ints) -> Ints:
    data = program.binary.data
    offsets = program.binary.offsets_of(branches[:, 0])
    pairs = windows(data, "<u2")[np.clip(offsets, 0, len(data) - 2)]
    returns = (offsets >= 0) & (np.isin(pairs & 0xFF, RETURNS) | np.isin(pairs, PREFIXED_RETURNS))
    rows = branches[~returns].copy()
    for column in (0, 1):
        rows[_locate(program, rows[:, column]) < 0, column] = EXTERNAL
    return np.asarray(rows[(rows[:, :2] != EXTERNAL).any(axis=1)])


def _follow_batch(
    program: Program, groups: dict[int, list[list[int]]], batch: list[int]
) -> tuple[Ints, int, dict[str, str]]:
    rows: list[int] = []
    mismatching, doubts = 0, {}
    for owner, function in lift_functions(program, batch):
        if isinstance(function, Doubt):
            mismatching += sum(trace[3] for trace in groups[owner])
            doubts[program.regions.all[owner].name] = str(function)
        else:
            mismatching += _follow(program, function, groups[owner], rows)
    return np.array(rows, np.int64).reshape(-1, 4), mismatching, doubts


def _follow(program: Program, function: Function, traces: list[list[int]], rows: list[int]) -> int:
    """Add a row for each block boundary that traces cross. Returns the count that did not fit."""
    blocks = sorted(function.blocks, key=lambda block: block.start)
    starts = [block.start for block in blocks]
    barriers = [0, *accumulate(not block.falls_through for block in blocks)]
    changes, mismatching = [0] * len(blocks), 0
    for source, start, end, count in traces:
        first, last = bisect_right(starts, start) - 1, bisect_right(starts, end) - 1
        if barriers[first] != barriers[last] or end >= blocks[last].end:
            mismatching += count
            continue
        if start == starts[first] and first and source != NO_SOURCE:
            previous, region = blocks[first - 1], program.regions.at(start)
            returned = region and start != region.start and not region.start <= source < region.end
            after_call = function.kinds[previous.end_index - 1] in (x86.CALL, x86.INDIRECT_CALL)
            if returned and after_call and not _is_jump(function, source):
                first -= 1
        changes[first] += count
        changes[last] -= count
    arrivals = Counter(target for _, target in function.edges())
    for block, count in zip(blocks, accumulate(changes)):
        if not count:
            continue
        # To LLVM, a conditional jump and the jump after it end one block together.
        number = function.block_at[block.end]
        following = function.blocks[number]
        paired = block.exit == x86.JCC and following.exit == x86.JMP and following.last == block.end
        if not (paired and arrivals[number] == 1 and function.contains(block.target)):
            rows += (block.last, block.end, count, 0)
    return mismatching


def _is_jump(function: Function, address: int) -> bool:
    """A cold part that jumps back to the instruction after a call has not returned there."""
    position = function.positions.get(address)
    return position is not None and function.kinds[position] != x86.RET
