"""From a binary and a command that uses it to an optimized binary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bolt_py.application.launch import Command, as_words
from bolt_py.application.scratch import Counters, reachable_directory, scratch_directory
from bolt_py.application.stand_in import stand_in
from bolt_py.application.usage import observe
from bolt_py.arrays import find_range, ints
from bolt_py.elf.binary import read_binary
from bolt_py.elf.refusals import describe_unknown_code
from bolt_py.errors import BadInputError, TrainingError
from bolt_py.files import PathLike, check_outputs, open_output
from bolt_py.merging import merge
from bolt_py.options import InstrumentOptions, OptimizeOptions, is_package
from bolt_py.pipeline import instrument, optimize
from bolt_py.report.advice import MIN_SAMPLES
from bolt_py.results import InstrumentResult, OptimizeResult
from bolt_py.workers import Progress, Workers


def train_and_optimize(
    binary: PathLike,
    command: Command,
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
    options, binary, workers = options or OptimizeOptions(), Path(binary), Workers(1, progress)
    words = as_words(command)
    if is_package(binary):
        raise BadInputError(f"{binary}: a tree or a wheel is a job for optimize_application")
    check_outputs([Path(path) for path in (output, options.report, save_profile) if path], [binary])
    with scratch_directory() as scratch, reachable_directory() as reachable:
        instrumented, page = scratch / "instrumented", scratch / "page"
        counters = Counters(reachable)
        profile = counters.create()
        counted = instrument(binary, instrumented, counting(options, profile), progress=progress)
        with stand_in(binary, instrumented, words, counters) as launch:
            workers.report("Training", 0, 1)
            usage = observe(launch)
            workers.report("Training", 1, 1)
        if usage.ending.status:
            raise training_failure(str(usage.ending), launch.warnings)
        if not profile.stat().st_size:
            was_loaded = str(binary.resolve()) in usage.samples and not launch.warnings
            what = f"never ran {'any code that can be counted in ' * was_loaded}{binary}"
            unknown = describe_unknown_code(read_binary(binary))
            raise training_failure(what, [*filter(None, [unknown]), *launch.warnings])
        if save_profile:  # First, so that a long training run outlives a later failure.
            merge([profile], save_profile)
        to_page = replace(options, report=options.report and page, profiled_binary=None)
        result = optimize(binary, profile, output, to_page, progress=progress)
        samples = usage.samples_in([binary.resolve()])
        warnings = launch.warnings + usage.warnings
        result = replace(
            result,
            uncounted_time=share_of_uncounted(instrumented, samples, counted),
            time=usage.summarize([binary.resolve()]),
            warnings=warnings + result.warnings,
        )
        if options.report:
            from bolt_py.report.overview import render_training

            with open_output(options.report) as file:
                file.write(render_training(binary.name, result, page.read_text("utf-8"), warnings))
    return result


def counting(options: OptimizeOptions, counter_file: Path) -> InstrumentOptions:
    return InstrumentOptions(
        counter_file=counter_file,
        skip_functions=options.skip_functions,
        only_functions=options.only_functions,
        thread_count=options.thread_count,
    )


def training_failure(what: str, warnings: Sequence[str] = ()) -> TrainingError:
    parts = [f"the training command {what}, so nothing was written", *warnings]
    return TrainingError("; ".join(parts))


def share_of_uncounted(
    sampled: Path, samples: Counter[int], counted: InstrumentResult
) -> float | None:
    """Of the samples in a file, by offset, those in functions that got no counters."""
    if samples.total() < MIN_SAMPLES:
        return None
    if not counted.left_alone:
        return 0.0
    left = sorted(counted.left_alone, key=lambda function: function.address)
    addresses, sizes = ints([each.address for each in left]), ints([each.size for each in left])
    starts = read_binary(sampled).offsets_of(addresses)
    inside = find_range(starts, starts + sizes, ints(list(samples))) >= 0
    return float(ints(list(samples.values()))[inside].sum() / samples.total())
