"""The operations, each as the list of its phases."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from bolt_py.counting.build import build_instrumented, instrument_functions
from bolt_py.counting.runtime import counter_path
from bolt_py.elf.binary import Binary, parse_binary, read_binary
from bolt_py.elf.segment_builder import find_room
from bolt_py.errors import BadInputError, OutputError, UnsupportedError
from bolt_py.files import check_outputs, open_output
from bolt_py.lift.program import Program, check_supported, read_program
from bolt_py.lift.regions import UNBOUNDED
from bolt_py.options import AggregateOptions, InstrumentOptions, OptimizeOptions
from bolt_py.profile import sources
from bolt_py.profile.addresses import AddressProfile, names_of, to_names
from bolt_py.profile.counts import group_records
from bolt_py.profile.execution import counted_execution, recorded_execution
from bolt_py.profile.fdata import write_fdata
from bolt_py.profile.model import Recording
from bolt_py.profile.traces import Aggregation, aggregate_recording
from bolt_py.reorder import fitness
from bolt_py.reorder.build import build_optimized
from bolt_py.reorder.functions import optimize_functions
from bolt_py.report import statistics
from bolt_py.results import (
    AggregateResult,
    CheckResult,
    InstrumentResult,
    MergeResult,
    OptimizeResult,
)
from bolt_py.workers import Progress, Workers

PathLike = str | os.PathLike[str]
OPTIMIZED_GROWTH, INSTRUMENTED_GROWTH = 2, 6  # Room to look for, as a multiple of the code.
MAX_MISMATCHING_SHARE = 0.1
NOTED_UNDESCRIBED_SHARE = 0.01


def aggregate(
    binary: PathLike,
    recordings: Sequence[PathLike],
    output: PathLike,
    options: AggregateOptions | None = None,
    *,
    progress: Progress | None = None,
) -> AggregateResult:
    """Turn recordings of `binary` into fdata, or into a sample profile for the compiler."""
    options, paths = options or AggregateOptions(), _paths(recordings)
    workers = Workers(options.thread_count, progress)
    check_outputs([Path(output)], [Path(binary), *paths])
    elf = _read_input(binary)
    kinds = {sources.kind_of(path, sources.Kind.PERF_DATA) for path in paths}
    for_compiler = options.format == "llvm-sample"
    if sources.Kind.COUNTERS in kinds and not for_compiler:
        raise BadInputError(
            "a counter file needs no conversion: bolt -data reads it, and merge-fdata makes fdata"
        )
    is_recorded = options.pre_aggregated or sources.Kind.PERF_DATA in kinds or not for_compiler
    recording = (
        sources.read_recordings(elf, paths, options, workers) if is_recorded else Recording()
    )
    program = read_program(elf, workers)
    if is_recorded:
        found = aggregate_recording(program, recording, workers)
    else:
        found = Aggregation(sources.read_counted(program, paths, options, workers), 0, 0, 0, {})
    if not found.profile.total > found.profile.unmatched:
        raise BadInputError(f"{paths[0]}: no sample lies in a function of {elf.path}")
    warnings, wrapped_share = recording.warnings + _trace_warnings(found), None
    with open_output(Path(output)) as file:
        if for_compiler:
            from bolt_py.debug.sample_profile import build_sample_profile

            if len(recording.traces):
                ranges, branches = recorded_execution(recording)
            else:
                ranges, branches = counted_execution(program, found.profile.bounded(), workers)
            samples = build_sample_profile(elf, ranges, branches, workers)
            file.write(samples.text)
            records, wrapped_share = samples.functions, samples.wrapped_share
            warnings += samples.warnings
        else:
            named = to_names(found.profile, names_of(program))
            write_fdata(named, file)
            records = len(named.branches) + len(named.samples)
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


def instrument(
    binary: PathLike,
    output: PathLike,
    options: InstrumentOptions | None = None,
    *,
    progress: Progress | None = None,
) -> InstrumentResult:
    """Write a copy of `binary` that counts its edges in `options.counter_file`."""
    options = options or InstrumentOptions()
    workers = Workers(options.thread_count, progress)
    check_outputs([Path(output)], [Path(binary)])
    counter_file = os.fsdecode(counter_path(options))
    if not options.append_pid and os.path.realpath(counter_file) == os.path.realpath(output):
        raise OutputError(f"{output}: this output is also the counter file; choose another name")
    elf = _read_input(binary)
    room = _find_room(elf, INSTRUMENTED_GROWTH)
    program = read_program(elf, workers)
    work = instrument_functions(program, options, workers)
    data, warnings = build_instrumented(program, work, options, room)
    _write_binary(elf, Path(output), data)
    return InstrumentResult(
        functions=len(work.functions.fragments),
        counters=work.functions.counters,
        counter_file=counter_file,
        left_alone=tuple(
            statistics.describe_function(program, index, reason=reason)
            for index, reason in sorted(work.functions.doubts.items())
        ),
        warnings=tuple(warnings + _frame_warnings(program)),
    )


def merge(
    profiles: Sequence[PathLike], output: PathLike | BinaryIO, *, progress: Progress | None = None
) -> MergeResult:
    """Add up fdata and counter files, or directories of them, as fdata."""
    paths = sources.list_profiles(_paths(profiles))
    if isinstance(output, str | os.PathLike):
        check_outputs([Path(output)], paths)
    merged = sources.merge_profiles(paths, Workers(1, progress))
    if merged.is_empty:
        raise BadInputError(f"{paths[0]}: the profiles hold no counts")
    if isinstance(output, str | os.PathLike):
        with open_output(Path(output)) as file:
            write_fdata(merged, file)
    else:
        write_fdata(merged, output)
    return MergeResult(files=len(paths), records=len(merged.branches) + len(merged.samples))


def optimize(
    binary: PathLike,
    profile: PathLike,
    output: PathLike,
    options: OptimizeOptions | None = None,
    *,
    progress: Progress | None = None,
) -> OptimizeResult:
    """Write a faster copy of `binary`. `profile` is fdata, a counter file or perf.data."""
    options, profile = options or OptimizeOptions(), Path(profile)
    workers = Workers(options.thread_count, progress)
    check_outputs([Path(output), *filter(None, [options.report])], [Path(binary), profile])
    elf = _read_input(binary)
    room = _find_room(elf, OPTIMIZED_GROWTH)
    source = sources.read_source(elf, profile, options.ignore_build_id, workers)
    warnings = list(source.warnings) if isinstance(source, Recording) else []
    program = read_program(elf, workers)
    counts = sources.apply_source(program, source, workers).bounded()
    del source
    warnings += _undescribed_warnings(counts)
    if not counts.total:
        hint = f": {warnings[-1]}" if counts.undescribed else ""
        raise BadInputError(f"{profile}: the profile holds no counts for {elf.path}{hint}")
    records = group_records(program, counts)
    outcomes = optimize_functions(program, records, options, counts.is_sampled, workers)
    stale = fitness.stale_share(counts, records, outcomes)
    warnings += fitness.check_stale(program, profile, stale, options.ignore_build_id)
    warnings += fitness.check_thin(profile, counts) + _frame_warnings(program)
    outcomes, spared = fitness.spare_laid_out(profile, outcomes)
    warnings += spared
    moved = [outcome for outcome in outcomes if not outcome.reason]
    if not moved:
        reason = outcomes[0].reason if outcomes else "the profile names none of them"
        raise UnsupportedError(f"{elf.path}: no function can be moved: {reason}")
    built = build_optimized(program, outcomes, options, counts.is_sampled, room, workers)
    shares = {index: weight / counts.total for index, weight in records.weights.items()}
    functions = statistics.list_functions(program, outcomes, built.placement, shares)
    heat = statistics.gather_heat(moved, built.placement)
    del program  # The verifier needs the memory, and must not need anything else.
    checked = _verify(elf, parse_binary(Path(output), built.data), workers)  # Before writing.
    result = OptimizeResult(
        functions=functions,
        functions_moved=len(moved),
        bytes_moved=built.placement.end - built.placement.start,
        coverage=sum(shares[outcome.index] for outcome in moved),
        stale_share=stale,
        estimated=counts.is_sampled,
        before=statistics.sum_branches(outcome.before for outcome in moved),
        after=statistics.sum_branches(outcome.after for outcome in moved),
        footprint_before=statistics.measure_footprint(heat.old_addresses, heat),
        footprint_after=statistics.measure_footprint(heat.new_addresses, heat),
        input_size=len(elf.data),
        output_size=len(built.data),
        checked=checked,
        warnings=tuple(warnings + built.warnings),
    )
    _write_binary(elf, Path(output), built.data)
    if options.report:
        from bolt_py.report.html import render_report

        with open_output(options.report) as file:
            file.write(render_report(elf.path.name, result, heat))
    return result


def check(
    binary: PathLike,
    optimized: PathLike,
    *,
    thread_count: int | None = None,
    progress: Progress | None = None,
) -> CheckResult:
    """Verify an optimized file against its input. Raises VerificationError if they disagree."""
    files = read_binary(Path(binary)), read_binary(Path(optimized))
    return _verify(*files, Workers(thread_count, progress))


def _paths(paths: Sequence[PathLike]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not listed:
        raise BadInputError("no profile was given")
    return [Path(path) for path in listed]


def _read_input(path: PathLike) -> Binary:
    binary = read_binary(Path(path))
    check_supported(binary)
    return binary


def _find_room(binary: Binary, growth: int) -> tuple[int, int]:
    return find_room(binary, growth * sum(area.size for area in binary.code_areas))


def _verify(original: Binary, output: Binary, workers: Workers) -> CheckResult:
    from bolt_py.verify.check import verify

    verified = verify(original, output, workers)
    return CheckResult(instructions=verified.instructions, patches=verified.patches)


def _write_binary(original: Binary, path: Path, data: bytes) -> None:
    with open_output(path, original.path.stat().st_mode & 0o777 | 0o200) as file:
        file.write(data)


def _frame_warnings(program: Program) -> list[str]:
    problems = program.frame.problems
    return (
        [f"{len(problems)} unwind records were passed over; first: {problems[0]}"]
        if problems
        else []
    )


def _undescribed_warnings(profile: AddressProfile) -> list[str]:
    share = profile.undescribed / max(1, profile.undescribed + profile.total)
    if share < NOTED_UNDESCRIBED_SHARE:
        return []
    return [
        f"{share:.1%} of the recording is in code that has neither a symbol nor an FDE, and "
        "cannot move; use the file as it was before stripping"
    ]


def _trace_warnings(found: Aggregation) -> list[str]:
    warnings = _undescribed_warnings(found.profile)
    # Every program has a few of those in its start-up code.
    if doubts := [f"{name}: {why}" for name, why in found.doubts.items() if why != UNBOUNDED]:
        warnings.append(f"{len(doubts)} functions were left alone, such as {'; '.join(doubts[:3])}")
    if found.mismatching > MAX_MISMATCHING_SHARE * found.traces:
        share = found.mismatching / found.traces
        warnings.append(f"{share:.1%} of the traces do not fit the code; is this the same build?")
    return warnings
