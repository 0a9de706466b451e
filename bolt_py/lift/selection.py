"""Choosing functions by name."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.program import Program
from bolt_py.options import compile_patterns

MAX_SHOWN = 5
LITERAL = re.compile(r"(?:(?:[\w/@]|\\\W)(?![*?{]))*")  # The start that matches only itself.


@dataclass(frozen=True)
class Selection:
    """What the user's lists exclude."""

    skipped: set[int]
    listed: set[int] | None
    warnings: list[str]

    def pin_of(self, index: int) -> Pin | None:
        if index in self.skipped:
            return Pin(Reason.SKIPPED)
        return None if self.listed is None or index in self.listed else Pin(Reason.NOT_LISTED)


def read_selection(program: Program, skip: Sequence[str], only: Sequence[str]) -> Selection:
    skipped, unused = select_functions(program, skip)
    listed, missing = select_functions(program, only)
    warnings = [
        f"{flag}: no function matches {', '.join(patterns[:MAX_SHOWN])}"
        + f" or {len(patterns) - MAX_SHOWN:,} more" * (len(patterns) > MAX_SHOWN)
        for flag, patterns in (("-skip-funcs", unused), ("-funcs", missing))
        if patterns
    ]
    return Selection(skipped, listed if only else None, warnings)


def select_functions(program: Program, patterns: Sequence[str]) -> tuple[set[int], list[str]]:
    """The functions of which some name matches a pattern, with or without a local's `/N`.

    Also the patterns that match none.
    """
    if not patterns:
        return set(), []
    regions, names = program.regions, dict[str, set[int]]()
    for name, address in [*regions.addresses.items(), *((r.name, r.start) for r in regions.all)]:
        if (index := regions.index_at(address)) >= 0:
            for form in (name, name.partition("/")[0]):
                names.setdefault(form, set()).add(int(program.parents[index]))
    ordered, found, unused = sorted(names), set[int](), []
    for pattern in dict.fromkeys(patterns):
        if not (matches := _match(pattern, ordered)):
            unused.append(pattern)
        found.update(*(names[name] for name in matches))
    return found, unused


def _match(pattern: str, names: list[str]) -> list[str]:
    """Only the names that start as the pattern does are tried, so a long list stays cheap."""
    literal = LITERAL.match(pattern)
    prefix = re.sub(r"\\(.)", r"\1", literal[0]) if literal and "|" not in pattern else ""
    low = bisect_left(names, prefix)
    if literal and literal.end() == len(pattern):
        return [prefix] if names[low : low + 1] == [prefix] else []
    (expression,) = compile_patterns([pattern])
    return list(
        filter(expression.fullmatch, names[low : bisect_left(names, prefix + "\U0010ffff")])
    )
