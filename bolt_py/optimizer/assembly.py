"""Putting the moved functions in order, and planning the patches that lead to them."""

import numpy as np

from bolt_py.arrays import Ints, ints
from bolt_py.emit import patches
from bolt_py.emit.fragment import Fragment
from bolt_py.emit.linker import Placement, Translation
from bolt_py.layout.c3 import order_by_c3
from bolt_py.layout.cdsort import order_by_cdsort
from bolt_py.lift.program import Program
from bolt_py.optimizer.functions import Outcome
from bolt_py.options import OptimizeOptions

ENTRY_ALIGNMENT = 16
ALL_CALLS_BYTES = 8 << 20  # The verifier has to decode every function with a patched call.


def order_fragments(
    program: Program, moved: list[Outcome], options: OptimizeOptions, redirectable: set[int]
) -> list[Fragment]:
    """All hot fragments, then all cold ones. Sets their alignment."""
    for outcome in moved:
        start, hot = program.regions.all[outcome.index].start, outcome.fragments[0]
        hot.alignment = max(hot.alignment, ENTRY_ALIGNMENT)
        if start in redirectable:
            hot.alignment = max(hot.alignment, patches.pointer_alignment(start))
    ordered = [moved[index] for index in _order(program, moved, options)]
    return [o.fragments[0] for o in ordered] + [f for o in ordered for f in o.fragments[1:]]


def _order(program: Program, moved: list[Outcome], options: OptimizeOptions) -> list[int]:
    if options.reorder_functions == "none":
        return list(range(len(moved)))
    if options.reorder_functions == "exec-count":
        return sorted(range(len(moved)), key=lambda index: -moved[index].entries)
    starts = [program.regions.all[outcome.index].start for outcome in moved]
    index_at = {start: index for index, start in enumerate(starts)}
    sizes = [len(outcome.fragments[0].code) for outcome in moved]
    calls = []
    for caller, outcome in enumerate(moved):
        scale = sizes[caller] / program.size_of(outcome.index)
        for site, target, count in outcome.calls:
            if index_at.get(target, caller) != caller:
                offset = min(max(0, int((site - starts[caller]) * scale)), sizes[caller] - 1)
                calls.append((caller, index_at[target], count, offset))
    sort = order_by_cdsort if options.reorder_functions == "cdsort" else order_by_c3
    return sort(sizes, [outcome.heat for outcome in moved], calls)


def find_redirectable(program: Program, moved: list[Outcome]) -> set[int]:
    """The entries of moved functions whose every pointer can lead to the copy."""
    starts = {program.regions.all[o.index].start for o in moved if o.is_self_contained}
    return starts.intersection(patches.find_redirectable(program).tolist())


def plan_patches(
    program: Program,
    placement: Placement,
    outcomes: list[Outcome],
    redirected: Translation,
    sampled: bool,
) -> patches.Patches:
    moved, starts = [outcome for outcome in outcomes if not outcome.reason], program.regions.starts
    entries = starts[ints([outcome.index for outcome in moved])]
    closed = starts[ints([outcome.index for outcome in moved if not outcome.patch_site])]
    callers = _callers(program, outcomes, sampled)
    return patches.Patches.join(
        [
            patches.patch_entries(program, placement, {o.index: o.patch_site for o in moved}),
            patches.patch_tables(placement, (slot for o in moved for slot in o.slots)),
            patches.patch_calls(program, placement, entries, callers, closed),
            *patches.patch_pointers(program, redirected),
        ]
    )


def _callers(program: Program, outcomes: list[Outcome], sampled: bool) -> Ints:
    """The functions whose calls are worth a patch: in a large program, those that stay and ran.

    Samples miss many of those.
    """
    if sampled or sum(area.size for area in program.binary.code_areas) <= ALL_CALLS_BYTES:
        return np.arange(len(program.parents))
    return ints([outcome.index for outcome in outcomes if outcome.reason])
