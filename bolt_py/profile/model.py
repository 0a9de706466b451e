"""Profiles in memory: a `Recording` by address, and a `Profile` by symbol name and offset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.errors import BadInputError

if TYPE_CHECKING:
    from bolt_py.origin.new_code import NewCode

MAX_COUNT = 2**63 - 1  # Every count, sums included, fits an int64.
EXTERNAL = -1  # In place of an address outside the binary.
NO_SOURCE = -2  # In place of the source of a trace that is not known to follow a branch.

# (from name, from offset, to name, to offset). A place outside the binary is ("", 0).
BranchKey = tuple[str, int, str, int]
SampleKey = tuple[str, int]


@dataclass
class Profile:
    """The content of an fdata file. Names are unescaped, and decoded with surrogateescape."""

    branches: dict[BranchKey, list[int]] = field(default_factory=dict)  # [count, mispredicted]
    samples: dict[SampleKey, int] = field(default_factory=dict)
    no_lbr: bool = False
    events: list[str] = field(default_factory=list)
    # From an instruction to the data that it loads. Data with no name keeps its address.
    memory: dict[BranchKey, int] = field(default_factory=dict)
    bolted: bool = False  # Recorded on an optimized binary: the `boltedcollection` header.

    @property
    def is_empty(self) -> bool:
        return not (self.branches or self.samples or self.memory)

    def add_branch(self, key: BranchKey, count: int, mispredicted: int = 0) -> None:
        counts = self.branches.get(key)
        if counts is not None:
            count += counts[0]
            mispredicted += counts[1]
        if count > MAX_COUNT or mispredicted > MAX_COUNT:
            raise _overflow()
        self.branches[key] = [count, mispredicted]

    def add_sample(self, key: SampleKey, count: int) -> None:
        self.samples[key] = _checked(self.samples.get(key, 0) + count)

    def add_memory(self, key: BranchKey, count: int) -> None:
        self.memory[key] = _checked(self.memory.get(key, 0) + count)

    def take_header(self, other: "Profile") -> None:
        """Prepare for records of `other`'s kind. Only an empty profile can change its kind."""
        if self.is_empty:
            self.no_lbr, self.bolted = other.no_lbr, other.bolted
        elif self.no_lbr != other.no_lbr:
            raise BadInputError("cannot mix no_lbr profiles with branch profiles")
        elif self.bolted != other.bolted:
            raise BadInputError("cannot mix profiles with and without boltedcollection")
        self.events = list(dict.fromkeys(self.events + other.events))

    def merge(self, other: "Profile", where: str) -> None:
        """Add `other`, which errors call `where`."""
        if other.is_empty:
            return
        try:
            self.take_header(other)
            for key, (count, mispredicted) in other.branches.items():
                self.add_branch(key, count, mispredicted)
            for place, count in other.samples.items():
                self.add_sample(place, count)
            for key, count in other.memory.items():
                self.add_memory(key, count)
        except BadInputError as error:
            raise BadInputError(f"{where}: {error}") from None


@dataclass(frozen=True)
class Target:
    """What a reader of recordings needs to know of the binary."""

    name: str  # The base name.
    build_id: bytes  # Empty if it has none.
    is_position_independent: bool  # A PIE or a shared library.
    segments: tuple[tuple[int, int, int], ...]  # (p_offset, p_vaddr, p_filesz), executable only.
    read: Callable[[int, int], bytes] | None = None  # Its code, by address and size.
    relatives: frozenset[bytes] = frozenset()  # Build ids that are read in a pass of their own.
    new_code: "NewCode | None" = None  # If it is an optimized file.


def no_rows(columns: int) -> Ints:
    return np.empty((0, columns), dtype=np.int64)


@dataclass
class Recording:
    """Counts by link-time address. Rows are unique, and sorted by their addresses."""

    # from, to, count, mispredicted. No row has both ends EXTERNAL.
    branches: Ints = field(default_factory=lambda: no_rows(4))
    # source, start, end, count: straight-line execution after the branch source -> start.
    traces: Ints = field(default_factory=lambda: no_rows(4))
    # address, count. Filled only if there are no branch stacks; at most one row is EXTERNAL.
    ips: Ints = field(default_factory=lambda: no_rows(2))
    has_branches: bool = False
    events: list[str] = field(default_factory=list)  # As `perf script` prints them.
    samples: int = 0  # All of them, with those that `ignored` and `empty_stacks` count.
    entries: int = 0  # Branch entries in the binary's processes, without the kernel's.
    ignored: int = 0  # Samples of other processes.
    empty_stacks: int = 0
    warnings: list[str] = field(default_factory=list)


def combine(recordings: Sequence[Recording]) -> Recording:
    """The sum of recordings of one binary."""
    if len({recording.has_branches for recording in recordings}) > 1:
        raise BadInputError(
            "cannot add up recordings with and without branch stacks; "
            "pass -ba to use only the sampled addresses of each"
        )
    return Recording(
        branches=sum_rows([no_rows(4), *(each.branches for each in recordings)], 2),
        traces=sum_rows([no_rows(4), *(each.traces for each in recordings)], 3),
        ips=sum_rows([no_rows(2), *(each.ips for each in recordings)], 1),
        has_branches=any(each.has_branches for each in recordings),
        events=list(dict.fromkeys(name for each in recordings for name in each.events)),
        samples=sum(each.samples for each in recordings),
        entries=sum(each.entries for each in recordings),
        ignored=sum(each.ignored for each in recordings),
        empty_stacks=sum(each.empty_stacks for each in recordings),
        warnings=[warning for each in recordings for warning in each.warnings],
    )


def sum_rows(tables: Sequence[Ints], key_columns: int) -> Ints:
    """One sorted table, in which rows that share their first `key_columns` are added up."""
    rows = np.concatenate(tables)
    if not len(rows):
        return rows
    rows = rows[np.lexsort(rows[:, :key_columns].T[::-1])]
    keys, counts = rows[:, :key_columns], rows[:, key_columns:]
    # Counts are not negative, so the running total turns negative where it first overflows.
    if counts.cumsum(axis=0).min() < 0:
        raise _overflow()
    firsts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]).any(axis=1)))
    return np.hstack([keys[firsts], np.add.reduceat(counts, firsts)])


def _checked(count: int) -> int:
    if count > MAX_COUNT:
        raise _overflow()
    return count


def _overflow() -> BadInputError:
    return BadInputError("counts add up to more than the limit of 2^63 - 1")
