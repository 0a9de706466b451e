"""LLVM's text format for sample profiles, flat or with a context for each function."""

from collections.abc import Iterator, Mapping

from bolt_py.dwarf.samples.contexts import ContextProfiles
from bolt_py.dwarf.samples.model import Location, Profiles, Samples

MAX_WRITTEN_COUNT = 2**64 - 1
WAS_INLINED = 1  # Of a context's attributes.
# Every unit has its own functions of these names, so their counts would be mixed up.
AMBIGUOUS_PREFIXES = ("__cxx_global_var_init", "__tls_init")

Record = tuple[str, str, Samples]  # A heading, the function's name, and its counts.


def flat_records(profiles: Profiles) -> list[Record]:
    return _in_order([(name, name, samples) for name, samples in profiles.items()])


def context_records(profiles: ContextProfiles) -> list[Record]:
    records = []
    for (context, name), samples in profiles.instances.items():
        callers = [f"{caller}:{_label(at)} @ " for caller, at in profiles.places(context)]
        records.append((f"[{''.join(callers)}{name}]", name, samples))
    return _in_order(records)


def _in_order(records: list[Record]) -> list[Record]:
    records = [record for record in records if not record[1].startswith(AMBIGUOUS_PREFIXES)]
    return sorted(records, key=lambda record: (-record[2].total, record[0]))


def format_records(records: list[Record], checksums: Mapping[str, int]) -> str:
    """Only a profile by probes has checksums."""
    lines = []
    for heading, name, samples in records:
        lines.append(f"{heading}:{_count(samples.total)}:{_count(samples.head)}\n")
        lines += _format_body(name, samples, checksums, " ")
    return "".join(lines)


def _format_body(
    name: str, samples: Samples, checksums: Mapping[str, int], indent: str
) -> Iterator[str]:
    for location, count in sorted(samples.lines.items()):
        targets = sorted(samples.calls.get(location, {}).items(), key=lambda t: (-t[1], t[0]))
        calls = "".join(f" {callee}:{_count(calls)}" for callee, calls in targets)
        yield f"{indent}{_label(location)}: {_count(count)}{calls}\n"
    for location, callee in sorted(samples.inlined):
        inner = samples.inlined[location, callee]
        if not callee.startswith(AMBIGUOUS_PREFIXES):
            yield f"{indent}{_label(location)}: {callee}:{_count(inner.total)}\n"
            yield from _format_body(callee, inner, checksums, indent + " ")
    if name in checksums:
        yield f"{indent}!CFGChecksum: {checksums[name]}\n"
    if samples.was_inlined:
        yield f"{indent}!Attributes: {WAS_INLINED}\n"


def _label(location: Location) -> str:
    return f"{location[0]}.{location[1]}" if location[1] else str(location[0])


def _count(count: int) -> int:
    return min(count, MAX_WRITTEN_COUNT)
