"""The `merge-fdata` command."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import bolt_py
from bolt_py.cli.arguments import Arguments, UsageError
from bolt_py.cli.command import begin_job, run_command
from bolt_py.cli.console import Console
from bolt_py.cli.flags import Job
from bolt_py.cli.stats_json import write_stats
from bolt_py.cli.summaries import count

USAGE = """\
Examples:
  merge-fdata host1.fdata host2.fdata -o app.fdata
  merge-fdata profiles/ > app.fdata
  merge-fdata today/ -weighted-input=0.5,earlier.fdata -o app.fdata
  merge-fdata -reset app.counts

Adds up fdata files and counter files of one build, or directories of them, as fdata.

  -o FILE              the profile to write; the default is standard output
  -weighted-input W,FILE
                       an input whose counts are multiplied by W, such as 3 or 0.5
  -reset               then let the counter files start from zero, while programs run;
                       without -o, write no profile
  -ignore-build-id     add up profiles of different builds, with a warning
  -stats-json FILE     write the summary as JSON
  -q, -v, --version    say less, say more, print the version
  @FILE                read more arguments from FILE

All flags and exit codes: docs/command-line.md
"""


def main(words: Sequence[str] | None = None) -> int:
    return run_command("merge-fdata", USAGE, _run, words)


def _run(arguments: Arguments, console: Console) -> None:
    plain = arguments.files + [Path(word) for word in arguments.command or []]
    inputs = [(1.0, path) for path in plain]
    inputs += map(_weighted_input, arguments.values.get("weighted-input", []))
    if not inputs:
        raise UsageError("name the profiles to merge, or their directory")
    weights, profiles = zip(*inputs)
    arguments.files = list(profiles)  # No output may replace one.
    begin_job(Job.MERGE, arguments, console)
    console.results = sys.stderr
    reset = arguments.switch("reset")
    output = arguments.path("o") or (None if reset else sys.stdout.buffer)
    result = bolt_py.merge(
        profiles,
        output,
        weights=weights,
        reset=reset,
        ignore_build_id=arguments.switch("ignore-build-id"),
        progress=console.progress,
    )
    write_stats(arguments, result)
    console.warn(result.warnings)
    merged = f"merged {count(result.files, 'file')}: {count(result.records, 'record')}"
    console.summarize([merged] * bool(output) + ["the counts start again from zero"] * reset)


def _weighted_input(value: str) -> tuple[float, Path]:
    if not (match := re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]+)?),(.+)", value, re.DOTALL)):
        raise UsageError(f"-weighted-input takes WEIGHT,FILE, as in 0.5,old.fdata; not '{value}'")
    return float(match[1]), Path(match[2])
