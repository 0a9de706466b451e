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

MAX_DEPTH = 4
MAX_ADDED_BYTES = 8000  # To one function.
SITE_BYTES, GUARD_BYTES, SPILL_BYTES = 14, 20, 18  # What a site costs besides its callee's blocks.
SPILL_WORTH = 0.6  # Of what an inlined call saves, so much remains if the push must spill.
DOMINANT_SHARE, DOMINANT_DISCOUNT = 0.9, 10  # With that share of its calls, a copy turns cold.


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
    must_spill: bool  # The push needs a register, and only the guard of an indirect call frees one.

    def bytes_at(self, call: Call) -> int:
        return (
            self.size
            + SITE_BYTES
            + (GUARD_BYTES if call.is_guarded else SPILL_BYTES * self.must_spill)
        )

    def gain_at(self, call: Call, share: float = 1) -> float:
        """`share` is that of the caller's counts."""
        calls = share * call.calls
        worth = SPILL_WORTH if self.must_spill and not call.is_guarded else 1
        return worth * gain_of(
            calls, calls / self.entries, self.size, self.bytes_at(call) - self.size
        )


@dataclass
class Inlining:
    call: Call
    share: float  # Of the callee's counts.
    inner: "list[Inlining]" = field(default_factory=list)


@dataclass(frozen=True)
class InliningPlan:
    callees: Mapping[int, Callee] = field(default_factory=dict)
    sites: Mapping[int, list[Inlining]] = field(default_factory=dict)  # By the caller's index.
    shares: Mapping[int, float] = field(default_factory=dict)  # What remains to a callee's copy.
    added: Mapping[int, int] = field(default_factory=dict)  # Bytes, by the caller's index.

    def needed_by(self, index: int) -> set[int]:
        found, pending = set(), list(self.sites.get(index, ()))
        while pending:
            inlining = pending.pop()
            found.add(inlining.call.callee)
            pending += inlining.inner
        return found


def gain_of(calls: float, share: float, size: int, site_size: int = SITE_BYTES) -> float:
    """Calls saved for each byte added, by a site that has a `share` of its callee's entries."""
    cost = size / (DOMINANT_DISCOUNT if share >= DOMINANT_SHARE else 1)
    return calls / (cost + site_size)


def plan_inlining(
    calls: Mapping[int, list[Call]], callees: Mapping[int, Callee], least_gain: float
) -> InliningPlan:
    """`calls` has each function's hot ones. `least_gain` is in calls for each byte."""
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
            if callee is None or call.callee in path:
                continue
            inlining = Inlining(call, min(1.0, share * call.calls / callee.entries))
            if (gain := callee.gain_at(call, share)) >= least_gain:
                size = callee.bytes_at(call)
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
