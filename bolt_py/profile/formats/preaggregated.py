"""Pre-aggregated profiles: counts by address, as text. See docs/formats.md."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.errors import BadInputError
from bolt_py.profile.formats.fdata import numbered_lines, quoted
from bolt_py.profile.model import EXTERNAL, MAX_COUNT, NO_SOURCE, Recording

_FIELDS = {
    "B": ("FROM", "TO", "COUNT", "MISPREDICTED"),
    "T": ("FROM", "TO", "END", "COUNT"),
    "R": ("FROM", "TO", "END", "COUNT"),
    "F": ("START", "END", "COUNT"),
    "f": ("START", "END", "COUNT"),
    "r": ("START", "END", "COUNT"),
    "S": ("ADDRESS", "COUNT"),
    "E": ("EVENT",),
}
_ADDRESS = re.compile(r"(?:(X):|[0-9a-fA-F]+:)?(?:0[xX])?([0-9a-fA-F]{1,16})")
_COUNT = re.compile(r"[0-9]{1,19}")
_NO_TRACE = ("ffffffffffffffff", "0xffffffffffffffff", "-1")


def read_preaggregated(path: Path, *, basic_events: bool) -> Recording:
    """Use the branch lines, or the S lines if `basic_events` is set or there is nothing else."""
    lines = _Lines()
    for number, line in numbered_lines(path):
        try:
            if words := line.split():
                lines.add(words)
        except BadInputError as error:
            raise BadInputError(f"{path}:{number}: {error}") from None

    recording = Recording(events=list(lines.events))
    if lines.branch_total and not basic_events:
        recording.has_branches = True
        recording.samples = recording.entries = lines.branch_total
        recording.branches = _table(lines.branches, 4, lines.mispredicted)
        recording.traces = _table(lines.traces, 4)
        if lines.ips:
            recording.warnings.append(f"{path}: the S lines are not used; pass -ba to use them")
    elif lines.ips:
        recording.samples = lines.ips.total()
        recording.ips = _table(lines.ips, 2)
    elif lines.branch_total:
        raise BadInputError(f"{path}: -ba needs S lines, but there are only branches and traces")
    else:
        raise BadInputError(f"{path}: the profile is empty")
    return recording


@dataclass
class _Lines:
    """The sums of the lines so far."""

    branches: Counter[tuple[int, ...]] = field(default_factory=Counter)
    mispredicted: Counter[tuple[int, ...]] = field(default_factory=Counter)
    traces: Counter[tuple[int, ...]] = field(default_factory=Counter)
    ips: Counter[tuple[int, ...]] = field(default_factory=Counter)
    events: dict[str, None] = field(default_factory=dict)
    branch_total: int = 0
    total: int = 0

    def add(self, words: list[str]) -> None:
        kind, *fields = words
        if kind not in _FIELDS:
            kinds = ", ".join(_FIELDS)
            raise BadInputError(f"a line starts with one of {kinds}, not with {quoted(kind)}")
        if len(fields) != len(_FIELDS[kind]):
            form = " ".join((kind, *_FIELDS[kind]))
            raise BadInputError(f"expected {form}, found {quoted(' '.join(words))}")
        if kind == "E":
            self.events[fields[0]] = None
            return
        mispredicted = self._count(fields.pop()) if kind == "B" else 0
        count = self._count(fields.pop())
        if kind in "TR" and fields[2].lower() in _NO_TRACE:
            fields.pop()
        addresses = tuple(_address(word) for word in fields)
        if not count:
            return
        if kind == "S":
            self.ips[addresses] += count
            return
        self.branch_total += count
        if kind in "BT" and addresses[:2] != (EXTERNAL, EXTERNAL):
            self.branches[addresses[:2]] += count
            self.mispredicted[addresses[:2]] += mispredicted
        if kind in "Ffr":
            addresses = (NO_SOURCE if kind == "F" else EXTERNAL, *addresses)
        if len(addresses) == 3:
            self.traces[addresses] += count

    def _count(self, word: str) -> int:
        if not _COUNT.fullmatch(word):
            raise BadInputError(f"{quoted(word)} is not a decimal count of at most 19 digits")
        count = int(word)
        self.total += count
        if self.total > MAX_COUNT:
            raise BadInputError("counts add up to more than the limit of 2^63 - 1")
        return count


def _address(word: str) -> int:
    match = _ADDRESS.fullmatch(word)
    if not match:
        raise BadInputError(f"{quoted(word)} is not a hexadecimal address")
    address = int(match[2], 16)
    return EXTERNAL if match[1] or not 0 < address < 2**63 else address


def _table(counts: Counter[tuple[int, ...]], columns: int, *more: Counter[tuple[int, ...]]) -> Ints:
    rows = [(*key, counts[key], *(each[key] for each in more)) for key in sorted(counts)]
    return np.array(rows, dtype=np.int64).reshape(-1, columns)
