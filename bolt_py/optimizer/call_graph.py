"""Which calls to inline: a choice over the whole call graph, callers first.

A site pays when its count for each byte that it adds is high enough. Inlining takes those calls
from the callee's own copy, whose sites then count for less. So functions are visited in the order
of the graph, with each of its cycles as one step.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import networkx as nx

from bolt_py.ir.reasons import Pin, Reason

MAX_DEPTH = 4
BULK_SHARE, MAX_RAISE = 0.8, 12  # Of the calls that could go; and of the least gain for that.
MAX_ADDED_BYTES = 8000  # To one function.
SITE_BYTES, GUARD_BYTES = 14, 20  # What a site costs besides its callee's blocks.
DOMINANT_SHARE, DOMINANT_DISCOUNT = (
    0.9,
    10,
)  # With that share of its calls, a callee's copy turns cold.


class Call(NamedTuple):
    site: int
    callee: int  # A function's index.
    calls: int
    is_guarded: bool  # The call is indirect, and this is its usual target.


class Callee(NamedTuple):
    """What inlining a function would take."""

    blocks: list[int]
    size: int
    entries: int
    register: int | None  # Free at its entry.
    needs_guard: bool  # It has none, and only the guard of an indirect call frees one.


@dataclass
class Inlining:
    call: Call
    share: float  # Of the callee's counts.
    inner: "list[Inlining]" = field(default_factory=list)


@dataclass(frozen=True)
class InliningPlan:
    callees: Mapping[int, Callee] = field(default_factory=dict)
    sites: Mapping[int, list[Inlining]] = field(default_factory=dict)  # By the caller's index.
    shares: Mapping[int, float] = field(
        default_factory=dict
    )  # What remains to a callee's own copy.
    added: Mapping[int, int] = field(default_factory=dict)  # Bytes, by the caller's index.

    def pin_unworthy(self, index: int) -> Pin:
        """For a function whose own copy is not worth its bytes."""
        return Pin(Reason.INLINED if self.shares.get(index, 1) < 0.5 else Reason.NEGLIGIBLE)

    def needed_by(self, index: int) -> set[int]:
        found, pending = set(), list(self.sites.get(index, ()))
        while pending:
            inlining = pending.pop()
            found.add(inlining.call.callee)
            pending += inlining.inner
        return found


def gain_of(calls: float, share: float, size: int, is_guarded: bool) -> float:
    """Calls saved for each byte added, by a site that has a `share` of its callee's entries."""
    cost = size / (DOMINANT_DISCOUNT if share >= DOMINANT_SHARE else 1)
    return calls / (cost + SITE_BYTES + GUARD_BYTES * is_guarded)


def plan_inlining(
    calls: Mapping[int, list[Call]], callees: Mapping[int, Callee], least_gain: float
) -> InliningPlan:
    """`calls` has each function's hot ones. `least_gain` is in calls for each byte."""
    least_gain = least_gain and max(least_gain, _gain_of_the_bulk(calls, callees, least_gain))
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(calls)
    graph.add_edges_from(
        (caller, c.callee) for caller, own in calls.items() for c in own if c.callee in callees
    )
    cycles = nx.condensation(graph)
    sites, added, taken = {}, {}, defaultdict[int, float](float)
    for cycle in nx.topological_sort(cycles):
        for caller in sorted(cycles.nodes[cycle]["members"]):
            if caller in calls:
                share = max(0.0, 1 - taken[caller])
                sites[caller], added[caller] = _choose(
                    caller, share, calls, callees, least_gain, taken
                )
    return InliningPlan(
        callees, sites, {i: max(0.0, 1 - share) for i, share in taken.items()}, added
    )


def _gain_of_the_bulk(
    calls: Mapping[int, list[Call]], callees: Mapping[int, Callee], least_gain: float
) -> float:
    """Where a few sites make most calls, the others only crowd a cache that held the program."""
    gains = [
        (gain_of(call.calls, call.calls / callee.entries, callee.size, call.is_guarded), call.calls)
        for own in calls.values()
        for call in own
        if (callee := callees.get(call.callee))
    ]
    rest = (1 - BULK_SHARE) * sum(number for _, number in gains)
    for gain, number in sorted(gains):
        if (rest := rest - number) < 0:
            return min(gain, MAX_RAISE * least_gain)
    return 0


def _choose(
    root: int,
    share: float,
    calls: Mapping[int, list[Call]],
    callees: Mapping[int, Callee],
    least_gain: float,
    taken: dict[int, float],
) -> tuple[list[Inlining], int]:
    """The best sites first, while there is room. Adds to the shares in `taken`."""
    chosen: list[Inlining] = []
    offers: list[tuple[float, int, int, Inlining, list[Inlining], tuple[int, ...]]] = []
    numbers, added = count(), 0

    def offer(path: tuple[int, ...], share: float, into: list[Inlining]) -> None:
        for call in calls.get(path[-1], ()):
            callee = callees.get(call.callee)
            if callee is None or call.callee in path or callee.needs_guard > call.is_guarded:
                continue
            inlining = Inlining(call, min(1.0, share * call.calls / callee.entries))
            gain = gain_of(share * call.calls, inlining.share, callee.size, call.is_guarded)
            if gain >= least_gain:
                size = callee.size + SITE_BYTES + GUARD_BYTES * call.is_guarded
                heappush(offers, (-gain, next(numbers), size, inlining, into, (*path, call.callee)))

    offer((root,), share, chosen)
    while offers:
        _, _, size, inlining, into, path = heappop(offers)
        if added + size <= MAX_ADDED_BYTES:
            added += size
            into.append(inlining)
            taken[inlining.call.callee] += inlining.share
            if len(path) <= MAX_DEPTH:
                offer(path, inlining.share, inlining.inner)
    return chosen, added
