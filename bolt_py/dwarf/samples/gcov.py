"""The AutoFDO profile that `gcc -fauto-profile` reads. See docs/sample-profiles.md.

After a header come sections, each with a tag and a length: the names, the functions, and an empty
list of modules. Version 3 has a summary before them.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator

import numpy as np

from bolt_py.dwarf.samples.lines import Line, LineMap, map_lines
from bolt_py.dwarf.samples.model import (
    LINE_OFFSET_MASK,
    Location,
    Profiles,
    Samples,
    hottest_counts,
)
from bolt_py.dwarf.source_map import SourceFunction, Stack
from bolt_py.elf.binary import Binary
from bolt_py.elf.debug_file import find_symbols
from bolt_py.elf.headers import raw

MAGIC = 0x67636461
SUMMARY, NAMES, FUNCTIONS, MODULES, WORKING_SETS = (tag << 24 for tag in b"\xa8\xaa\xac\xae\xaf")
FIRST_RELEASES = {1: 5, 2: 12, 3: 16}  # For each version, the first GCC that reads it.
FIRST_WITH_DISCRIMINATORS = 13
PRODUCER = re.compile(r"GNU [^\d\s]\S* (\d{1,4})\.\d")  # As in "GNU C17 12.2.0 -O2".
CALL_TARGETS = 7  # The kind of a histogram. GCC passes over it.
NO_FILE = 0xFFFFFFFF
MAX_WRITTEN_COUNT = 2**60  # GCC's counts have 61 bits.
WORKING_SET_SHARES = [1_000_000 * step // 128 for step in range(1, 128)] + [999_000]
SUMMARY_SHARES = [10_000, *range(100_000, 1_000_000, 100_000), 950_000, 990_000, 999_000]
SUMMARY_SHARES += [999_900, 999_990, 999_999]


def gcc_release(functions: list[SourceFunction]) -> int | None:
    """The major version of the GCC that compiled most of the functions."""
    found = Counter(int(m[1]) for each in functions if (m := PRODUCER.match(each.producer)))
    return max(found, key=found.__getitem__, default=None)


def version_for(release: int) -> int:
    return max((v for v, first in FIRST_RELEASES.items() if first <= release), default=1)


def map_lines_for_gcc(
    binary: Binary, functions: list[SourceFunction], has_discriminators: bool
) -> LineMap:
    """GCC knows a function by its symbol, up to any dot. DWARF lacks that for some C++ ones."""
    symbols = find_symbols(binary)
    wanted = symbols.is_function & np.isin(symbols.values, [each.entry for each in functions])
    names: dict[int, list[str]] = {function.entry: [] for function in functions}
    for index in np.flatnonzero(wanted).tolist():
        names[int(symbols.values[index])].append(symbols.name(index))
    renamed, entries = [], {}
    for function in functions:
        own = [name.partition(".")[0] for name in names[function.entry]]
        name = function.name if function.name in own or not own else own[0]
        if name != function.name:
            stacks = [(stack[0]._replace(function=name), *stack[1:]) for stack in function.stacks]
            function = function._replace(stacks=stacks)
        renamed.append(function)
        # A part that was split off is entered from its own function, which is no new call of it.
        if not any(".part." in symbol for symbol in names[function.entry]):
            entries[function.entry] = name.partition(".")[0]

    def describe(stack: Stack) -> Line:
        places = []
        for (name, offset, discriminator), inner in zip(stack, [*stack[1:], None]):
            # Such a part, inlined again, looks like a call of the function from its first line.
            if offset or not inner or inner.function != name:
                kept = discriminator & 0xFFFF if has_discriminators else 0
                places.append((name.partition(".")[0], (offset & LINE_OFFSET_MASK, kept)))
        return Line(tuple(places), 1)

    return map_lines(renamed, describe, entries)


def pack_gcov(profiles: Profiles, version: int) -> bytes:
    everything = [inner for samples in profiles.values() for inner in samples.walk()]
    names = {"", *profiles}  # GCC takes the first name to be none.
    for samples in everything:
        names.update((name for _, name in samples.inlined), *samples.calls.values())
    numbers = {name: number for number, name in enumerate(sorted(names))}
    counts = [count for samples in everything for count in samples.lines.values()]
    parts = [_words(MAGIC, version, 0)]
    if version >= 3:
        parts.append(_summary(profiles, counts))
    parts.append(_section(NAMES, _names(list(numbers), version)))
    functions = [_words(len(profiles))]
    for name, samples in sorted(profiles.items()):
        functions.append(_counters(samples.head, *[0] * (version >= 3)))  # No time of first call.
        functions += _function(name, samples, numbers)
    parts += [_section(FUNCTIONS, b"".join(functions)), _section(MODULES, _words(0))]
    sets = hottest_counts(counts, sorted(WORKING_SET_SHARES))  # For GCC 8 and older.
    parts.append(_section(WORKING_SETS, b"".join(_words(n) + _counters(x) for x, n in sets)))
    return b"".join(parts)


def _summary(profiles: Profiles, counts: list[int]) -> bytes:
    most_calls = max(samples.head for samples in profiles.values())
    sums = sum(counts), max(counts, default=0), most_calls, len(counts), len(profiles)
    rows = zip(SUMMARY_SHARES, hottest_counts(counts, SUMMARY_SHARES))
    table = b"".join(_words(share) + _counters(*hottest) for share, hottest in rows)
    return _words(SUMMARY) + _counters(*sums, len(SUMMARY_SHARES)) + table


def _names(names: list[str], version: int) -> bytes:
    parts = [_words(0)] * (version >= 3) + [_words(len(names))]  # No source files.
    for name in names:
        data = raw(name) + b"\0"
        if version == 1:
            data += bytes(-len(data) % 4)
        parts += [_words(len(data) // 4 if version == 1 else len(data)), data]
        parts += [_words(NO_FILE)] * (version >= 3)
    return b"".join(parts)


def _function(name: str, samples: Samples, numbers: dict[str, int]) -> Iterator[bytes]:
    yield _words(numbers[name], len(samples.lines), len(samples.inlined))
    for location, count in sorted(samples.lines.items()):
        targets = sorted(samples.calls.get(location, {}).items())
        yield _words(_offset(location), len(targets)) + _counters(count)
        for callee, calls in targets:
            yield _words(CALL_TARGETS) + _counters(numbers[callee], calls)
    for location, callee in sorted(samples.inlined):
        yield _words(_offset(location))
        yield from _function(callee, samples.inlined[location, callee], numbers)


def _offset(location: Location) -> int:
    return location[0] << 16 | location[1]


def _section(tag: int, content: bytes) -> bytes:
    return _words(tag, len(content) // 4) + content


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def _counters(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *(min(value, MAX_WRITTEN_COUNT) for value in values))
