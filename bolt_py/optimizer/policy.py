"""How far the counts are trusted. Exact or sampled is settled here, once."""

from dataclasses import dataclass

from bolt_py.elf.binary import Binary
from bolt_py.options import OptimizeOptions
from bolt_py.profile.fitting import Fitted

HOT_SHARE = 1e-5  # Of all counts: from here on a block may grow for speed.
SAMPLED_HOT_SHARE = 2e-3  # The same for counts that are inferred, and scaled, from samples.
MIN_EXACT_SHARE = 0.85  # Of an earlier build's profile. With less, much code without counts runs.


@dataclass(frozen=True)
class Policy:
    options: OptimizeOptions
    has_low_addresses: bool  # New code's addresses fit an immediate.
    hot_count: int
    trusts_zero: bool = True  # Code without counts did not run.
    # A fall-through of the compiler's counts so many times, plus this share of its block.
    fall_through_factor: float = 1
    fall_through_bonus: float = 0

    @property
    def inlines(self) -> bool:
        """That needs to know which blocks of a callee can be left out, and that it returns."""
        return self.options.inline and self.trusts_zero


def settle_policy(
    options: OptimizeOptions, fitted: Fitted, binary: Binary, room: tuple[int, int]
) -> Policy:
    total = sum(fitted.records.weights.values())
    is_low = not binary.is_position_independent and room[0] < 1 << 30
    if fitted.records.are_samples:
        return Policy(options, is_low, max(1, int(total * SAMPLED_HOT_SHARE)), False, 1.5, 0.3)
    trusts_zero = not fitted.carried or fitted.carried.exact >= MIN_EXACT_SHARE
    return Policy(options, is_low, max(1, int(total * HOT_SHARE)), trusts_zero)
