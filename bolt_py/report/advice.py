"""What a result means: what it leaves out, why it may not gain, and what to do next."""

from collections.abc import Iterator
from pathlib import Path

from bolt_py.results import ApplicationResult, FileTime, OptimizeResult, TimeResult

MIN_SAMPLES = 20  # Fewer say nothing about a share.
SMALL_SHARE = 0.1  # A good layout saves a fifth of a file's time, so this would show as 2%.
NOTED_SHARE = 0.05
MAX_NAMED = 4
LOOP_LINES = 128  # A quarter of a level 1 instruction cache.
# After PGO for this kind of work, few conditional branches are taken, and most of those must be.
# Stock CPython has 0.17 and 0.7 here, and stock Perl 0.35 and 0.4.
LAID_OUT_SHARE, REMAINING_SHARE = 0.25, 0.6
NOTED_UNCOUNTED, MUCH_UNCOUNTED = 0.001, 0.05


def percent(share: float) -> str:
    """For shares that come from samples, which cannot show that something is all or nothing."""
    return "under 0.1%" if share < 0.001 else "over 99.9%" if share > 0.999 else f"{share:.1%}"


def change(before: int, after: int) -> str:
    """As a percentage with its sign; empty if there was nothing before."""
    return f"{after / before - 1:+.1%}" if before else ""


def describe_coverage(result: OptimizeResult) -> str:
    """A share of the profile would mislead if the profile lacks much."""
    if max(result.uncounted_share, result.uncounted_time or 0) < MUCH_UNCOUNTED:
        return f"{result.coverage:.1%} of the profile"
    if result.uncounted_time is None:
        return "an unknown share of the work"
    return (
        f"{percent(result.coverage * (1 - result.uncounted_time))} of the file's work, by estimate"
    )


def describe_uncounted(result: OptimizeResult) -> str:
    if max(result.uncounted_share, result.uncounted_time or 0) < NOTED_UNCOUNTED:
        return ""
    text = f"{percent(result.uncounted_share)} of the code has no counters"
    if result.uncounted_time is None:
        return f"{text}, so the profile does not show how much it ran"
    return f"{text}; it took {percent(result.uncounted_time)} of the file's time"


def describe_time(time: TimeResult, subject: str) -> str:
    if time.refusal:
        return f"not measured: {time.refusal}"
    if time.samples < MIN_SAMPLES or time.input_share is None:
        return "not measured: the command is too short"
    return f"{subject} had {percent(time.input_share)} of the command's {time.cpu_seconds:.2f} s"


def describe_rivals(time: TimeResult) -> list[tuple[float, str]]:
    """What had more time than the input's hottest file, or enough to matter; the largest first."""
    if time.samples < MIN_SAMPLES:
        return []
    least = min(max((f.share or 0 for f in time.files if f.is_input), default=0), 2 * NOTED_SHARE)
    others = [(file.share or 0, file.path) for file in time.files if not file.is_input]
    others += [(time.kernel_share, "the kernel"), (time.jit_share, "code made at run time (JIT)")]
    noted = [other for other in others if other[0] > max(least, NOTED_SHARE / 10)]
    return sorted(noted, reverse=True)[: 2 * MAX_NAMED]


def explain_no_gain(result: OptimizeResult | ApplicationResult) -> list[str]:
    """The reasons to expect little or no gain; none if there is hope."""
    if isinstance(result, OptimizeResult):
        share = result.time.input_share if result.time else None
        return [*_time_elsewhere(result.time, share), *_nothing_to_lay_out(result)]
    done = [(file, file.result) for file in result.files if file.result]
    reasons = {file.name: list(_nothing_to_lay_out(each)) for file, each in done}
    share = sum(file.share or 0 for file, _ in done)
    hopeful = [file.share for file, _ in done if not reasons[file.name]]
    if elsewhere := list(_time_elsewhere(result.time, share)):
        return elsewhere
    is_sampled = result.time and result.time.samples >= MIN_SAMPLES
    if hopeful and not (is_sampled and sum(each or 0 for each in hopeful) < SMALL_SHARE):
        return []
    return [f"{name}: {found[0]}" for name, found in reasons.items() if found][:MAX_NAMED]


def suggest_next_steps(result: OptimizeResult | ApplicationResult) -> Iterator[str]:
    for reason in explain_no_gain(result):
        yield f"Expect little or no gain: {reason}."
    if result.time and (files := _rival_files(result.time)):
        names = ", ".join(f"{Path(f.path).name} ({percent(f.share or 0)})" for f in files)
        yield f"Time also goes to {names}. `bolt -- COMMAND` prints how to optimize those worth it."
    for file in result.files if isinstance(result, ApplicationResult) else ():
        if file.reason and (file.share or 0) >= NOTED_SHARE:
            yield f"{file.name} matters, and was only copied: {file.reason}."
    yield "Measure the gain with -measure, and on input that training did not see."
    yield "Run your tests on the output before you ship it, and keep the original."


def _rival_files(time: TimeResult) -> list[FileTime]:
    rivals = {name for _, name in describe_rivals(time)}
    return [file for file in time.files if file.path in rivals][:MAX_NAMED]


def _time_elsewhere(time: TimeResult | None, share: float | None) -> Iterator[str]:
    if time and time.samples >= MIN_SAMPLES and share is not None and share < SMALL_SHARE:
        yield f"the time goes elsewhere; what was optimized has {percent(share)} of it"


def _nothing_to_lay_out(result: OptimizeResult) -> Iterator[str]:
    taken, lines = result.before.taken_conditional, result.footprint_before.cache_lines
    is_laid_out = (
        taken < LAID_OUT_SHARE * result.before.conditional
        and result.after.taken_conditional > REMAINING_SHARE * taken
    )
    if (result.uncounted_time or 0) > 1 - SMALL_SHARE:
        yield "the time is in code that could not be counted or moved"
    elif result.coverage < 1 / 2:
        yield "most of the profile is in functions that were left alone"
    elif lines <= LOOP_LINES and result.uncounted_share < MUCH_UNCOUNTED:
        yield f"the work is in a few small loops, whose {64 * lines:,} bytes fit any cache"
    elif is_laid_out:
        yield "the layout already follows the hot paths, as after PGO"
