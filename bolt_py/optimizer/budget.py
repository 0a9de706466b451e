"""What is worth its bytes. Functions are ranked by their counts for each byte of their size."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from bolt_py.elf.stripping import stripped_size
from bolt_py.emit.file_plan import fixed_growth
from bolt_py.errors import UnsupportedError
from bolt_py.lift.program import Program
from bolt_py.lift.selection import Selection
from bolt_py.optimizer.call_graph import InliningPlan
from bolt_py.optimizer.policy import Policy
from bolt_py.profile.counts import Records

MAX_GROWTH = 0.15  # Of the stripped file, unless the user sets a bound.
SAMPLED_GROWTH = 0.3  # The same where all functions are copied whole, as from timer samples.
BYTES_PER_SAMPLE = 200  # A thinner recording says too little about the code that it would move.
FREE_GROWTH = 1 << 19  # Below this, size is no reason to leave anything.
WHOLE_BYTES = 1 << 18  # The densest functions get their unrun blocks too, up to so many bytes.
WHOLE_SHARE = 0.04  # Of the room, it goes to them even where it is short.
NEGLIGIBLE_SHARE = 1e-3  # Beyond those, the thinnest up to this share of counts are not lifted.
BYTES_PER_RECORD = 12  # What the code of one counted edge comes to, with its share of the tables.
BYTES_PER_FUNCTION = 60
MIN_LIFTED = 16  # Some of the densest may turn out not to be movable.
SURPLUS = 1.15  # So much more than fits is copied, since the estimate is rough.
STRANDED_BLOCKS = 8  # A block that stays behind takes about so many with it.


@dataclass(frozen=True)
class Allotment:
    size: int  # Of the stripped input.
    limit: int  # On its growth, in bytes.
    is_strict: bool  # The user set it.
    room: int  # What that leaves for copies.
    order: list[int]  # The functions to copy, densest first.
    whole: set[int]
    least_count: float = 0  # A block that ran less often stays behind.
    negligible: frozenset[int] = frozenset()  # These would stay however much room there were.


def allot_room(
    program: Program, records: Records, selection: Selection, inlining: InliningPlan, policy: Policy
) -> Allotment:
    size, fixed = stripped_size(program.binary), fixed_growth(program)
    bound = policy.options.max_growth
    sampled = min(size * SAMPLED_GROWTH, fixed + BYTES_PER_SAMPLE * sum(records.weights.values()))
    usual = max(FREE_GROWTH + fixed, size * MAX_GROWTH if policy.trusts_zero else sampled)
    limit = int(usual if bound is None else size * bound / 100)
    room, is_strict = limit - fixed, bound is not None
    traffic = {
        index: count * inlining.shares.get(index, 1)
        for index, count in records.traffic.items()
        if not program.regions.all[index].pin and not selection.pin_of(index)
    }
    sizes = {index: program.size_of(index) for index in traffic}
    by_size = sorted(sizes, key=lambda index: -traffic[index] / sizes[index])
    if not policy.trusts_zero:  # Nothing is known to be cold, so each function is copied whole.
        return Allotment(size, limit, is_strict, room, by_size, set(by_size))
    least = _find_least_count(records, inlining, room)
    costs = _estimate_costs(records, inlining, sizes, least)
    spare = min(WHOLE_BYTES, max(WHOLE_SHARE * room, room - sum(costs.values())))
    whole = set()
    for index in by_size:
        if spare <= 0:
            break
        whole.add(index)
        spare -= max(sizes[index] / 2, sizes[index] - costs[index])
    negligible = _find_negligible(traffic, by_size[max(1, len(whole)) :])
    order = sorted(costs.keys() - negligible, key=lambda i: (-traffic[i] / costs[i], i))
    total = sum(costs[index] for index in order)
    while len(order) > MIN_LIFTED and total > SURPLUS * room:
        total -= costs[order.pop()]
    return Allotment(size, limit, is_strict, room, order, whole, least, negligible)


def _find_negligible(traffic: dict[int, float], by_size: list[int]) -> frozenset[int]:
    """The last of these, which are the thinnest. Lifting takes time by a function's whole size."""
    allowance = NEGLIGIBLE_SHARE * sum(traffic.values())
    totals = accumulate(traffic[index] for index in reversed(by_size))
    return frozenset(i for i, total in zip(reversed(by_size), totals) if total <= allowance)


def _find_least_count(records: Records, inlining: InliningPlan, room: int) -> float:
    """The last edge that fits ran so often. A block below that by its share of the loss stays."""
    fitting = max(0, room - sum(inlining.added.values())) // BYTES_PER_RECORD
    counts = np.sort(records.rows[:, 2])[::-1]
    return float(counts[fitting]) / STRANDED_BLOCKS if fitting < len(counts) else 0


def _estimate_costs(
    records: Records, inlining: InliningPlan, sizes: dict[int, int], least: float
) -> dict[int, int]:
    kept = np.append(0, np.cumsum(records.rows[:, 2] >= least)).tolist()
    return {
        index: BYTES_PER_FUNCTION
        + min(BYTES_PER_RECORD * (kept[end] - kept[first]), 3 * sizes[index] // 2)
        + inlining.added.get(index, 0)
        for index, (first, end) in records.spans.items()
        if index in sizes
    }


def find_excess(allotment: Allotment, costs: Mapping[int, int], over: int) -> list[int]:
    """The thinnest functions, whose copies come to `over` bytes. One copy always remains."""
    excess = []
    for index in reversed([index for index in allotment.order if index in costs][1:]):
        if over <= 0:
            break
        excess.append(index)
        over -= costs[index]
    return excess


def refuse_bound(program: Program, allotment: Allotment, growth: int) -> UnsupportedError:
    least = -(-1000 * growth // allotment.size) / 10
    return UnsupportedError(
        f"{program.binary.path}: -max-growth cannot be met: the least possible is {least:g}%"
    )
