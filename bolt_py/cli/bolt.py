"""The `bolt` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bolt_py
from bolt_py.cli import graphs, summaries
from bolt_py.cli.application_summaries import describe_application, describe_hot_files
from bolt_py.cli.arguments import Arguments, UsageError
from bolt_py.cli.command import begin_job, run_command
from bolt_py.cli.console import Console
from bolt_py.cli.flags import Job
from bolt_py.cli.perf2bolt import run_aggregation
from bolt_py.cli.stats_json import write_stats
from bolt_py.cli.translate import run_translation
from bolt_py.errors import OutputError
from bolt_py.options import is_package
from bolt_py.report.advice import explain_no_gain

Result = bolt_py.OptimizeResult | bolt_py.ApplicationResult
NEED_AN_INPUT = ("o", "measure", "save-profile", "report")

SWITCHES = ("split-functions", "split-all-cold", "split-eh", "inline", "update-debug-sections")
USAGE = """\
Examples:
  bolt app -o app.bolt -- {} ARGS...        run `app ARGS...` for a profile, then optimize
  bolt install/ -o fast/ -- COMMAND...      the same for each file of a tree that it uses
  bolt x.whl -o dist/x.whl -- COMMAND...    the same for a wheel, of which it uses a copy
  bolt -- COMMAND...                        show where its time goes, and what to optimize
  bolt app -data app.fdata -o app.bolt      optimize with fdata, a counter file or perf.data
  bolt app -instrument -instrumentation-file=app.counts -o app.inst
  bolt app -check app.bolt                  verify an output against its input
  bolt app.bolt -translate ADDRESS...       find them in the original; or pipe in a crash log

Makes an x86-64 Linux program, library or application faster by laying out its code anew.

  -o FILE                  the output
  -measure                 time the command on the input and on the output
  -save-profile FILE       keep the profile of the command's run
  -report FILE.html        show what was done, and what is left
  -update-debug-sections   give moved code its source lines
  -skip-funcs A,B.*        leave these functions alone
  -dyno-stats              print executed branches, before and after
  -stats-json FILE         write the summary as JSON
  -thread-count N          the number of worker processes
  -q, -v, --version        say less, say more, print the version

The flags that build scripts pass to llvm-bolt are accepted, with one or two dashes, and @FILE.
All flags and exit codes: docs/command-line.md
"""


def main(words: Sequence[str] | None = None) -> int:
    return run_command("bolt", USAGE, _run, words)


def _run(arguments: Arguments, console: Console) -> None:
    aggregates = arguments.switch("aggregate-only")
    jobs = [
        ("-data", _optimize, "data" in arguments),
        ("-p", _optimize, "p" in arguments and not aggregates),
        ("-instrument", _instrument, arguments.switch("instrument")),
        ("-aggregate-only", run_aggregation, aggregates),
        ("-check", _check, "check" in arguments),
        ("-translate", run_translation, arguments.switch("translate")),
        ("a command after --", _train, arguments.command is not None),
    ]
    chosen = {name: job for name, job, is_asked in jobs if is_asked}
    if not chosen:
        raise UsageError("a profile is needed: give -data FILE, or a command to run: -- {} ARGS...")
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(chosen)} do not go together")
    if arguments.command is None and (arguments.switch("measure") or "save-profile" in arguments):
        raise UsageError("-measure and -save-profile need a command to run: -- {} ARGS...")
    chosen.popitem()[1](arguments, console)


def _optimize(arguments: Arguments, console: Console) -> None:
    binary, output = arguments.binary(), arguments.required_path("o", "the file to write")
    profile, *others = arguments.paths("data") + arguments.paths("p")
    if others:
        raise UsageError("give one profile; merge-fdata and perf2bolt add several up")
    begin_job(Job.OPTIMIZE, arguments, console, with_o=not is_package(binary))
    options = _optimize_options(arguments)
    result: Result
    if is_package(binary):
        result = _optimize_package(arguments, console, options, profile=profile)
    else:
        result = bolt_py.optimize(binary, profile, output, options, progress=console.progress)
    write_stats(arguments, result, no_gain=explain_no_gain(result))
    _show_result(result, output, arguments, console)


def _train(arguments: Arguments, console: Console) -> None:
    if not (command := arguments.command):
        raise UsageError("the command after -- is missing; {} stands for the binary")
    if not arguments.files and not any(name in arguments for name in NEED_AN_INPUT):
        return _find_hot_files(command, arguments, console)
    binary, output = arguments.binary(), arguments.required_path("o", "the file to write")
    begin_job(Job.TRAIN, arguments, console, with_o=not is_package(binary))
    options, saved = _optimize_options(arguments), arguments.path("save-profile")
    result: Result
    if is_package(binary):
        result = _optimize_package(arguments, console, options, command=command, save_profile=saved)
        output = Path(result.output)
    else:
        result = bolt_py.train_and_optimize(
            binary, command, output, options, save_profile=saved, progress=console.progress
        )
    _show_result(result, output, arguments, console)
    measured = None
    if arguments.switch("measure"):
        measured = bolt_py.measure(binary, output, command, progress=console.progress)
        console.warn(measured.warnings)
        console.show(summaries.describe_measurement(measured))
    write_stats(arguments, result, no_gain=explain_no_gain(result), measured=measured)


def _optimize_package(
    arguments: Arguments, console: Console, options: bolt_py.OptimizeOptions, **source: Any
) -> bolt_py.ApplicationResult:
    package, output = arguments.binary(), Path(arguments.text("o"))
    if (arguments.text("o").endswith("/") or output.is_dir()) and not package.is_dir():
        output /= package.name
    for path in arguments.paths("stats-json"):
        if any(path.resolve().is_relative_to(other.resolve()) for other in (package, output)):
            raise OutputError(f"{path}: it lies in the input or the output; choose another place")
    return bolt_py.optimize_application(
        package, output, options, progress=console.progress, **source
    )


def _find_hot_files(command: list[str], arguments: Arguments, console: Console) -> None:
    begin_job(Job.WATCH, arguments, console)
    result = bolt_py.find_hot_files(command, progress=console.progress)
    write_stats(arguments, result)
    console.warn(result.warnings)
    console.show(describe_hot_files(result, console.verbose))


def _instrument(arguments: Arguments, console: Console) -> None:
    binary, output = arguments.binary(), arguments.required_path("o", "the file to write")
    if is_package(binary):
        raise UsageError(f"-instrument takes one file; for {binary}, give a command: -- COMMAND...")
    begin_job(Job.INSTRUMENT, arguments, console)
    options = bolt_py.InstrumentOptions(
        counter_file=arguments.path("instrumentation-file")
        or bolt_py.InstrumentOptions.counter_file,
        append_pid=arguments.switch("instrumentation-file-append-pid"),
        skip_functions=arguments.patterns("skip-funcs"),
        only_functions=arguments.only_functions(),
        thread_count=arguments.thread_count(),
    )
    result = bolt_py.instrument(binary, output, options, progress=console.progress)
    write_stats(arguments, result)
    console.warn(result.warnings)
    console.summarize(
        summaries.describe_instrumentation(result, output, options.append_pid, console.verbose)
    )


def _check(arguments: Arguments, console: Console) -> None:
    binary, optimized = arguments.binary(), arguments.text("check")
    begin_job(Job.CHECK, arguments, console)
    result = bolt_py.check(
        binary, optimized, thread_count=arguments.thread_count(), progress=console.progress
    )
    write_stats(arguments, result)
    verified = f"{result.instructions:,} instructions and {result.patches:,} patches verified"
    console.summarize([f"{optimized} matches {binary}: {verified}"])


def _optimize_options(arguments: Arguments) -> bolt_py.OptimizeOptions:
    chosen: dict[str, Any] = {}  # What is not given keeps the API's default.
    for name in ("reorder-blocks", "reorder-functions"):
        if name in arguments:
            chosen[name.replace("-", "_")] = arguments.text(name)
    for name in SWITCHES:
        if name in arguments:
            chosen[name.replace("-", "_")] = arguments.switch(name)
    if arguments.switch("print-cfg") or arguments.switch("dump-dot-all"):
        chosen["describe_functions"] = arguments.patterns("print-only") or ("(?s).*",)
    return bolt_py.OptimizeOptions(
        skip_functions=arguments.patterns("skip-funcs"),
        only_functions=arguments.only_functions(),
        max_growth=arguments.percentage("max-growth"),
        profiled_binary=arguments.path("profiled-binary"),
        ignore_build_id=arguments.switch("ignore-build-id"),
        report=arguments.path("report"),
        thread_count=arguments.thread_count(),
        **chosen,
    )


def _show_result(result: Result, output: Path, arguments: Arguments, console: Console) -> None:
    console.warn(result.warnings)
    if isinstance(result, bolt_py.OptimizeResult):
        parts = {"": result}
        summary = summaries.describe_optimization(result, output, console.verbose)
    else:
        parts = {file.name: file.result for file in result.files if file.result}
        summary = describe_application(result, console.verbose)
    has_graph = any(function.graph for part in parts.values() for function in part.functions)
    if "print-only" in arguments and not has_graph:
        console.warn(["-print-only needs -print-cfg or -dump-dot-all, and a function that moved"])
    for name, part in parts.items():
        if name and (arguments.switch("print-cfg") or arguments.switch("dyno-stats")):
            console.show([f"{name}:"])
        _show_details(part, arguments, console)
    console.summarize(summary)


def _show_details(result: bolt_py.OptimizeResult, arguments: Arguments, console: Console) -> None:
    for function in result.functions:
        if function.graph and arguments.switch("print-cfg"):
            console.show(graphs.describe_graph(function, function.graph))
        if function.graph and arguments.switch("dump-dot-all"):
            graphs.write_dot(function, function.graph)
    if arguments.switch("dyno-stats"):
        console.show(summaries.describe_dyno_stats(result))
