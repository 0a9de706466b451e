"""All that a pass may consult besides the body that it changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bolt_py.ir.body import Counts
from bolt_py.ir.function import Function
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.optimizer.budget import Allotment
from bolt_py.optimizer.call_graph import InliningPlan
from bolt_py.optimizer.policy import Policy
from bolt_py.safety.permits import Permits


@dataclass(frozen=True)
class Setting:
    permits: Permits
    policy: Policy
    inlining: InliningPlan
    allotment: Allotment
    # By index. It has those that the plan inlines.
    functions: Mapping[int, tuple[Function, Counts]] = field(default_factory=dict)

    def pin_uncopied(self, index: int) -> Pin:
        """For a function that may move, and gets no bytes."""
        if self.inlining.shares.get(index, 1) < 0.5:
            return Pin(Reason.INLINED)
        return Pin(Reason.NEGLIGIBLE if index in self.allotment.negligible else Reason.NO_ROOM)
