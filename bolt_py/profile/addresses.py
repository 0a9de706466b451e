"""Profiles by address, and the way to and from the names and offsets of fdata."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bolt_py.arrays import Ints, find_range
from bolt_py.lift.program import Program
from bolt_py.profile.model import EXTERNAL, Profile, no_rows, sum_rows

NOTED_UNDESCRIBED_SHARE = 0.01
MAX_OFFSET = 1 << 40
TOTAL_BITS = 48  # Leaves room in 64 bits for the sums and products of counts.


@dataclass(frozen=True)
class AddressProfile:
    """Rows are unique and sorted. An address outside the binary is EXTERNAL."""

    branches: Ints = field(default_factory=lambda: no_rows(4))  # From, to, count, mispredicted.
    samples: Ints = field(default_factory=lambda: no_rows(2))  # Address, count.
    events: Sequence[str] = ()
    unmatched: int = 0  # The counts of records that name something that the binary lacks.
    undescribed: int = 0  # Counts in code that no symbol or FDE describes; not part of the total.
    counted: Ints | None = None  # The entries of the functions that had counters, if it says.

    @property
    def is_sampled(self) -> bool:
        return len(self.samples) > 0

    @cached_property
    def total(self) -> int:
        return sum(self.branches[:, 2].tolist()) + sum(self.samples[:, 1].tolist()) + self.unmatched

    def bounded(self) -> "AddressProfile":
        """The same proportions, within TOTAL_BITS. Rounding up keeps what ran apart from cold."""
        if (shift := self.total.bit_length() - TOTAL_BITS) <= 0:
            return self
        branches, samples = self.branches.copy(), self.samples.copy()
        for counts in (branches[:, 2:], samples[:, 1:]):
            counts[:] = -(-counts >> shift)
        others = {name: getattr(self, name) >> shift for name in ("unmatched", "undescribed")}
        return replace(self, branches=branches, samples=samples, **others)


@dataclass(frozen=True)
class Names:
    """The name of each range of code, with the padding after it."""

    starts: Ints
    ends: Ints
    names: Sequence[str]

    def locate(self, addresses: Ints) -> list[tuple[str, int]]:
        index = find_range(self.starts, self.ends, addresses)
        offsets = (addresses - np.append(self.starts, 0)[index]).tolist()
        return [
            (self.names[i], at) if i >= 0 else ("", 0) for i, at in zip(index.tolist(), offsets)
        ]


def names_of(program: Program) -> Names:
    regions = program.regions
    return Names(regions.starts, regions.padded_ends, [region.name for region in regions.all])


def to_names(profile: AddressProfile, names: Names) -> Profile:
    named = Profile(no_lbr=profile.is_sampled, events=list(profile.events))
    sources, targets = (names.locate(profile.branches[:, column]) for column in (0, 1))
    for source, target, counts in zip(sources, targets, profile.branches[:, 2:].tolist()):
        if source[0] or target[0]:
            named.add_branch((*source, *target), *counts)
    for place, count in zip(names.locate(profile.samples[:, 0]), profile.samples[:, 1].tolist()):
        if place[0]:
            named.add_sample(place, count)
    return named


def to_addresses(named: Profile, address_of: Callable[[str], int | None]) -> AddressProfile:
    known: dict[str, int | None] = {"": EXTERNAL}

    def locate(name: str, offset: int) -> int | None:
        if name not in known:
            known[name] = address_of(name)
        start = known[name]
        return None if start is None or offset > MAX_OFFSET else start + offset * bool(name)

    branches, samples, unmatched = [], [], 0
    for (name, offset, target_name, target_offset), counts in named.branches.items():
        source, target = locate(name, offset), locate(target_name, target_offset)
        if source is None or (source == EXTERNAL and target is None):
            # Tools differ in the names that they give to PLT stubs, and nothing depends on them.
            unmatched += counts[0] * (not (name or target_name).endswith(("@PLT", ".plt")))
        elif name or target_name:
            branches += [source, EXTERNAL if target is None else target, *counts]
    for (name, offset), count in named.samples.items():
        if (address := locate(name, offset)) is None:
            unmatched += count
        elif name:
            samples += [address, count]
    return AddressProfile(
        sum_rows([np.array(branches, np.int64).reshape(-1, 4)], 2),
        sum_rows([np.array(samples, np.int64).reshape(-1, 2)], 1),
        named.events,
        unmatched,
    )


def undescribed_warnings(profile: AddressProfile) -> list[str]:
    share = profile.undescribed / max(1, profile.undescribed + profile.total)
    if share < NOTED_UNDESCRIBED_SHARE:
        return []
    return [
        f"{share:.1%} of the recording is in code that has neither a symbol nor an FDE, and "
        "cannot move; use the file as it was before stripping"
    ]
