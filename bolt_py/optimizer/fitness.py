"""Judging whether a profile belongs to the binary, and is good enough to act on."""

from pathlib import Path

from bolt_py.errors import BadInputError
from bolt_py.lift.program import Program
from bolt_py.optimizer.functions import Outcome
from bolt_py.profile.addresses import AddressProfile
from bolt_py.profile.counts import STALE, Records

MAX_STALE_SHARE = 0.5
NOTED_STALE_SHARE = 0.001
MIN_SAMPLES = 5000
LAID_OUT = "samples cannot improve on its layout"
# The share of hot forward branches that seem taken: about 0.2 after PGO, 0.35 or more without.
MAX_LAID_OUT_SHARE, MIN_JUDGED_BRANCHES = 0.28, 200


def stale_share(profile: AddressProfile, records: Records, outcomes: list[Outcome]) -> float:
    stale = sum(records.weights[o.index] for o in outcomes if o.reason == STALE)
    return 1 - (sum(records.weights.values()) - stale) / profile.total


def check_stale(program: Program, path: Path, share: float, ignore_build_id: bool) -> list[str]:
    """Raises if the profile is mostly of something else. Returns warnings."""
    what = f"{share:.1%} of the profile does not fit {program.binary.path}"
    if share > MAX_STALE_SHARE and not ignore_build_id:
        raise BadInputError(
            f"{path}: {what}: it is of another program or another build "
            "(-ignore-build-id uses what still fits)"
        )
    if share < NOTED_STALE_SHARE:
        return []
    return [f"{path}: {what}; the functions concerned are left alone"]


def spare_laid_out(path: Path, outcomes: list[Outcome]) -> tuple[list[Outcome], list[str]]:
    """A compiler that had exact counts knew more than samples tell, so its layout stays.

    Only the function that the samples contradict most is moved then. Also returns warnings.
    """
    judged = [taken for outcome in outcomes for taken in outcome.forward_taken]
    if len(judged) < MIN_JUDGED_BRANCHES or sum(judged) > MAX_LAID_OUT_SHARE * len(judged):
        return outcomes, []
    movable = [outcome for outcome in outcomes if not outcome.reason]
    worst = max(movable, key=lambda o: 2 * sum(o.forward_taken) - len(o.forward_taken))
    return [o if o.reason or o is worst else Outcome(o.index, LAID_OUT) for o in outcomes], [
        f"{path}: the code already follows its hot paths, as after PGO, and timer samples are too "
        "coarse to improve on that; almost nothing was moved. -instrument gives exact counts"
    ]


def check_thin(path: Path, profile: AddressProfile) -> list[str]:
    if not profile.is_sampled or profile.total >= MIN_SAMPLES:
        return []
    return [
        f"{path}: {profile.total} samples are too few for a good layout; record for longer or "
        "faster (perf record -F 20000), or use -instrument"
    ]
