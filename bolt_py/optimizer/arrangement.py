"""Putting the moved functions in order, and choosing the patches that lead to them."""

import numpy as np

from bolt_py.arrays import Ints, find, ints, joined
from bolt_py.elf import address_map as maps
from bolt_py.emit import patches
from bolt_py.emit.fragment import Fragment
from bolt_py.emit.linker import Placement
from bolt_py.layout.c3 import order_by_c3
from bolt_py.layout.cdsort import order_by_cdsort
from bolt_py.lift.program import Program
from bolt_py.lift.selection import Selection
from bolt_py.optimizer.functions import Outcome
from bolt_py.optimizer.setting import Setting
from bolt_py.options import OptimizeOptions
from bolt_py.safety.calls import find_retargetable
from bolt_py.safety.pointers import Slots, pointer_alignment

ALL_CALLS_BYTES = 8 << 20  # The verifier has to decode every function with a patched call.


def order_functions(
    program: Program, moved: list[Outcome], options: OptimizeOptions
) -> list[Outcome]:
    if options.reorder_functions == "none":
        return moved
    if options.reorder_functions == "exec-count":
        return sorted(moved, key=lambda outcome: -outcome.entries)
    index_at = {program.regions.all[each.index].start: index for index, each in enumerate(moved)}
    sizes = [len(outcome.fragments[0].code) for outcome in moved]
    calls = [
        (caller, index_at[target], count, min(offset, sizes[caller] - 1))
        for caller, outcome in enumerate(moved)
        for offset, target, count in outcome.calls
        if count and index_at.get(target, caller) != caller
    ]
    heats = [int(outcome.executed[2::4] @ outcome.executed[3::4]) for outcome in moved]
    sort = order_by_cdsort if options.reorder_functions == "cdsort" else order_by_c3
    return [moved[index] for index in sort(sizes, heats, calls)]


def list_fragments(program: Program, ordered: list[Outcome], slots: Slots) -> list[Fragment]:
    """All hot fragments, then all cold ones. A function that a vtable names keeps its alignment."""
    pointed = set(slots.target.tolist())
    for outcome in ordered:
        if (start := program.regions.all[outcome.index].start) in pointed:
            hot = outcome.fragments[0]
            hot.alignment = max(hot.alignment, pointer_alignment(start))
    return [o.fragments[0] for o in ordered] + [f for o in ordered for f in o.fragments[1:]]


def choose_patches(
    setting: Setting,
    selection: Selection,
    placement: Placement,
    outcomes: list[Outcome],
    slots: Slots,
) -> patches.Patches:
    program, moved = setting.permits.program, [outcome for outcome in outcomes if not outcome.pin]
    binary, starts = program.binary, program.regions.starts
    entries = starts[ints([outcome.index for outcome in moved])]
    closed = starts[ints([outcome.index for outcome in moved if not outcome.entry_site])]
    calls = find_retargetable(setting.permits, ints(sorted(selection.skipped)))
    calls = calls[find(entries, calls.target) >= 0]
    is_worth_it = find(_busy_callers(setting, outcomes), program.owners_of(calls.field)) >= 0
    columns = maps.POINTER, slots.offset, slots.target, maps.Evidence.VTABLE, slots.vtable
    words = [np.column_stack(np.broadcast_arrays(*columns)).ravel(), *(o.words for o in moved)]
    return patches.Patches.join(
        [
            patches.patch_entries(binary, placement, {o.index: o.entry_site for o in moved}),
            patches.patch_calls(
                binary, placement, calls[is_worth_it | (find(closed, calls.target) >= 0)]
            ),
            patches.patch_words(placement, joined(words).reshape(-1, 5)),
        ]
    )


def _busy_callers(setting: Setting, outcomes: list[Outcome]) -> Ints:
    """The functions whose calls are worth a patch: in a large program, those that stay and ran.

    Samples miss many of those.
    """
    program = setting.permits.program
    is_small = sum(area.size for area in program.binary.code_areas) <= ALL_CALLS_BYTES
    if not setting.policy.trusts_zero or (is_small and not setting.allotment.is_strict):
        return np.arange(len(program.parents))
    return ints([outcome.index for outcome in outcomes if outcome.pin])
