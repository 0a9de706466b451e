"""Counts for each function in each calling context, by llvm-profgen's rules.

A context of calls by address becomes one of places in the source, in which an inlined call is a
frame like any other.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from bolt_py.arrays import Ints, ints
from bolt_py.dwarf.samples.lines import LineMap
from bolt_py.dwarf.samples.model import (
    Location,
    Place,
    Samples,
    executions_in_contexts,
    hottest_counts,
)
from bolt_py.dwarf.samples.probes import Body, Probe, ProbeMap
from bolt_py.dwarf.samples.tail_calls import TailCalls
from bolt_py.profile.contexts.tree import ROOT, ContextTree
from bolt_py.profile.contexts.unwinder import ContextCounts
from bolt_py.profile.model import sum_rows

HOT_SHARE = 990_000  # In millionths: the counts that make up this much of all are hot.

Instance = tuple[int, str]  # A context of places, and the function that runs in it.


class ContextProfiles:
    def __init__(self) -> None:
        self.instances: dict[Instance, Samples] = defaultdict(Samples)
        self._tree = ContextTree()
        self._sites: dict[Place, int] = {}
        self._places: list[Place] = [("", (0, 0))]  # By site.

    def enter(self, context: int, places: Sequence[Place]) -> int:
        for place in places:
            if place not in self._sites:
                self._sites[place] = len(self._places)
                self._places.append(place)
            context = self._tree.enter(context, self._sites[place])
        return context

    def inside(self, context: int, callers: Sequence[Place], function: str) -> Instance:
        """The instance of a function that was inlined through `callers`, which may be none."""
        instance = self.enter(context, callers), function
        self.instances[instance].was_inlined |= bool(callers)
        return instance

    def places(self, context: int) -> list[Place]:
        return [self._places[self._tree.sites[node]] for node in reversed(self._tree.path(context))]

    def count_call_of(self, instance: Instance, count: int) -> Instance:
        """Add a call that no branch shows to the instance's caller, and return that."""
        context, callee = instance
        function, location = self._places[self._tree.sites[context]]
        caller = self._tree.parents[context], function
        samples = self.instances[caller]
        samples.add_call(location, callee, count)
        samples.lines[location] += count
        samples.total += count
        return caller

    def callees_first(self) -> Iterator[Instance]:
        """All that have a caller, with the callers that are added on the way."""
        functions: dict[int, set[str]] = defaultdict(set)
        for context, function in self.instances:
            functions[context].add(function)
        for context in range(len(self._tree.sites) - 1, ROOT, -1):
            for function in sorted(functions[context]):
                yield context, function
            caller = self._tree.parents[context], self._places[self._tree.sites[context]][0]
            if caller in self.instances:
                functions[caller[0]].add(caller[1])

    def merge_cold(self) -> None:
        """An instance whose whole total is less than one hot count loses its context."""
        lines: dict[str, Counter[Location]] = defaultdict(Counter)
        for (_, function), samples in self.instances.items():
            lines[function].update(samples.lines)
        counts = (count for function in lines.values() for count in function.values())
        ((hot, _),) = hottest_counts(counts, [HOT_SHARE])
        for (context, function), samples in list(self.instances.items()):
            if context != ROOT and samples.total < hot:
                base = self.instances[ROOT, function]
                base.total += samples.total
                base.head += samples.head
                base.lines.update(samples.lines)
                for location, targets in samples.calls.items():
                    base.calls[location].update(targets)
                del self.instances[context, function]


def count_lines_in_contexts(code: LineMap, counts: ContextCounts) -> ContextProfiles:
    """A total is here the number of instructions executed."""
    profiles, contexts = ContextProfiles(), [ROOT]
    for parent, line in zip(counts.parents[1:], code.line_at(ints(counts.sites[1:]))):
        contexts.append(profiles.enter(contexts[parent], line.places) if line else ROOT)
    ranges = np.column_stack([ints(contexts)[counts.ranges[:, 0]], counts.ranges[:, 1:]])
    _add_lines(profiles, code, executions_in_contexts(code.addresses, ranges))
    calls = counts.calls[np.isin(counts.calls[:, 2], list(code.entries))]
    for line, (context, _, target, count) in zip(code.line_at(calls[:, 1]), calls.tolist()):
        callee, inner = code.entries[target], ROOT
        if line:
            function, location = line.places[-1]
            caller = profiles.inside(contexts[context], line.places[:-1], function)
            profiles.instances[caller].add_call(location, callee, count)
            inner = profiles.enter(caller[0], line.places[-1:])
        profiles.instances[inner, callee].head += count
    for instance in profiles.callees_first():
        samples = profiles.instances[instance]
        if not samples.head:  # It was inlined, or its call was not recorded.
            first = samples.lines[min(samples.lines)] if samples.lines else 1
            profiles.count_call_of(instance, first or int(samples.total > 0))
    for samples in profiles.instances.values():
        samples.cover_calls()
    return profiles


def _add_lines(profiles: ContextProfiles, code: LineMap, rows: Ints) -> None:
    """`rows` are of context, instruction and count."""
    bodies: dict[tuple[tuple[Place, ...], str], int] = {}
    owners = ((line.places[:-1], line.places[-1][0]) for line in code.lines)
    body_of = ints([bodies.setdefault(key, len(bodies)) for key in owners])[code.numbers]
    pairs, inverse = np.unique(rows[:, 0] * len(bodies) + body_of[rows[:, 1]], return_inverse=True)
    listed, numbers = list(bodies), dict[Instance, int]()
    for_pairs = [
        numbers.setdefault(profiles.inside(context, *listed[body]), len(numbers))
        for context, body in (divmod(pair, len(bodies)) for pair in pairs.tolist())
    ]
    # Compression can bring contexts together, and their counts add up before a maximum is taken.
    rows = sum_rows([np.column_stack([ints(for_pairs)[inverse], rows[:, 1:]])], 2)
    keys = rows[:, 0] * len(code.lines) + code.numbers[rows[:, 1]]
    pairs, inverse = np.unique(keys, return_inverse=True)
    totals, hottest = np.zeros((2, len(pairs)), np.int64)
    np.add.at(totals, inverse, rows[:, 2])
    np.maximum.at(hottest, inverse, rows[:, 2])
    instances = [profiles.instances[instance] for instance in numbers]
    for pair, total, count in zip(pairs.tolist(), totals.tolist(), hottest.tolist()):
        instance, line = divmod(pair, len(code.lines))
        places, copies = code.lines[line]
        samples, location = instances[instance], places[-1][1]
        samples.total += total
        samples.lines[location] = max(samples.lines[location], count * copies)


def count_probes_in_contexts(
    code: ProbeMap, counts: ContextCounts, tail_calls: TailCalls
) -> ContextProfiles:
    """Blocks count by the ranges that ran, and calls by the branches that were taken."""
    profiles = ContextProfiles()
    instance_at = _instance_finder(profiles, code, counts, tail_calls)
    ran: dict[tuple[Instance, Body], None] = {}
    blocks = [probe for probe in code.probes if not probe.is_call]
    addresses = ints([probe.address for probe in blocks])
    for context, number, count in executions_in_contexts(addresses, counts.ranges).tolist():
        probe = blocks[number]
        instance = instance_at(context, probe)
        ran[instance, probe.body] = None
        samples = profiles.instances[instance]
        samples.lines[probe.location] += count
        samples.total += count
        if probe.is_entry:
            samples.head += count
            if probe.body.callers:
                profiles.count_call_of(instance, count)
    for instance, body in ran:  # A probe that is missing was optimized away, and is not cold.
        profiles.instances[instance].lines.update(dict.fromkeys(body.locations, 0))
    for context, source, target, count in counts.calls.tolist():
        if call := code.calls.get(source):
            samples = profiles.instances[instance_at(context, call)]
            samples.lines[call.location[0], 0] += count
            samples.total += count
            if target in code.entries:
                samples.add_call(call.location, code.entries[target], count)
    return profiles


def _instance_finder(
    profiles: ContextProfiles, code: ProbeMap, counts: ContextCounts, tail_calls: TailCalls
) -> Callable[[int, Probe], Instance]:
    """A call that has no probe, as when two were merged, cuts a context off."""
    contexts = [ROOT]

    def enter(context: int, site: int) -> int:
        call = code.calls.get(site)
        if not call:
            return ROOT
        return profiles.enter(ROOT if call.body.is_cut_off else context, call.places)

    def reach(context: int, address: int) -> int:
        jumps = tail_calls.between(counts.sites[context], address)
        return reduce(enter, jumps, contexts[context])

    for parent, site in zip(counts.parents[1:], counts.sites[1:]):
        contexts.append(enter(reach(parent, site), site))

    found: dict[tuple[int, Body], Instance] = {}

    def instance_at(context: int, probe: Probe) -> Instance:
        body = probe.body
        if (context, body) not in found:
            outer = ROOT if body.is_cut_off else reach(context, probe.address)
            found[context, body] = profiles.inside(outer, body.callers, body.function)
        return found[context, body]

    return instance_at
