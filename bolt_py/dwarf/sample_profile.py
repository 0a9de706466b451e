"""LLVM's text sample profile, from counts by address. See docs/sample-profiles.md.

The numbers follow llvm-profgen, because clang's thresholds are tuned to them: a line counts as
often as its hottest instruction ran, and a total is the number of bytes of code executed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from bolt_py.arrays import Ints
from bolt_py.dwarf.inventory import map_units
from bolt_py.dwarf.sections import INFO, DebugSections
from bolt_py.dwarf.source_map import Frame, SourceFunction, Stack, map_functions
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import raw
from bolt_py.elf.symbols import read_symbols
from bolt_py.errors import BadInputError
from bolt_py.workers import Workers

LINE_OFFSET_MASK = 0xFFFF
FIRST_WRAPPED_OFFSET = 0x8000
MAX_WRITTEN_COUNT = 2**64 - 1
FLOW_SENSITIVE_MARK = b"__llvm_fs_discriminator__\0"  # The symbol of -enable-fs-discriminator.
CLONE_SUFFIX = re.compile(r"(\.part\.[^.]*)?(\.llvm\.[^.]*)?$")
# Every unit has its own functions of these names, so their counts would be mixed up.
AMBIGUOUS_PREFIXES = ("__cxx_global_var_init", "__tls_init")

Location = tuple[int, int]  # A line offset and a base discriminator.


@dataclass(frozen=True)
class SampleProfile:
    text: bytes
    functions: int
    total: int  # The sum of the functions' totals.
    wrapped_share: float  # Of the counts on lines, the part whose line offset is negative.
    warnings: list[str]


@dataclass
class _Samples:
    """Of a function, or of one inlined copy of it."""

    total: int = 0
    head: int = 0
    lines: Counter[Location] = field(default_factory=Counter)
    calls: dict[Location, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    inlined: dict[tuple[Location, str], "_Samples"] = field(
        default_factory=lambda: defaultdict(_Samples)
    )

    def walk(self) -> Iterator["_Samples"]:
        yield self
        for inner in self.inlined.values():
            yield from inner.walk()


def build_sample_profile(
    binary: Binary, ranges: Ints, branches: Ints, workers: Workers
) -> SampleProfile:
    """`ranges` has rows of first instruction, last instruction and count of straight-line
    execution; `branches` has rows of source, target and count, with -1 outside the binary.
    """
    ranges = ranges[(ranges[:, 0] >= 0) & (ranges[:, 0] <= ranges[:, 1])]
    functions, warnings = _read_sources(binary, ranges, branches, workers)
    tally = _Tally(FLOW_SENSITIVE_MARK in read_symbols(binary, c.SHT_SYMTAB).strings)
    tally.add_ranges(functions, ranges)
    tally.add_calls(functions, branches)
    profiles = {
        name: samples
        for name, samples in tally.profiles.items()
        if not name.startswith(AMBIGUOUS_PREFIXES)
    }
    if not profiles:
        raise BadInputError(
            f"{binary.path}: no profiled code has debug information; build it with -g"
        )
    if binary.section(".pseudo_probe"):
        warnings.append(
            f"{binary.path}: built with pseudo-probes, which a profile by lines does not match; "
            "build without -fpseudo-probe-for-profiling"
        )
    order = sorted(profiles, key=lambda name: (-profiles[name].total, name))
    lines = []
    for name in order:
        lines.append(f"{name}:{_count(profiles[name].total)}:{_count(profiles[name].head)}\n")
        lines += _format_body(profiles[name], " ")
    total = sum(samples.total for samples in profiles.values())
    share = _wrapped_share(list(profiles.values()))
    return SampleProfile(raw("".join(lines)), len(profiles), total, share, warnings)


def _read_sources(
    binary: Binary, ranges: Ints, branches: Ints, workers: Workers
) -> tuple[list[SourceFunction], list[str]]:
    sections = DebugSections(binary)
    addresses = np.unique(np.concatenate([ranges[:, :2].ravel(), branches[:, :2].ravel()]))
    try:
        if not sections[INFO]:
            raise BadInputError("no debug information; build it with -g, and do not strip it")
        found, problems = map_units("source lines", sections, addresses, map_functions, workers)
    except BadInputError as error:
        raise BadInputError(f"{binary.path}: {error}") from error
    functions = [function for unit in found for function in unit]
    warnings = [f"{binary.path}: no profile for {line}" for line in problems.describe()]
    if warnings and not functions:
        raise BadInputError(warnings[0])
    return functions, warnings


class _Tally:
    def __init__(self, flow_sensitive: bool) -> None:
        self.profiles: dict[str, _Samples] = defaultdict(_Samples)
        self._flow_sensitive = flow_sensitive

    def add_ranges(self, functions: list[SourceFunction], ranges: Ints) -> None:
        """Lines that never ran get a count of 0, which tells the compiler that they are cold."""
        bounds = np.concatenate([ranges[:, 0], ranges[:, 1] + 1])
        order = np.argsort(bounds)
        bounds = bounds[order]
        levels = np.append(0, np.concatenate([ranges[:, 2], -ranges[:, 2]])[order].cumsum())
        for function in functions:
            counts = levels[bounds.searchsorted(function.addresses, side="right")]
            if not counts.any():
                continue
            executed, hottest = Counter[Stack](), Counter[Stack]()
            for stack, size, count in zip(
                function.stacks, function.sizes.tolist(), counts.tolist()
            ):
                executed[stack] += size * count
                hottest[stack] = max(hottest[stack], count)
            for stack, count in hottest.items():
                samples = self._innermost(stack, executed[stack])
                location, copies = self._decode(stack[-1])
                samples.lines[location] = max(samples.lines[location], count * copies)

    def add_calls(self, functions: list[SourceFunction], branches: Ints) -> None:
        """Any branch to a function's entry is a call, so tail calls count too."""
        entries = {function.entry: _canonical(function.name) for function in functions}
        calls = branches[np.isin(branches[:, 1], list(entries)) & (branches[:, 2] > 0)]
        sources = set(calls[:, 0].tolist())
        stacks = {
            address: stack
            for function in functions
            for address, stack in zip(function.addresses.tolist(), function.stacks)
            if address in sources
        }
        for source, target, count in calls.tolist():
            self.profiles[entries[target]].head += count
            if source in stacks:
                samples = self._innermost(stacks[source], 0)
                location = self._decode(stacks[source][-1])[0]
                samples.calls[location][entries[target]] += count
                # Outside inlined code, llvm-profgen has a line run at least as often as its calls.
                least = samples.calls[location].total() if len(stacks[source]) == 1 else 0
                samples.lines[location] = max(samples.lines[location], least)

    def _innermost(self, stack: Stack, executed: int) -> _Samples:
        """The samples of the stack's last frame. Adds `executed` to each total on the way."""
        samples = self.profiles[_canonical(stack[0].function)]
        samples.total += executed
        for caller, callee in pairwise(stack):
            samples = samples.inlined[self._decode(caller)[0], _canonical(callee.function)]
            samples.total += executed
        return samples

    def _decode(self, frame: Frame) -> tuple[Location, int]:
        """The location, and how many copies of it unrolling or vectorizing made."""
        base, copies = frame.discriminator, 1
        if not self._flow_sensitive:
            base, rest = _take_component(base)
            copies = _take_component(rest)[0] or 1
        return (frame.line_offset & LINE_OFFSET_MASK, base), copies


def _take_component(bits: int) -> tuple[int, int]:
    """The lowest number packed in a discriminator, and the bits that follow it.

    A lone 1 bit stands for 0. Otherwise five bits of value follow a 0 bit, and the bit after them
    says whether seven more come.
    """
    if bits & 1:
        return 0, bits >> 1
    low = bits >> 1 & 0x1F
    if bits & 0x40:
        return low | (bits >> 7 & 0x7F) << 5, bits >> 14
    return low, bits >> 7


def _canonical(name: str) -> str:
    return CLONE_SUFFIX.sub("", name, count=1) if "." in name else name


def _count(count: int) -> int:
    return min(count, MAX_WRITTEN_COUNT)


def _format_body(samples: _Samples, indent: str) -> Iterator[str]:
    def label(location: Location) -> str:
        return indent + (f"{location[0]}.{location[1]}" if location[1] else str(location[0]))

    for location, count in sorted(samples.lines.items()):
        targets = sorted(samples.calls.get(location, {}).items(), key=lambda t: (-t[1], t[0]))
        calls = "".join(f" {name}:{_count(calls)}" for name, calls in targets)
        yield f"{label(location)}: {_count(count)}{calls}\n"
    for location, name in sorted(samples.inlined):
        inner = samples.inlined[location, name]
        if not name.startswith(AMBIGUOUS_PREFIXES):
            yield f"{label(location)}: {name}:{_count(inner.total)}\n"
            yield from _format_body(inner, indent + " ")


def _wrapped_share(profiles: list[_Samples]) -> float:
    wrapped = whole = 0
    for profile in profiles:
        for samples in profile.walk():
            whole += samples.lines.total()
            wrapped += sum(n for at, n in samples.lines.items() if at[0] >= FIRST_WRAPPED_OFFSET)
    return wrapped / whole if whole else 0.0
