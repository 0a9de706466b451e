"""What a caller may choose. Options are frozen, and are given by keyword."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bolt_py.errors import BadInputError


@dataclass(frozen=True, kw_only=True)
class AggregateOptions:
    pre_aggregated: bool = False
    """The inputs are LLVM's pre-aggregated text, not perf.data."""
    basic_events: bool = False
    """Use the sampled addresses even if there are branch stacks."""
    format: Literal["fdata", "llvm-sample", "gcov"] = "fdata"
    ignore_build_id: bool = False
    pid: int | None = None
    max_samples: int | None = None
    thread_count: int | None = None
    """The number of worker processes; None gives one for each processor."""
    context_sensitive: bool = False
    """In an `llvm-sample` profile, keep each calling context apart."""
    gcov_version: int | None = None
    """The version of a `gcov` profile; None gives that of the GCC that built the binary."""


@dataclass(frozen=True, kw_only=True)
class InstrumentOptions:
    counter_file: Path = Path("/tmp/prof.fdata")
    """Where the instrumented program counts. A relative path is made absolute at once."""
    append_pid: bool = False
    """Each process counts in `counter_file` + `.<pid>.fdata`."""
    skip_functions: tuple[str, ...] = ()
    """Regular expressions; a function is left alone if one matches a whole name of it."""
    thread_count: int | None = None
    only_functions: tuple[str, ...] = ()
    """If there are any, a function that none of them matches is left alone."""

    def __post_init__(self) -> None:
        _make_paths(self, "counter_file")


@dataclass(frozen=True, kw_only=True)
class OptimizeOptions:
    reorder_blocks: Literal["ext-tsp", "none"] = "ext-tsp"
    reorder_functions: Literal["cdsort", "c3", "exec-count", "none"] = "cdsort"
    split_functions: bool = True
    """Keep blocks that never ran away from those that did."""
    split_all_cold: bool = True
    """Split off even the smallest of them."""
    split_eh: bool = True
    """Split off landing pads too."""
    skip_functions: tuple[str, ...] = ()
    update_debug_sections: bool = False
    ignore_build_id: bool = False
    """Use what fits of a profile that seems to be of another build."""
    describe_functions: tuple[str, ...] = ()
    """Regular expressions; the result holds the graph of each moved function that one matches."""
    report: Path | None = None
    """Where to write an HTML report."""
    thread_count: int | None = None
    only_functions: tuple[str, ...] = ()
    """If there are any, a function that none of them matches is not moved."""
    inline: bool = True
    """Put hot callees' code into their callers. Frames stay as they are."""
    max_growth: float | None = None
    """The percentage by which the stripped file may grow."""
    profiled_binary: Path | None = None
    """The earlier build on which the profile was taken, or an optimized copy of that build."""

    def __post_init__(self) -> None:
        _make_paths(self, "report", "profiled_binary")
        if self.max_growth is not None and not 0 <= self.max_growth < math.inf:
            raise BadInputError(f"max_growth is a percentage of at least 0, not {self.max_growth}")


def _make_paths(options: object, *names: str) -> None:
    """A string serves as a path here, as it does in each operation's arguments."""
    for name in names:
        if value := getattr(options, name):
            object.__setattr__(options, name, Path(value))


def is_package(path: Path) -> bool:
    """Whether an input is a tree or a wheel, and not one binary."""
    return path.is_dir() or path.suffix == ".whl"


def compile_patterns(patterns: Sequence[str]) -> list[re.Pattern[str]]:
    expressions = []
    for pattern in patterns:
        try:
            expressions.append(re.compile(pattern))
        except (re.error, OverflowError) as error:
            raise BadInputError(f"{pattern!r} is not a regular expression: {error}") from error
    return expressions
