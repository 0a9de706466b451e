"""The lines that end the jobs on a tree or a wheel, and `bolt -- COMMAND`."""

import os
import shlex
from collections.abc import Iterator

from bolt_py.cli.summaries import count, describe_match, describe_outlook, row
from bolt_py.report.advice import change, describe_coverage, describe_uncounted, percent
from bolt_py.results import ApplicationResult, OptimizeResult, TimeResult

MAX_COPIED = 3
LISTED_SHARE = 0.005


def describe_application(result: ApplicationResult, verbose: bool) -> Iterator[str]:
    optimized = [(file, file.result) for file in result.files if file.result]
    copied = [file for file in result.files if not file.result]
    yield row("optimized", count(len(optimized), "file"))
    for file, each in optimized:
        yield _file_line(file.share, file.name)
        yield from (f"{'':14}{line}" for line in _describe_file(each))
    if copied or result.files_unused:
        unused = f"; {result.files_unused:,} never ran" * bool(result.time and result.files_unused)
        yield row("copied", count(len(copied) + result.files_unused, "ELF file") + unused)
    for file in copied if verbose else copied[:MAX_COPIED]:
        yield _file_line(file.share, f"{file.name}: {file.reason}")
    yield row("verified", count(sum(r.checked.instructions for _, r in optimized), "instruction"))
    yield from describe_outlook(result, "the input")
    growth = sum(each.output_size - each.input_size for _, each in optimized)
    yield row("wrote", f"{result.output}, with {growth:+,} bytes in its ELF files")


def describe_hot_files(time: TimeResult, verbose: bool) -> Iterator[str]:
    if time.refusal:
        yield row("CPU time", f"{time.cpu_seconds:.2f} s; no samples, since {time.refusal}")
        yield row("", "a program's share, read from /proc, includes that of its libraries")
    else:
        yield row("CPU time", f"{time.cpu_seconds:.2f} s, in {count(time.samples, 'sample')}")
    listed = [f for f in time.files if verbose or f.share is None or f.share >= LISTED_SHARE]
    for file in listed:
        yield _file_line(file.share, file.path + " (loaded)" * (file.share is None))
    if rest := [file.share or 0 for file in time.files if file not in listed]:
        yield _file_line(sum(rest), count(len(rest), "other file"))
    yield _file_line(time.kernel_share, "the kernel")
    if time.jit_share:
        yield _file_line(time.jit_share, "code made at run time (JIT), which cannot be optimized")
    yield from (row("note", text) for text in time.notes)
    yield "To optimize:" if time.commands else "No file is worth optimizing."
    yield from (f"  {' '.join(map(_quote, command))}" for command in time.commands)


def _describe_file(result: OptimizeResult) -> Iterator[str]:
    if matched := describe_match(result):
        yield f"matched {matched}"
    yield f"moved {count(result.functions_moved, 'function')}, {describe_coverage(result)}"
    changes = [f"stripped size {result.stripped_growth:+.1%}"]
    changes[:0] = [f"{count(result.calls_inlined, 'call')} inlined"] * bool(result.calls_inlined)
    if result.before.taken:
        taken = f"taken branches {change(result.before.taken, result.after.taken)}"
        changes.insert(0, taken + " (estimated)" * result.estimated)
    yield ", ".join(changes)
    if uncounted := describe_uncounted(result):
        yield f"not counted: {uncounted}"


def _file_line(share: float | None, text: str) -> str:
    return f"  {'' if share is None else percent(share):>10}  {text}"


def _quote(word: str) -> str:
    """The console escapes what cannot be printed, and a shell undoes that only within $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = os.fsencode(word).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", r"\'") + "'"
