"""The operations on one binary, each as the list of its phases."""

import os
from pathlib import Path

from bolt_py.elf.binary import Binary, parse_binary, read_binary
from bolt_py.elf.refusals import read_input
from bolt_py.elf.segment_builder import find_room
from bolt_py.errors import OutputError
from bolt_py.files import PathLike, check_outputs, open_output, write_binary
from bolt_py.instrumenter.build import build_instrumented, instrument_functions
from bolt_py.instrumenter.runtime import counter_path
from bolt_py.lift.program import read_program
from bolt_py.lift.selection import read_selection
from bolt_py.optimizer import fitness
from bolt_py.optimizer.budget import allot_room
from bolt_py.optimizer.build import build_optimized
from bolt_py.optimizer.callees import choose_inlining
from bolt_py.optimizer.functions import optimize_functions
from bolt_py.optimizer.policy import settle_policy
from bolt_py.optimizer.setting import Setting
from bolt_py.options import InstrumentOptions, OptimizeOptions
from bolt_py.profile.fitting import fit_profile, open_profile
from bolt_py.report import summary
from bolt_py.results import CheckResult, InstrumentResult, OptimizeResult
from bolt_py.safety.permits import find_permits
from bolt_py.workers import Progress, Workers, release_memory

OPTIMIZED_GROWTH, INSTRUMENTED_GROWTH = 2, 6  # Room to look for, as a multiple of the code.


def instrument(
    binary: PathLike,
    output: PathLike,
    options: InstrumentOptions | None = None,
    *,
    progress: Progress | None = None,
) -> InstrumentResult:
    """Write a copy of `binary` that counts its edges in `options.counter_file`."""
    options, output = options or InstrumentOptions(), Path(output)
    workers = Workers(options.thread_count, progress)
    check_outputs([output], [Path(binary)])
    _check_counter_file(options, output)
    elf = read_input(binary)
    room = _find_room(elf, INSTRUMENTED_GROWTH)
    permits = find_permits(read_program(elf, workers))
    selection = read_selection(permits.program, options.skip_functions, options.only_functions)
    work = instrument_functions(permits, selection, workers)
    data, warnings = build_instrumented(permits.program, work, options, room)
    result = summary.of_instrumenting(permits.program, work, options, selection.warnings + warnings)
    del permits, work  # The verifier needs the memory, and must not need anything else.
    release_memory()
    checked = _verify(elf, parse_binary(output, data), workers)  # Before anything is written.
    return summary.conclude(result, checked, write_binary(output, data, elf.path, privileged=False))


def optimize(
    binary: PathLike,
    profile: PathLike,
    output: PathLike,
    options: OptimizeOptions | None = None,
    *,
    progress: Progress | None = None,
) -> OptimizeResult:
    """Write a faster copy of `binary`. `profile` is fdata, a counter file or perf.data."""
    options, profile, output = options or OptimizeOptions(), Path(profile), Path(output)
    workers = Workers(options.thread_count, progress)
    inputs = [Path(binary), profile, *filter(None, [options.profiled_binary])]
    check_outputs([output, *filter(None, [options.report])], inputs)
    elf = read_input(binary)
    room = _find_room(elf, OPTIMIZED_GROWTH)
    source = open_profile(elf, profile, options, workers)  # Refuses a bad one early.
    program = read_program(elf, workers)
    permits = find_permits(program)  # From the bytes alone; the profile has no say.
    selection = read_selection(program, options.skip_functions, options.only_functions)
    fitted = fit_profile(program, profile, source, options, workers)
    del source
    policy = settle_policy(options, fitted, elf, room)
    inlining = choose_inlining(permits, fitted.records, selection, policy, workers)
    allotment = allot_room(program, fitted.records, selection, inlining, policy)
    setting = Setting(permits, policy, inlining, allotment)
    outcomes = optimize_functions(setting, fitted.records, selection, workers)
    judged = fitness.judge(program, fitted, outcomes, options)
    built = build_optimized(setting, selection, judged.outcomes, room, output, workers)
    result, heat = summary.of_optimizing(setting, selection, fitted, judged, built)
    rewritten, debug_files = built.binary, built.debug_files
    del program, permits, setting, fitted, outcomes, judged, built  # As above.
    checked = _verify(elf, rewritten, workers)  # Before anything is written.
    _write_files(debug_files)
    result = summary.conclude(result, checked, write_binary(output, rewritten.data, elf.path))
    if options.report:
        from bolt_py.report.html import render_report

        _write_files({options.report: render_report(elf.path.name, result, heat)})
    return result


def check(
    binary: PathLike,
    optimized: PathLike,
    *,
    thread_count: int | None = None,
    progress: Progress | None = None,
) -> CheckResult:
    """Verify an output against its input. Raises VerificationError if they disagree."""
    files = read_binary(Path(binary)), read_binary(Path(optimized))
    return _verify(*files, Workers(thread_count, progress))


def _check_counter_file(options: InstrumentOptions, output: Path) -> None:
    counter_file = os.fsdecode(counter_path(options))
    if not options.append_pid and os.path.realpath(counter_file) == os.path.realpath(output):
        raise OutputError(f"{output}: this output is also the counter file; choose another name")


def _find_room(binary: Binary, growth: int) -> tuple[int, int]:
    return find_room(binary, growth * sum(area.size for area in binary.code_areas))


def _verify(original: Binary, output: Binary, workers: Workers) -> CheckResult:
    from bolt_py.verify.check import verify

    verified = verify(original, output, workers)
    return CheckResult(instructions=verified.instructions, patches=verified.patches)


def _write_files(contents: dict[Path, bytes]) -> None:
    for path, content in contents.items():
        with open_output(path) as file:
            file.write(content)
