"""The `merge-fdata` command."""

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

Adds up fdata files and counter files of one binary, or directories of them, as fdata.

  -o FILE              the profile to write; the default is standard output
  -stats-json FILE     write the summary as JSON
  -q, -v, --version    say less, say more, print the version
  @FILE                read more arguments from FILE

All flags and exit codes: docs/command-line.md
"""


def main(words: Sequence[str] | None = None) -> int:
    return run_command("merge-fdata", USAGE, _run, words)


def _run(arguments: Arguments, console: Console) -> None:
    profiles = arguments.files + [Path(word) for word in arguments.command or []]
    if not profiles:
        raise UsageError("name the profiles to merge, or their directory")
    begin_job(Job.MERGE, arguments, console)
    console.results = sys.stderr
    output = arguments.path("o") or sys.stdout.buffer
    result = bolt_py.merge(profiles, output, progress=console.progress)
    sys.stdout.flush()
    write_stats(arguments, result)
    console.warn(result.warnings)
    console.summarize([f"merged {count(result.files, 'file')}: {count(result.records, 'record')}"])
