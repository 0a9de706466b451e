"""Lifting the functions that may move, each with its counts."""

from bolt_py.ir.body import Counts
from bolt_py.ir.function import Function
from bolt_py.ir.reasons import Doubt, Pin
from bolt_py.profile.counts import Records
from bolt_py.profile.inference.samples import count_function
from bolt_py.safety.moves import lift_movable
from bolt_py.safety.permits import Permits


def lift_counted(
    permits: Permits, records: Records, indices: list[int]
) -> tuple[dict[int, tuple[Function, Counts]], dict[int, Pin]]:
    """Also why each of the others stays."""
    counted, pins = {}, {}
    for index, function in lift_movable(permits, indices, records.jump_targets):
        if isinstance(function, Pin):
            pins[index] = function
            continue
        try:
            counted[index] = function, count_function(permits.program, function, records)
        except Doubt as doubt:
            pins[index] = doubt.pin
    return counted, pins
