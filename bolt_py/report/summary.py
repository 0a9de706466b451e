"""The result that an operation returns."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from bolt_py.instrumenter.build import Instrumented
from bolt_py.instrumenter.runtime import counter_path
from bolt_py.lift.program import Program
from bolt_py.lift.regions import FILLER
from bolt_py.lift.selection import Selection
from bolt_py.optimizer.build import Optimized
from bolt_py.optimizer.fitness import Judgement
from bolt_py.optimizer.setting import Setting
from bolt_py.options import InstrumentOptions
from bolt_py.profile.fitting import Fitted
from bolt_py.report import statistics
from bolt_py.report.counted import find_counted
from bolt_py.results import CheckResult, InstrumentResult, OptimizeResult

Result = TypeVar("Result", InstrumentResult, OptimizeResult)
UNCHECKED = CheckResult(instructions=0, patches=0)
START_UP_BYTES = 512  # Of crt1.o and crtbegin.o, which have no sizes.


def of_instrumenting(
    program: Program, work: Instrumented, options: InstrumentOptions, warnings: list[str]
) -> InstrumentResult:
    functions = work.functions
    return InstrumentResult(
        functions=len(functions.fragments),
        counters=functions.counters,
        counter_file=os.fsdecode(counter_path(options)),
        left_alone=tuple(
            statistics.describe_function(program, index, reason=str(pin))
            for index, pin in sorted(functions.pins.items())
        ),
        uncounted_share=_uncounted_share(program, functions.entry_sites),
        warnings=tuple(warnings + _frame_warnings(program)),
    )


def of_optimizing(
    setting: Setting, selection: Selection, fitted: Fitted, judged: Judgement, built: Optimized
) -> tuple[OptimizeResult, statistics.Heat]:
    program, placement, carried = setting.permits.program, built.placement, fitted.carried
    moved = [outcome for outcome in built.outcomes if not outcome.pin]
    shares = {index: weight / fitted.total for index, weight in fitted.records.weights.items()}
    heat = statistics.gather_heat(program, moved, placement)
    warnings = selection.warnings + fitted.warnings + judged.warnings + _frame_warnings(program)
    inlined = {index: 1 - share for index, share in setting.inlining.shares.items()}
    counted = find_counted(setting.permits, fitted)
    result = OptimizeResult(
        functions=statistics.list_functions(program, built.outcomes, placement, shares),
        functions_moved=len(moved),
        bytes_moved=placement.end - placement.start,
        coverage=sum(
            shares[o.index] * (inlined.get(o.index, 0) if o.pin else 1) for o in built.outcomes
        ),
        stale_share=judged.stale_share,
        estimated=fitted.records.are_samples,
        before=statistics.sum_branches(outcome.before for outcome in moved),
        after=statistics.sum_branches(outcome.after for outcome in moved),
        footprint_before=statistics.measure_footprint(heat.old_addresses, heat),
        footprint_after=statistics.measure_footprint(heat.new_addresses, heat),
        input_size=len(program.binary.data),
        output_size=len(built.binary.data),
        checked=UNCHECKED,
        calls_inlined=len(placement.inlined),
        stripped_growth=built.growth / setting.allotment.size,
        exact_share=carried.exact if carried else None,
        loose_share=carried.loose if carried else None,
        lost_share=carried.lost if carried else None,
        uncounted_share=0.0 if counted is None else _uncounted_share(program, counted),
        warnings=tuple(warnings + built.warnings),
    )
    return result, heat


def conclude(result: Result, checked: CheckResult, warnings: list[str]) -> Result:
    """Add what the last phases found."""
    return replace(result, checked=checked, warnings=(*result.warnings, *warnings))


def _uncounted_share(program: Program, counted: Iterable[int]) -> float:
    """Of the bytes of code. Stubs, filler and the few bytes of a C library's start-up aside."""
    regions, read = program.regions, program.binary.read
    total = sum(region.end - region.start for region in regions.all if not region.is_stub)
    gaps = zip(regions.ends.tolist(), regions.padded_ends.tolist())
    total += sum(
        high - low
        for low, high in gaps
        if high - low > 64 and not FILLER.fullmatch(read(low, high - low))
    )
    missing = total - sum(program.size_of(index) for index in set(counted) if index >= 0)
    return missing / total if missing > START_UP_BYTES else 0.0


def _frame_warnings(program: Program) -> list[str]:
    problems = program.frame.problems
    return [
        f"{len(problems)} unwind records were passed over; first: {first}" for first in problems[:1]
    ]
