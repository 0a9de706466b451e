"""The figures of an optimization, from the outcomes of its functions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from bolt_py.arrays import Ints, joined
from bolt_py.elf.constants import PAGE_SIZE
from bolt_py.emit.linker import Placement
from bolt_py.ir.body import CACHE_LINE
from bolt_py.lift.program import Program
from bolt_py.optimizer.functions import Outcome
from bolt_py.results import BranchStatistics, Footprint, FunctionResult

COVERED = 0.99


@dataclass(frozen=True)
class Heat:
    """The executed blocks of the moved functions."""

    old_addresses: Ints
    new_addresses: Ints
    sizes: Ints
    counts: Ints


def gather_heat(program: Program, outcomes: list[Outcome], placement: Placement) -> Heat:
    olds, offsets, sizes, counts = joined([o.executed for o in outcomes]).reshape(-1, 4).T
    entries = placement.copies(program.regions.starts[[outcome.index for outcome in outcomes]])
    news = offsets + np.repeat(entries, [len(outcome.executed) // 4 for outcome in outcomes])
    return Heat(olds, news, sizes, counts)


def heat_by_unit(
    addresses: Ints, heat: Heat, unit: int
) -> tuple[Ints, np.typing.NDArray[np.float64]]:
    """The address of each touched unit, such as a cache line, and the bytes executed in it."""
    firsts, ends = addresses // unit, addresses + heat.sizes
    spans = (ends - 1) // unit - firsts + 1
    block = np.repeat(np.arange(len(spans)), spans)
    starts = (firsts[block] + np.arange(len(block)) - (np.cumsum(spans) - spans)[block]) * unit
    overlap = np.minimum(ends[block], starts + unit) - np.maximum(addresses[block], starts)
    units, inverse = np.unique(starts, return_inverse=True)
    return units, np.bincount(inverse, overlap * heat.counts[block].astype(float)).astype(float)


def measure_footprint(addresses: Ints, heat: Heat) -> Footprint:
    def needed(unit: int) -> int:
        reached = np.cumsum(np.sort(heat_by_unit(addresses, heat, unit)[1])[::-1])
        return int(np.searchsorted(reached, COVERED * reached[-1])) + 1 if len(reached) else 0

    return Footprint(cache_lines=needed(CACHE_LINE), pages=needed(PAGE_SIZE))


def sum_branches(tallies: Iterable[Counter[str]]) -> BranchStatistics:
    total: Counter[str] = Counter()
    for tally in tallies:
        total.update(tally)
    total["instructions"] += total["conditional"] + total["unconditional"]
    return BranchStatistics(**{field.name: total[field.name] for field in fields(BranchStatistics)})


def describe_function(program: Program, index: int, **details: Any) -> FunctionResult:
    region = program.regions.all[index]
    size = program.size_of(index)
    return FunctionResult(name=region.name, address=region.start, size=size, **details)


def list_functions(
    program: Program, outcomes: list[Outcome], placement: Placement, shares: dict[int, float]
) -> tuple[FunctionResult, ...]:
    functions = []
    for outcome in outcomes:
        start = program.regions.all[outcome.index].start
        function = describe_function(
            program,
            outcome.index,
            share=shares[outcome.index],
            moved_bytes=sum(len(fragment.code) for fragment in outcome.fragments),
            new_address=None if outcome.pin else placement.copies.of(start),
            reason=str(outcome.pin or ""),
            graph=outcome.graph,
        )
        functions.append(function)
    return tuple(sorted(functions, key=lambda function: (-function.share, function.address)))
