"""The operation behind `perf2bolt`, as the list of its phases."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bolt_py.elf.binary import Binary, read_binary
from bolt_py.elf.refusals import check_supported
from bolt_py.errors import BadInputError
from bolt_py.files import PathLike, as_paths, check_outputs, open_output
from bolt_py.ir.reasons import Reason
from bolt_py.lift.program import Program, read_program
from bolt_py.options import AggregateOptions
from bolt_py.origin.image import as_original
from bolt_py.profile import sources
from bolt_py.profile.addresses import AddressProfile, names_of, to_names, undescribed_warnings
from bolt_py.profile.contexts.unwinder import ContextCounts
from bolt_py.profile.execution import counted_execution, recorded_execution
from bolt_py.profile.formats.fdata import write_fdata
from bolt_py.profile.model import Recording
from bolt_py.profile.perf.findings import HOW_TO_RECORD_CONTEXTS
from bolt_py.profile.traces import Aggregation, aggregate_recording
from bolt_py.results import AggregateResult
from bolt_py.workers import Progress, Workers

if TYPE_CHECKING:
    from bolt_py.dwarf.sample_profile import SampleProfile

MAX_MISMATCHING_SHARE = 0.1


def aggregate(
    binary: PathLike,
    recordings: Sequence[PathLike],
    output: PathLike,
    options: AggregateOptions | None = None,
    *,
    progress: Progress | None = None,
) -> AggregateResult:
    """Turn recordings of `binary` into fdata, or into a sample profile for a compiler."""
    options, paths = options or AggregateOptions(), as_paths(recordings)
    workers = Workers(options.thread_count, progress)
    _check_options(options)
    check_outputs([Path(output)], [Path(binary), *paths])
    recorded = read_binary(Path(binary))
    elf = as_original(recorded)
    if elf is recorded:
        check_supported(elf)
    build = sources.build_of(recorded, elf)
    is_recorded, contexts = _are_recordings(paths, options), None
    if options.context_sensitive:
        program = read_program(elf, workers)
        recording, contexts = sources.read_contexts(recorded, program, paths, options, workers)
    else:  # The recordings first: the program takes longer, and they may be of another.
        recording = Recording()
        if is_recorded:
            recording = sources.read_recordings(recorded, paths, options, workers)
        program = read_program(elf, workers)
    if is_recorded:
        found, warnings = aggregate_recording(program, recording, workers), recording.warnings
    else:
        counted, warnings = sources.read_counted(program, build, paths, options, workers)
        found = Aggregation(counted)
    if found.profile.total <= found.profile.unmatched:
        raise BadInputError(f"{paths[0]}: {_why_nothing_fits(elf, found.profile, is_recorded)}")
    warnings, wrapped_share = warnings + _trace_warnings(found), None
    with open_output(Path(output)) as file:
        if options.format == "fdata":
            named = to_names(found.profile, names_of(program))
            write_fdata(named, file, [build] if build else [])
            records = len(named.branches) + len(named.samples)
        else:
            samples = _for_compiler(program, recording, found.profile, contexts, options, workers)
            file.write(samples.content)
            records, wrapped_share = samples.functions, samples.wrapped_share
            warnings += samples.warnings
    return AggregateResult(
        samples=recording.samples,
        entries=recording.entries,
        ignored=recording.ignored,
        traces=found.traces,
        mismatching=found.mismatching,
        out_of_range=found.out_of_range,
        has_branches=not found.profile.is_sampled,
        records=records,
        wrapped_share=wrapped_share,
        warnings=tuple(warnings),
    )


def _check_options(options: AggregateOptions) -> None:
    if options.format not in ("fdata", "llvm-sample", "gcov"):
        raise BadInputError(f"the format is fdata, llvm-sample or gcov, not {options.format!r}")
    if options.context_sensitive and options.format != "llvm-sample":
        raise BadInputError("-context-sensitive needs --profile-format=llvm-sample")
    if options.context_sensitive and options.basic_events:
        raise BadInputError("-context-sensitive needs the branch stacks, which -ba leaves out")
    if options.gcov_version is not None and options.format != "gcov":
        raise BadInputError("-gcov-version needs --profile-format=gcov")
    if options.gcov_version not in (None, 1, 2, 3):
        raise BadInputError(
            "-gcov-version is 1 for GCC 11 and older, 2 for GCC 12 to 15, or 3 for GCC 16; "
            f"not {options.gcov_version}"
        )


def _are_recordings(paths: Sequence[Path], options: AggregateOptions) -> bool:
    """Whether the files count by address. A compiler's profile can also be made of counts."""
    kinds = {sources.kind_of(path, sources.Kind.PERF_DATA): path for path in paths}
    if sources.Kind.COUNTERS in kinds and options.format == "fdata":
        raise BadInputError(
            "a counter file needs no conversion: bolt -data reads it, and merge-fdata makes fdata"
        )
    others = [path for kind, path in kinds.items() if kind is not sources.Kind.PERF_DATA]
    if options.context_sensitive and (others or options.pre_aggregated):
        raise BadInputError(
            f"{[*others, *paths][0]}: not a perf recording, so it has no call chains or branch "
            f"stacks; {HOW_TO_RECORD_CONTEXTS}"
        )
    return options.pre_aggregated or sources.Kind.PERF_DATA in kinds or options.format == "fdata"


def _for_compiler(
    program: Program,
    recording: Recording,
    profile: AddressProfile,
    contexts: ContextCounts | None,
    options: AggregateOptions,
    workers: Workers,
) -> "SampleProfile":
    from bolt_py.dwarf import sample_profile  # Only they need pyelftools, which is slow to import.

    if contexts:
        return sample_profile.build_context_profile(program, contexts, workers)
    if len(recording.traces):
        ran = recorded_execution(recording)
    else:
        ran = counted_execution(program, profile.bounded(), workers)
    if options.format == "gcov":
        return sample_profile.build_gcov_profile(
            program.binary, *ran, options.gcov_version, workers
        )
    return sample_profile.build_sample_profile(program.binary, *ran, workers)


def _why_nothing_fits(elf: Binary, profile: AddressProfile, is_recorded: bool) -> str:
    start = f"no sample lies in a function of {elf.path}"
    if profile.undescribed:
        return f"{start}: no symbol or FDE describes the sampled code; use the unstripped file"
    if profile.unmatched:
        return f"{start}: it has none of the profile's names; is it stripped, or another program?"
    if is_recorded:
        return f"{start}: the addresses are not link-time addresses of its code, or only returns"
    return f"{start}: the profile's counts are all 0"


def _trace_warnings(found: Aggregation) -> list[str]:
    warnings = undescribed_warnings(found.profile)
    # Every program has a few of those in its start-up code.
    doubts = [f"{at}: {why}" for at, why in found.doubts.items() if why != Reason.UNBOUNDED.value]
    if doubts:
        warnings.append(f"{len(doubts)} functions were left alone, such as {'; '.join(doubts[:3])}")
    if found.mismatching > MAX_MISMATCHING_SHARE * found.traces:
        share = found.mismatching / found.traces
        warnings.append(f"{share:.1%} of the traces do not fit the code; is this the same build?")
    return warnings
