"""Sample profiles for clang and GCC, from counts by address. See docs/sample-profiles.md.

`ranges` has rows of first instruction, last instruction and count of straight-line execution.
`branches` has rows of source, target and count, with -1 outside the binary.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from bolt_py.arrays import Ints, ints, joined
from bolt_py.dwarf.samples import gcov
from bolt_py.dwarf.samples.contexts import count_lines_in_contexts, count_probes_in_contexts
from bolt_py.dwarf.samples.lines import count_lines, map_lines_for_clang, read_functions
from bolt_py.dwarf.samples.llvm_text import Record, context_records, flat_records, format_records
from bolt_py.dwarf.samples.model import Samples
from bolt_py.dwarf.samples.probes import count_probes, has_probes, read_probes
from bolt_py.dwarf.samples.tail_calls import TailCalls
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import raw
from bolt_py.errors import BadInputError
from bolt_py.lift.program import Program
from bolt_py.profile.contexts.unwinder import ContextCounts
from bolt_py.workers import Workers

FIRST_WRAPPED_OFFSET = 0x8000
DEFAULT_GCOV_VERSION = 2


@dataclass(frozen=True)
class SampleProfile:
    content: bytes
    functions: int  # One for each context, if it has them.
    wrapped_share: float  # Of the counts on lines, the part whose line offset is negative.
    warnings: list[str]


def build_sample_profile(
    binary: Binary, ranges: Ints, branches: Ints, workers: Workers
) -> SampleProfile:
    """For clang, by pseudo-probes if the binary has them."""
    if has_probes(binary):
        probes = read_probes(binary, _addresses(ranges, branches))
        records = flat_records(count_probes(probes, ranges, branches))
        return _for_clang(binary, records, probes.checksums, [])
    functions, warnings = read_functions(binary, _addresses(ranges, branches), workers)
    profiles = count_lines(map_lines_for_clang(binary, functions), ranges, branches)
    return _for_clang(binary, flat_records(profiles), {}, warnings)


def build_context_profile(
    program: Program, counts: ContextCounts, workers: Workers
) -> SampleProfile:
    """The same, with each calling context apart."""
    binary, warnings, checksums = program.binary, list[str](), dict[str, int]()
    counted = _addresses(counts.ranges[:, 1:], counts.calls[:, 1:])
    addresses = joined([counted, ints(counts.sites)])
    if has_probes(binary):
        probes = read_probes(binary, addresses)
        tail_calls = TailCalls(program, counts.calls[:, 1:3])
        profiles = count_probes_in_contexts(probes, counts, tail_calls)
        checksums = probes.checksums
    else:
        functions, warnings = read_functions(binary, addresses, workers)
        profiles = count_lines_in_contexts(map_lines_for_clang(binary, functions), counts)
    profiles.merge_cold()
    return _for_clang(binary, context_records(profiles), checksums, warnings)


def build_gcov_profile(
    binary: Binary, ranges: Ints, branches: Ints, version: int | None, workers: Workers
) -> SampleProfile:
    """For GCC, by default in the version that the binary's own compiler reads."""
    functions, warnings = read_functions(binary, _addresses(ranges, branches), workers)
    release = gcov.gcc_release(functions)
    if version is None and release is None:
        warnings.append(
            f"{binary.path}: its profiled code was not compiled by GCC; writing version "
            f"{DEFAULT_GCOV_VERSION} of the format, unless -gcov-version names another"
        )
    version = version or (gcov.version_for(release) if release else DEFAULT_GCOV_VERSION)
    has_discriminators = version > 1 and (release or 0) >= gcov.FIRST_WITH_DISCRIMINATORS
    code = gcov.map_lines_for_gcc(binary, functions, has_discriminators)
    profiles = count_lines(code, ranges, branches)
    share = _wrapped_share(binary, profiles.values(), "debug information; build it with -g")
    return SampleProfile(gcov.pack_gcov(profiles, version), len(profiles), share, warnings)


def _addresses(ranges: Ints, branches: Ints) -> Ints:
    return joined([ranges[:, :2].ravel(), branches[:, :2].ravel()])


def _for_clang(
    binary: Binary, records: list[Record], checksums: dict[str, int], warnings: list[str]
) -> SampleProfile:
    needed = "debug information; build it with -g"
    if has_probes(binary):
        needed = "pseudo-probes; build all of it with -fpseudo-probe-for-profiling, or none"
    share = _wrapped_share(binary, [samples for _, _, samples in records], needed)
    text = raw(format_records(records, checksums))
    return SampleProfile(text, len(records), share, warnings)


def _wrapped_share(binary: Binary, profiles: Iterable[Samples], needed: str) -> float:
    """Raises if nothing was counted, for lack of what is `needed`."""
    total = wrapped = whole = 0
    for profile in profiles:
        total += profile.total
        for samples in profile.walk():
            whole += samples.lines.total()
            wrapped += sum(n for at, n in samples.lines.items() if at[0] >= FIRST_WRAPPED_OFFSET)
    if not total:
        raise BadInputError(f"{binary.path}: no profiled code has {needed}")
    return wrapped / whole if whole else 0.0
