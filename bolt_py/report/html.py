"""The HTML report: one page that needs no other file."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib import resources
from string import Template

from bolt_py.arrays import Ints, align_up
from bolt_py.elf.demangle import demangle
from bolt_py.ir.body import CACHE_LINE
from bolt_py.ir.reasons import Reason
from bolt_py.report.advice import change, describe_coverage, describe_uncounted
from bolt_py.report.statistics import Heat, heat_by_unit
from bolt_py.results import FunctionResult, OptimizeResult

COLUMNS, ROWS = 128, 56
COLOURS = ("#dbe6f3", "#b3cde8", "#fde3a7", "#fbb05b", "#f2702f", "#cf2f22", "#7f0d1c")
MAX_HOTTEST, MAX_LEFT_ALONE, MAX_NAME = 1000, 100, 300
UNREMARKABLE = {
    Reason.STUB.value: "PLT stubs, which always stay",
    Reason.NEGLIGIBLE.value: "Too seldom run to be worth a copy",
    Reason.INLINED.value: "Inlined into their hot callers, so that they need no copy",
}
REMEDIES = {
    Reason.STALE.value: "Profile this build again.",
    Reason.LAID_OUT.value: "Profile with -instrument.",
    Reason.NO_ROOM.value: "Raise -max-growth.",
    Reason.SKIPPED.value: "Take it out of -skip-funcs.",
    Reason.DATA_IN_CODE.value: "Move the data to .rodata, or outside the function's bounds.",
    Reason.UNBOUNDED.value: "Add .size, or .cfi_startproc and .cfi_endproc.",
    Reason.PATCH_ROOM.value: "Build without -fpatchable-function-entry or XRay.",
    Reason.YIELDS_ADDRESS.value: "Use a RIP-relative lea instead.",
    Reason.BAD_RELOCATION.value: "Link again; the file may have been changed after linking.",
    Reason.BAD_FRAME.value: "Check the function's .cfi directives.",
    Reason.BAD_LSDA.value: "Check the function's exception tables.",
    Reason.NOT_LISTED.value: "Add it to -funcs.",
}


def render_report(name: str, result: OptimizeResult, heat: Heat) -> bytes:
    maps, legend = _heat_maps(heat)
    growth = change(result.input_size, result.output_size)
    summary = (
        f"{result.functions_moved:,} functions ({result.bytes_moved:,} bytes) moved, covering "
        f"{describe_coverage(result)}. File size {growth}. "
        f"{result.checked.instructions:,} instructions verified."
    )
    if result.estimated:
        summary += " All counts are estimates, inferred from timer samples."
    if uncounted := describe_uncounted(result):
        summary += f" Not counted: {uncounted}."
    before, after = result.footprint_before, result.footprint_after
    main = _template("file.html").substitute(
        summary=summary,
        warnings=render_warnings(result.warnings),
        cards=_card("Taken branches", result.before.taken, result.after.taken)
        + _card("Cache lines for 99% of execution", before.cache_lines, after.cache_lines)
        + _card("4 KiB pages for 99% of execution", before.pages, after.pages),
        maps=maps,
        legend=legend,
        left_alone=_left_alone_table(result.functions),
        hottest=_table("hottest", result.functions, MAX_HOTTEST, ("What happened",), _outcome_cell),
    )
    return fill_page(name, main)


def fill_page(title: str, main: str) -> bytes:
    page = _template("page.html").substitute(title=escape(title), main=main)
    return page.encode(errors="replace")


def render_warnings(warnings: Iterable[str]) -> str:
    return "".join(f'<p class="warning">{escape(text)}</p>' for text in warnings)


def _template(name: str) -> Template:
    return Template(resources.files(__package__).joinpath(name).read_text())


def _card(title: str, before: int, after: int) -> str:
    figure = change(before, after).replace("-", "&minus;") or "none"
    trend = "better" if after < before else "worse" if after > before else "same"
    return f'<div class="card {trend}">{title}<b>{figure}</b>{before:,} &rarr; {after:,}</div>'


def _heat_maps(heat: Heat) -> tuple[str, str]:
    """Both maps have the same bytes in a cell, and the same colour for the same heat."""
    if not len(heat.sizes):
        return "", "No moved block has a count."
    sides = {"Before": heat.old_addresses, "After": heat.new_addresses}
    span = max(int((a + heat.sizes).max() - a.min()) for a in sides.values())
    unit = align_up(span // (COLUMNS * ROWS - 1) + 1, CACHE_LINE)
    rows = -(-(span // unit + 2) // COLUMNS)
    hottest = max(heat_by_unit(addresses, heat, unit)[1].max() for addresses in sides.values())
    maps = "".join(_map(title, each, heat, unit, rows, hottest) for title, each in sides.items())
    swatches = "".join(f'<span class="swatch" style="background:{c}"></span>' for c in COLOURS)
    return maps, (
        f"Addresses run left to right, then down; a cell is {unit:,} bytes. "
        f"Cool {swatches} hot, in steps of ten times."
    )


def _map(title: str, addresses: Ints, heat: Heat, unit: int, rows: int, hottest: float) -> str:
    units, amounts = heat_by_unit(addresses, heat, unit)
    paths = dict.fromkeys(COLOURS, "")
    for cell, amount in zip(((units - units[0]) // unit).tolist(), amounts.tolist()):
        level = max(0, len(COLOURS) - 1 - int(math.log10(hottest / amount)))
        paths[COLOURS[level]] += f"M{cell % COLUMNS} {cell // COLUMNS}h1v1h-1z"
    drawn = "".join(f'<path fill="{colour}" d="{path}"/>' for colour, path in paths.items())
    return (
        f'<figure><svg class="map" role="img" aria-label="{title}" viewBox="0 0 {COLUMNS} {rows}">'
        f'<rect width="{COLUMNS}" height="{rows}" fill="#f4f6f8"/>{drawn}</svg><figcaption>'
        f"<b>{title}</b>: {units[0]:#x} to {units[-1] + unit:#x}</figcaption></figure>"
    )


def _left_alone_table(functions: Sequence[FunctionResult]) -> str:
    """Those about which nothing is to be done are many, and get one line for each reason."""
    left = [function for function in functions if function.reason not in ("", *UNREMARKABLE)]

    def cells(function: FunctionResult) -> str:
        remedy = next((r for start, r in REMEDIES.items() if function.reason.startswith(start)), "")
        return f"<td>{escape(function.reason)}</td><td>{escape(remedy)}</td>"

    table = _table("left-alone", left, MAX_LEFT_ALONE, ("Reason", "Remedy"), cells)
    return table + "".join(
        _remainder(title, [function for function in functions if function.reason == reason])
        for reason, title in UNREMARKABLE.items()
    )


def _outcome_cell(function: FunctionResult) -> str:
    if function.reason:
        return f'<td data-value="0">Left alone: {escape(function.reason)}</td>'
    size = function.moved_bytes
    return f'<td class="moved" data-value="{size}">Moved; the copy has {size:,} bytes</td>'


def _table(
    name: str,
    functions: Sequence[FunctionResult],
    most: int,
    last_headings: tuple[str, ...],
    last_cells: Callable[[FunctionResult], str],
) -> str:
    if not functions:
        return "<p>None of the functions in the profile.</p>"
    headings = (
        "<th><button>Function</button></th>"
        '<th class="number" aria-sort="descending"><button>Share</button></th>'
        '<th class="number"><button>Bytes</button></th>'
    ) + "".join(f"<th><button>{heading}</button></th>" for heading in last_headings)
    rows = "".join(f"<tr>{_first_cells(f)}{last_cells(f)}</tr>" for f in functions[:most])
    return (
        f'<div class="scroll"><table id="{name}"><thead><tr>{headings}</tr></thead>'
        f"<tbody>{rows}</tbody></table></div>{_remainder('Not listed', functions[most:])}"
    )


def _first_cells(function: FunctionResult) -> str:
    shown = demangle(function.name)
    shown = shown[:MAX_NAME] + "\u2026" * (len(shown) > MAX_NAME)
    return (
        f'<td class="name">{escape(shown)}</td>'
        f'<td class="number" data-value="{function.share:.4g}">{function.share:.2%}</td>'
        f'<td class="number" data-value="{function.size}">{function.size:,}</td>'
    )


def _remainder(what: str, functions: Sequence[FunctionResult]) -> str:
    share = sum(function.share for function in functions)
    text = f"{what}: {len(functions):,}, with {share:.2%} of the profile."
    return f'<p class="quiet">{text}</p>' if functions else ""
