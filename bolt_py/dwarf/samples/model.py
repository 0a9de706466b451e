"""The counts of a function, in the shape that both compilers' formats have."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from bolt_py.arrays import Ints, spread
from bolt_py.profile.perf.counts import RowCounter

LINE_OFFSET_MASK = 0xFFFF
MILLION = 1_000_000
RANGES_AT_ONCE = 1 << 14
CLONE_SUFFIX = re.compile(r"(\.part\.[^.]*)?(\.llvm\.[^.]*)?$")

Location = tuple[int, int]  # A line offset or a probe's number, and a discriminator.
Place = tuple[str, Location]  # In a function, by its name.


@dataclass(slots=True)
class Samples:
    """Of a function, of one inlined copy of it, or of it in one calling context."""

    total: int = 0
    head: int = 0
    was_inlined: bool = False  # Of a context.
    lines: Counter[Location] = field(default_factory=Counter)
    calls: dict[Location, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    inlined: dict[tuple[Location, str], "Samples"] = field(
        default_factory=lambda: defaultdict(Samples)
    )

    def walk(self) -> Iterator["Samples"]:
        yield self
        for inner in self.inlined.values():
            yield from inner.walk()

    def add_call(self, location: Location, callee: str, count: int) -> None:
        self.calls[location][callee] += count
        self.lines[location] += 0

    def cover_calls(self) -> None:
        """A line runs at least as often as it makes calls."""
        for location, targets in self.calls.items():
            self.lines[location] = max(self.lines[location], targets.total())


Profiles = dict[str, Samples]


def innermost(profiles: Profiles, places: tuple[Place, ...], executed: int) -> Samples:
    """The samples of the last of the nested places. Adds `executed` to each total on the way."""
    samples = profiles[places[0][0]]
    samples.total += executed
    for (_, location), (callee, _) in pairwise(places):
        samples = samples.inlined[location, callee]
        samples.total += executed
    return samples


def canonical(name: str) -> str:
    """What clang calls the function of which this may be a clone."""
    return CLONE_SUFFIX.sub("", name, count=1) if "." in name else name


def executions(addresses: Ints, ranges: Ints) -> Ints:
    """How often each of the sorted addresses ran, by rows of first, last and count."""
    changes = np.zeros(len(addresses) + 1, np.int64)
    np.add.at(changes, addresses.searchsorted(ranges[:, 0]), ranges[:, 2])
    np.subtract.at(changes, addresses.searchsorted(ranges[:, 1], side="right"), ranges[:, 2])
    return changes.cumsum()[:-1]


def executions_in_contexts(addresses: Ints, ranges: Ints) -> Ints:
    """The same for ranges that start with a context: rows of context, address index and count."""
    counter = RowCounter(2)
    for start in range(0, len(ranges), RANGES_AT_ONCE):
        contexts, firsts, lasts, counts = ranges[start : start + RANGES_AT_ONCE].T
        low = addresses.searchsorted(firsts)
        sizes = addresses.searchsorted(lasts, side="right") - low
        columns = [np.repeat(contexts, sizes), spread(low, sizes)]
        counter.count(columns, np.repeat(counts, sizes))
    return counter.result()


def hottest_counts(counts: Iterable[int], shares: Iterable[int]) -> Iterator[tuple[int, int]]:
    """For each rising share of the sum, in millionths: the least of the largest counts that make
    it up, and how many they are.
    """
    frequencies = Counter(counts)
    total = sum(count * times for count, times in frequencies.items())
    rising, reached, least, number = sorted(frequencies), 0, 0, 0
    for share in shares:
        while reached < total * share // MILLION:
            least = rising.pop()
            reached += least * frequencies[least]
            number += frequencies[least]
        yield least, number
