"""Pre-aggregated profiles: counts by address, as text. See docs/formats.md."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.errors import BadInputError
from bolt_py.profile.formats.lines import numbered_lines, quoted
from bolt_py.profile.model import EXTERNAL, MAX_COUNT, NO_SOURCE, Recording, sum_rows

_FIELDS = {
    "B": ("FROM", "TO", "COUNT"),
    "T": ("FROM", "TO", "END", "COUNT"),
    "R": ("FROM", "TO", "END", "COUNT"),
    "F": ("START", "END", "COUNT"),
    "f": ("START", "END", "COUNT"),
    "r": ("START", "END", "COUNT"),
    "S": ("ADDRESS", "COUNT"),
    "E": ("EVENT",),
}
_WITH_BRANCH = "BTR"  # These may end in a count of mispredictions.
_ADDRESS = re.compile(r"(?:(X|[0-9a-fA-F]+):)?(?:(?:0[xX])?([0-9a-fA-F]{1,16})|(-[123]))")
_COUNT = re.compile(r"[0-9]{1,19}")
# In place of an address. As FROM, they turn a line into an F, an f and an r line.
_ABSENT, _FROM_OUTSIDE, _RETURN_FROM_OUTSIDE = 2**64 - 1, 2**64 - 2, 2**64 - 3
_SOURCES = {"F": _ABSENT, "f": _FROM_OUTSIDE, "r": _RETURN_FROM_OUTSIDE}
_UNPREFIXED = 2**64  # Is added to such an address, until it is known whose it is.


def read_preaggregated(
    path: Path, *, basic_events: bool, build_id: bytes | None = None, is_library: bool = False
) -> Recording:
    """Use the branch lines, or the S lines if `basic_events` is set or there is nothing else.

    An address with a prefix other than `build_id`, if that is given, is in another file.
    """
    lines = _Lines(None if build_id is None else build_id.hex())
    for number, line in numbered_lines(path):
        try:
            if words := line.split():
                lines.add(words)
        except BadInputError as error:
            raise BadInputError(f"{path}:{number}: {error}") from None

    # A profile of a whole process gives a library's addresses a prefix, and the program's none.
    table = partial(_table, not (is_library and lines.has_own_prefix))
    recording = Recording(events=list(lines.events))
    if lines.branch_total and not basic_events:
        recording.has_branches = True
        recording.samples = recording.entries = lines.branch_total
        branches = table(2, lines.branches, lines.mispredicted)
        recording.branches = branches[(branches[:, :2] != EXTERNAL).any(axis=1)]
        recording.traces = table(3, lines.traces)
        if lines.ips:
            recording.warnings.append(f"{path}: the S lines are not used; pass -ba to use them")
    elif lines.ips:
        recording.samples = lines.ips.total()
        recording.ips = table(1, lines.ips)
    elif lines.branch_total:
        raise BadInputError(f"{path}: -ba needs S lines, but there are only branches and traces")
    else:
        raise BadInputError(f"{path}: the profile is empty")
    places = (recording.branches[:, :2], recording.traces[:, :3], recording.ips[:, :1])
    if lines.other_prefix and all((each < 0).all() for each in places):
        raise BadInputError(
            f"{path}: its addresses are of a file with the build id {lines.other_prefix}, not "
            f"{lines.build_id or 'one without'}; pass -ignore-build-id to use them anyway"
        )
    return recording


@dataclass
class _Lines:
    """The sums of the lines so far."""

    build_id: str | None
    has_own_prefix: bool = False
    other_prefix: str = ""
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
        has_extra = kind in _WITH_BRANCH and len(fields) == len(_FIELDS[kind]) + 1
        if len(fields) != len(_FIELDS[kind]) + has_extra:
            form = " ".join((kind, *_FIELDS[kind])) + " [MISPREDICTED]" * (kind in _WITH_BRANCH)
            raise BadInputError(f"expected {form}, found {quoted(' '.join(words))}")
        if kind == "E":
            self.events[fields[0]] = None
            return
        mispredicted = self._count(fields.pop()) if has_extra else 0
        count = self._count(fields.pop())
        addresses = tuple(self._address(word) for word in fields)
        if not count:
            return
        if kind == "S":
            self.ips[addresses] += count
            return
        self.branch_total += count
        if kind in _SOURCES:
            addresses = (_SOURCES[kind], *addresses)
        if kind != "R" and addresses[0] not in _SOURCES.values():
            self.branches[addresses[:2]] += count
            self.mispredicted[addresses[:2]] += mispredicted
        if kind != "B" and addresses[2] != _ABSENT:
            source = NO_SOURCE if addresses[0] == _ABSENT else addresses[0]
            self.traces[source, *addresses[1:]] += count

    def _address(self, word: str) -> int:
        match = _ADDRESS.fullmatch(word)
        if not match:
            raise BadInputError(f"{quoted(word)} is not a hexadecimal address")
        prefix, address = match[1], int(match[2] or match[3], 16) % 2**64
        if address >= _RETURN_FROM_OUTSIDE:
            return address
        if prefix == "X" or not 0 < address < 2**63:
            return EXTERNAL
        if prefix is None or self.build_id is None:
            return address + _UNPREFIXED
        # perf keeps only the first 20 bytes of an id.
        if prefix.lower() in (self.build_id, self.build_id[:40]):
            self.has_own_prefix = True
            return address
        self.other_prefix = prefix[:64]
        return EXTERNAL

    def _count(self, word: str) -> int:
        if not _COUNT.fullmatch(word):
            raise BadInputError(f"{quoted(word)} is not a decimal count of at most 19 digits")
        count = int(word)
        self.total += count
        if self.total > MAX_COUNT:
            raise BadInputError("counts add up to more than the limit of 2^63 - 1")
        return count


def _table(owns_unprefixed: bool, width: int, *columns: Counter[tuple[int, ...]]) -> Ints:
    def settle(address: int) -> int:
        if address >= _UNPREFIXED and owns_unprefixed:
            return address - _UNPREFIXED
        return EXTERNAL if address >= _RETURN_FROM_OUTSIDE else address

    rows = [(*map(settle, key), *(column[key] for column in columns)) for key in columns[0]]
    return sum_rows([np.array(rows, np.int64).reshape(-1, width + len(columns))], width)
