"""The operations on one binary, each as the list of its phases."""

import os
from pathlib import Path

from bolt_py.elf.binary import Binary, parse_binary, read_binary
from bolt_py.elf.refusals import read_input
from bolt_py.elf.segment_builder import find_room
from bolt_py.errors import BadInputError, OutputError, UnsupportedError
from bolt_py.files import PathLike, check_outputs, open_output
from bolt_py.instrumenter.build import build_instrumented, instrument_functions
from bolt_py.instrumenter.runtime import counter_path
from bolt_py.lift.program import Program, read_program
from bolt_py.optimizer import fitness
from bolt_py.optimizer.build import build_optimized
from bolt_py.optimizer.functions import optimize_functions
from bolt_py.options import InstrumentOptions, OptimizeOptions
from bolt_py.profile import sources
from bolt_py.profile.addresses import undescribed_warnings
from bolt_py.profile.counts import group_records
from bolt_py.profile.model import Recording
from bolt_py.report import statistics
from bolt_py.results import (
    CheckResult,
    InstrumentResult,
    OptimizeResult,
)
from bolt_py.workers import Progress, Workers

OPTIMIZED_GROWTH, INSTRUMENTED_GROWTH = 2, 6  # Room to look for, as a multiple of the code.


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
    elf = read_input(binary)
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
    elf = read_input(binary)
    room = _find_room(elf, OPTIMIZED_GROWTH)
    source = sources.read_source(elf, profile, options.ignore_build_id, workers)
    warnings = list(source.warnings) if isinstance(source, Recording) else []
    program = read_program(elf, workers)
    counts = sources.apply_source(program, source, workers).bounded()
    del source
    warnings += undescribed_warnings(counts)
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
