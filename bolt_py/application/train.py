"""From a binary and a command that uses it to an optimized binary."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bolt_py.application.launch import check_command
from bolt_py.application.stand_in import scratch_directory, stand_in
from bolt_py.errors import TrainingError
from bolt_py.files import PathLike, check_outputs
from bolt_py.lift.selection import SKIPPED
from bolt_py.merging import merge
from bolt_py.options import InstrumentOptions, OptimizeOptions
from bolt_py.pipeline import instrument, optimize
from bolt_py.results import InstrumentResult, OptimizeResult
from bolt_py.workers import Progress, Workers

NOTED_BYTES = 4096  # The C runtime brings a few tiny functions that are never instrumented.


def train_and_optimize(
    binary: PathLike,
    command: Sequence[str],
    output: PathLike,
    options: OptimizeOptions | None = None,
    *,
    save_profile: PathLike | None = None,
    progress: Progress | None = None,
) -> OptimizeResult:
    """Profile `binary` while `command` runs, and write a faster copy. `{}` stands for the binary.

    The command inherits the standard streams. Raises TrainingError, and writes nothing, if it
    fails or never runs the binary's code.
    """
    options, binary = options or OptimizeOptions(), Path(binary)
    check_command(command)
    check_outputs([Path(path) for path in (output, options.report, save_profile) if path], [binary])
    with scratch_directory() as scratch:
        instrumented, counters = scratch / "instrumented", scratch / "counters"
        counting = InstrumentOptions(
            counter_file=counters,
            skip_functions=options.skip_functions,
            thread_count=options.thread_count,
        )
        counted = instrument(binary, instrumented, counting, progress=progress)
        warnings = _train(binary, instrumented, command, counters, Workers(progress=progress))
        if save_profile:  # First, so that a long training run outlives a later failure.
            merge([counters], save_profile)
        result = optimize(binary, counters, output, options, progress=progress)
    return replace(result, warnings=warnings + _blind_spots(counted) + result.warnings)


def _train(
    binary: Path, instrumented: Path, command: Sequence[str], counters: Path, workers: Workers
) -> tuple[str, ...]:
    """Returns warnings."""
    with stand_in(binary, instrumented, command) as launch:
        workers.report("Training", 0, 1)
        ending = launch.run()
        workers.report("Training", 1, 1)
    if ending.status or not counters.exists():
        what = str(ending) if ending.status else f"never ran {binary}"
        parts = [f"the training command {what}, so nothing was written", *launch.warnings]
        raise TrainingError("; ".join(parts))
    return launch.warnings + ending.warnings


def _blind_spots(counted: InstrumentResult) -> tuple[str, ...]:
    left = [function for function in counted.left_alone if function.reason != SKIPPED]
    size = sum(function.size for function in left)
    if size < NOTED_BYTES:
        return ()
    largest = max(left, key=lambda function: function.size)
    return (
        f"{size:,} bytes of code could not be profiled, and stay in place; "
        f"the largest part is {largest.name}: {largest.reason}",
    )
