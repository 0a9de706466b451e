"""The lines with which each job ends."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from bolt_py.elf.demangle import demangle
from bolt_py.ir.reasons import UNREMARKABLE, Reason
from bolt_py.report import advice
from bolt_py.results import (
    AggregateResult,
    ApplicationResult,
    FunctionResult,
    InstrumentResult,
    MeasureResult,
    OptimizeResult,
)

MAX_LISTED, MAX_NAME = 3, 70
LISTED_SHARE = 0.0005
DYNO_STATS = {
    "instructions": "instructions",
    "conditional": "conditional branches",
    "taken_conditional": "taken conditional branches",
    "unconditional": "unconditional jumps",
    "indirect": "indirect jumps",
    "taken": "all taken branches",
    "calls": "calls",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_aggregation(
    result: AggregateResult, output: Path, has_contexts: bool = False
) -> Iterator[str]:
    if result.samples:
        yield row("samples", f"{result.samples:,}; {result.ignored:,} ignored (other processes)")
    if result.entries:
        yield row("branch entries", f"{result.entries:,}")
    if result.traces and result.has_branches:
        yield row(
            "traces",
            f"{result.traces:,}; {_part(result.mismatching, result.traces)} mismatching, "
            f"{_part(result.out_of_range, result.traces)} out of range",
        )
    if not result.has_branches:
        yield row("out of range", count(result.out_of_range, "sample"))
        yield row("branch stacks", "none used (no_lbr), so branch counts will be estimates")
    if result.wrapped_share is not None:
        yield row("wrapped offsets", f"{result.wrapped_share:.1%} of the counts")
        yield row("", "offsets such as 65516 are code on line 0 or above its function; no harm")
    unit = "record" if result.wrapped_share is None else "context" if has_contexts else "function"
    yield row("wrote", f"{output}, {count(result.records, unit)}")


def describe_instrumentation(
    result: InstrumentResult, output: Path, append_pid: bool, verbose: bool
) -> Iterator[str]:
    functions, counters = count(result.functions, "function"), count(result.counters, "counter")
    yield row("instrumented", f"{functions}, with {counters}")
    if left := result.left_alone:
        uncounted = f", {result.uncounted_share:.1%} of the code" * (result.uncounted_share > 0)
        yield row("left alone", count(len(left), "function") + uncounted)
        reasons = Counter(re.sub(r" \(.*", "", function.reason) for function in left)
        if verbose:
            yield from (f"  {_name(function)}: {function.reason}" for function in left)
        else:
            yield from (f"  {n:>6,}  {reason}" for reason, n in reasons.most_common(MAX_LISTED))
    if result.checked:
        yield row("verified", count(result.checked.instructions, "instruction"))
    counter_file = result.counter_file + ".<pid>.fdata" * append_pid
    yield row("wrote", f"{output}, which counts in {counter_file}")


def describe_optimization(result: OptimizeResult, output: Path, verbose: bool) -> Iterator[str]:
    estimated = " (estimated)" * result.estimated
    before, after = result.footprint_before, result.footprint_after
    if matched := describe_match(result):
        yield row("matched", matched)
    yield row(
        "moved",
        f"{count(result.functions_moved, 'function')}, {result.bytes_moved:,} bytes, "
        f"{advice.describe_coverage(result)}",
    )
    if uncounted := advice.describe_uncounted(result):
        yield row("not counted", uncounted)
    if result.calls_inlined:
        yield row("inlined", count(result.calls_inlined, "call site"))
    yield row("taken branches", _change(result.before.taken, result.after.taken) + estimated)
    yield row("hot pages", _change(before.pages, after.pages) + estimated)
    yield from _left_alone(result.functions, verbose)
    yield row("verified", count(result.checked.instructions, "instruction"))
    yield from describe_outlook(result, "with its counters, the file")
    growth = advice.change(result.input_size, result.output_size)
    stripped = f"; stripped, {result.stripped_growth:+.1%}" * (result.stripped_growth != 0)
    yield row("wrote", f"{output}, {result.output_size:,} bytes ({growth}{stripped})")


def describe_match(result: OptimizeResult) -> str:
    if result.lost_share is None:
        return ""
    found = f"{result.exact_share:.1%} of the profile exactly, {result.loose_share:.1%} loosely"
    return f"{found}; {result.lost_share:.1%} lost"


def describe_outlook(result: OptimizeResult | ApplicationResult, subject: str) -> Iterator[str]:
    if result.time:
        yield row("share of time", advice.describe_time(result.time, subject))
        for share, name in advice.describe_rivals(result.time):
            yield f"  {advice.percent(share):>10}  {name}"
    for reason in advice.explain_no_gain(result):
        yield row("expect", f"little or no gain: {reason}")


def describe_dyno_stats(result: OptimizeResult) -> Iterator[str]:
    title = "estimated" if result.estimated else "executed"
    yield f"{title + ' in moved code':28}{'before':>18}{'after':>18}{'change':>9}"
    for name, label in DYNO_STATS.items():
        before, after = getattr(result.before, name), getattr(result.after, name)
        yield f"  {label:26}{before:>18,}{after:>18,}{advice.change(before, after):>9}"


def describe_measurement(result: MeasureResult) -> Iterator[str]:
    times = f"{result.seconds_before:.3f} s -> {result.seconds_after:.3f} s"
    yield row("CPU time", f"{times}, medians of {result.pairs} runs each")
    yield row("behaviour", "same exit status" + " and output" * result.output_compared)
    figures = f"{result.speedup:.3f} (95% interval {result.low:.3f} to {result.high:.3f})"
    if result.low > 1:
        yield row("speedup", figures)
    elif result.high < 1:
        yield row("speedup", f"none, the output is slower: {figures}")
    else:
        yield row("speedup", f"none that stands out from the noise: {figures}")


def _left_alone(functions: Sequence[FunctionResult], verbose: bool) -> Iterator[str]:
    unremarkable = ["", *(reason.value for reason in UNREMARKABLE if not verbose)]
    left = [each for each in functions if each.reason not in unremarkable]
    if not left:
        return
    share = sum(function.share for function in left)
    with_data = sum(function.reason.startswith(Reason.DATA_IN_CODE.value) for function in left)
    text = f"{count(len(left), 'function')}, {share:.1%} of the profile"
    yield row("left alone", text + f"; {with_data:,} with data inside the code" * (with_data > 0))
    for function in left if verbose else [f for f in left[:MAX_LISTED] if f.share >= LISTED_SHARE]:
        yield f"  {function.share:>6.1%}  {_name(function)}: {function.reason}"


def _name(function: FunctionResult) -> str:
    name = demangle(function.name)
    return name[:MAX_NAME] + "..." * (len(name) > MAX_NAME)


def row(label: str, text: str) -> str:
    return f"{label:17}{text}"


def _part(number: int, whole: int) -> str:
    return f"{number:,} ({number / whole:.1%})"


def _change(before: int, after: int) -> str:
    return f"{before:,} -> {after:,}" + f" ({advice.change(before, after)})" * bool(before)
