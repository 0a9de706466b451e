"""The opening of a report after a training run: a row for each file, and what to do next."""

import re
from collections.abc import Iterable, Mapping
from html import escape

from bolt_py.report import advice
from bolt_py.report.html import fill_page, render_warnings
from bolt_py.results import ApplicationResult, FileResult, OptimizeResult, TimeResult

HEADINGS = ("File", "CPU time", "Taken branches", "Size", "What happened")
MAIN = re.compile(r"<main>(.*)</main>", re.DOTALL)


def render_training(name: str, result: OptimizeResult, page: str, warnings: Iterable[str]) -> bytes:
    """`page` is the file's own report, which lacks the `warnings` about the training run."""
    share = result.time.input_share if result.time else None
    rows = [_file_row(FileResult(name=name, share=share, result=result)), *_rivals(result.time)]
    opening = _opening(rows, result, "The file")
    return fill_page(name, opening + render_warnings(warnings) + _main(page))


def render_application(name: str, result: ApplicationResult, pages: Mapping[str, str]) -> bytes:
    """`pages` are the optimized files' own reports."""
    body = _opening([*map(_file_row, result.files), *_rivals(result.time)], result, "The input")
    if result.files_unused:
        why = "did not run" if result.time else "have no profile"
        body += f'<p class="quiet">ELF files that {why}: {result.files_unused:,}.</p>'
    body += render_warnings(result.warnings)
    for index, (file, page) in enumerate(pages.items()):
        section = _main(page).replace('<table id="', f'<table id="file-{index}-')
        body += f"<details{' open' * (index == 0)}><summary>{escape(file)}</summary>"
        body += f"{section}</details>"
    return fill_page(name, body)


def _main(page: str) -> str:
    return "".join(MAIN.findall(page))


def _opening(rows: list[str], result: OptimizeResult | ApplicationResult, subject: str) -> str:
    headings = "".join(f"<th>{heading}</th>" for heading in HEADINGS)
    time = advice.describe_time(result.time, subject) if result.time else ""
    steps = "".join(f"<li>{escape(step)}</li>" for step in advice.suggest_next_steps(result))
    return (
        f'<div class="scroll"><table id="files"><thead><tr>{headings}</tr></thead>'
        f'<tbody>{"".join(rows)}</tbody></table></div><p class="quiet">{escape(time)}</p>'
        f'<h2>What to do next</h2><ul id="next">{steps}</ul>'
    )


def _file_row(file: FileResult) -> str:
    share = "" if file.share is None else advice.percent(file.share)
    if not (result := file.result):
        return _row([file.name, share, "", "", f"Copied: {file.reason}"])
    branches = advice.change(result.before.taken, result.after.taken)
    growth = advice.change(result.input_size, result.output_size)
    what = f"{result.functions_moved:,} functions moved, {advice.describe_coverage(result)}"
    what = "; ".join(filter(None, [what, advice.describe_uncounted(result)]))
    return _row([file.name, share, branches, growth, what])


def _rivals(time: TimeResult | None) -> list[str]:
    rivals = advice.describe_rivals(time) if time else []
    return [_row([name, advice.percent(part), "", "", "Not in the input"]) for part, name in rivals]


def _row(texts: Iterable[str]) -> str:
    name, *figures, what = map(escape, texts)
    cells = "".join(f"<td>{figure}</td>" for figure in figures)
    return f'<tr><td class="file">{name}</td>{cells}<td>{what}</td></tr>'
