"""The HTML report: one page that needs no other file."""

import math
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template

from bolt_py.arrays import Ints, align_up
from bolt_py.elf.demangle import demangle
from bolt_py.lift.cfg import DATA_IN_CODE
from bolt_py.lift.selection import SKIPPED
from bolt_py.profile.counts import STALE
from bolt_py.report.statistics import CACHE_LINE, Heat, heat_by_unit
from bolt_py.results import FunctionResult, OptimizeResult

COLUMNS, ROWS = 128, 56
COLOURS = ("#dbe6f3", "#b3cde8", "#fde3a7", "#fbb05b", "#f2702f", "#cf2f22", "#7f0d1c")
MAX_HOTTEST, MAX_LEFT_ALONE, MAX_NAME = 1000, 100, 300
REMEDIES = {
    STALE: "Profile this build again.",
    SKIPPED: "Take it out of -skip-funcs.",
    DATA_IN_CODE: "Move the data to .rodata, or outside the function's bounds.",
    "it has neither a size nor an FDE": "Add .size, or .cfi_startproc and .cfi_endproc.",
    "it is a PLT stub": "None is needed: moved code calls most stubs' targets through the GOT.",
    "it starts with room for a patch": "Build without -fpatchable-function-entry or XRay.",
    "a call that yields": "Use a RIP-relative lea instead.",
    "a relocation disagrees": "Link again; the file may have been changed after linking.",
    "bad ": "Check the function's .cfi directives and exception tables.",
}


def render_report(name: str, result: OptimizeResult, heat: Heat) -> bytes:
    maps, legend = _heat_maps(heat)
    left = [function for function in result.functions if function.reason]
    growth = result.output_size / result.input_size - 1
    summary = (
        f"{result.functions_moved:,} functions ({result.bytes_moved:,} bytes) moved, covering "
        f"{result.coverage:.1%} of the profile. File size {growth:+.1%}. "
        f"{result.checked.instructions:,} instructions verified."
    )
    if result.estimated:
        summary += " All counts are estimates, inferred from timer samples."
    before, after = result.footprint_before, result.footprint_after
    page = Template(resources.files(__package__).joinpath("page.html").read_text()).substitute(
        title=escape(name),
        summary=summary,
        warnings="".join(f'<p class="warning">{escape(text)}</p>' for text in result.warnings),
        cards=_card("Taken branches", result.before.taken, result.after.taken)
        + _card("Cache lines for 99% of execution", before.cache_lines, after.cache_lines)
        + _card("4 KiB pages for 99% of execution", before.pages, after.pages),
        maps=maps,
        legend=legend,
        left_alone=_table(left, MAX_LEFT_ALONE, ("Reason", "Remedy"), "left-alone"),
        hottest=_table(result.functions, MAX_HOTTEST, ("What happened",), "hottest"),
    )
    return page.encode(errors="replace")


def _card(title: str, before: int, after: int) -> str:
    change = f"{after / before - 1:+.1%}" if before else "none"
    return f'<div class="card">{title}<b>{change}</b>{before:,} &rarr; {after:,}</div>'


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
    return maps, f"A cell is {unit:,} bytes. Cool {swatches} hot, in steps of ten times."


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


def _table(
    functions: Sequence[FunctionResult], most: int, last_headings: tuple[str, ...], name: str
) -> str:
    if not functions:
        return "<p>None.</p>"
    headings = "<th><button>Function</button></th>"
    headings += "".join(f'<th class="number"><button>{h}</button></th>' for h in ("Share", "Bytes"))
    headings += "".join(f"<th><button>{heading}</button></th>" for heading in last_headings)
    rows = []
    for function in functions[:most]:
        shown = demangle(function.name)
        shown = shown[:MAX_NAME] + "\u2026" * (len(shown) > MAX_NAME)
        remedy = next((r for start, r in REMEDIES.items() if function.reason.startswith(start)), "")
        notes = [function.reason, remedy] if len(last_headings) > 1 else [_outcome(function)]
        rows.append(
            f'<tr><td class="name">{escape(shown)}</td>'
            f'<td class="number" data-value="{function.share:.3g}">{function.share:.2%}</td>'
            f'<td class="number" data-value="{function.size}">{function.size:,}</td>'
            + "".join(f"<td>{escape(note)}</td>" for note in notes)
            + "</tr>"
        )
    rest = functions[most:]
    more = f"{len(rest):,} more hold {sum(function.share for function in rest):.2%} of the profile."
    table = f'<table id="{name}"><thead><tr>{headings}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
    return table + (f'<p class="quiet">{more}</p>' if rest else "")


def _outcome(function: FunctionResult) -> str:
    if function.reason:
        return f"Left alone: {function.reason}"
    return f"{function.moved_bytes:,}\u00a0bytes\u00a0moved"
