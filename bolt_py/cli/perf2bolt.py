"""The `perf2bolt` command."""

import shutil
from collections.abc import Sequence
from functools import partial
from typing import Literal

import bolt_py
from bolt_py.application.scratch import scratch_directory
from bolt_py.cli.arguments import Arguments, UsageError
from bolt_py.cli.command import begin_job, run_command
from bolt_py.cli.console import Console
from bolt_py.cli.flags import Job
from bolt_py.cli.stats_json import write_stats
from bolt_py.cli.summaries import describe_aggregation
from bolt_py.files import open_input, open_output

COMPILER_FORMATS: dict[str, Literal["llvm-sample", "gcov"]] = {
    "llvm-sample": "llvm-sample",
    "gcov": "gcov",
}
USAGE = """\
Examples:
  perf record -e cycles:u -j any,u -o perf.data -- ./app
  perf2bolt app -p perf.data -o app.fdata                               for bolt -data
  perf2bolt app -p perf.data --profile-format=llvm-sample -o app.prof   for clang
  perf2bolt app -p perf.data --profile-format=gcov -o app.afdo          for GCC

Turns perf recordings of a binary into a profile.

  -p FILE              perf.data, or the text of perf script; repeat it to add several up
  -o FILE              the profile to write
  -profile-format F    fdata (the default), llvm-sample or gcov
  -context-sensitive   with llvm-sample, keep calling contexts apart; record with -g -b
  -gcov-version N      with gcov, a version other than that of the binary's GCC
  -ba                  use sampled addresses even if there are branch stacks
  -pa                  the recordings are pre-aggregated text
  -pid N               use only this process's samples
  -max-samples N       use only the first N samples
  -ignore-build-id     use a recording of another build
  -stats-json FILE     write the summary as JSON
  -q, -v, --version    say less, say more, print the version

Flags take one or two dashes. All flags and exit codes: docs/command-line.md
"""


def main(words: Sequence[str] | None = None) -> int:
    return run_command("perf2bolt", USAGE, run_aggregation, words)


def run_aggregation(arguments: Arguments, console: Console) -> None:
    if arguments.command is not None:
        raise UsageError("no command is run here; record it with perf, and name the file with -p")
    binary = arguments.binary()
    arguments.required_path("p", "the recording, such as perf.data")
    output = arguments.required_path("o", "the profile to write")
    wanted = arguments.text("profile-format")
    options = bolt_py.AggregateOptions(
        pre_aggregated=arguments.switch("pa"),
        basic_events=arguments.switch("ba"),
        format=COMPILER_FORMATS.get(wanted, "fdata"),
        context_sensitive=arguments.switch("context-sensitive"),
        gcov_version=arguments.number("gcov-version"),
        ignore_build_id=arguments.switch("ignore-build-id"),
        pid=arguments.number("pid"),
        max_samples=arguments.number("max-samples"),
        thread_count=arguments.thread_count(),
    )
    begin_job(Job.AGGREGATE, arguments, console)
    if wanted == "yaml" or "w" in arguments:
        console.note("writing fdata in place of YAML; bolt and merge-fdata read it")
    recordings = arguments.paths("p")
    convert = partial(bolt_py.aggregate, binary, recordings, progress=console.progress)
    if second := arguments.path("w"):
        with scratch_directory() as scratch:  # Either may be a device, which cannot be read back.
            result = convert(scratch / "profile", options)
            for path in (second, output):
                with open_input(scratch / "profile") as profile, open_output(path) as copy:
                    shutil.copyfileobj(profile, copy)
    else:
        result = convert(output, options)
    write_stats(arguments, result)
    console.warn(result.warnings)
    console.summarize(describe_aggregation(result, output, options.context_sensitive))
