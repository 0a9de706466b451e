"""Judging whether a profile belongs to the binary, and is good enough to act on."""

from dataclasses import dataclass
from pathlib import Path

from bolt_py.errors import BadInputError, UnsupportedError
from bolt_py.ir.reasons import Pin, Reason
from bolt_py.lift.program import Program
from bolt_py.optimizer.functions import Outcome
from bolt_py.options import OptimizeOptions
from bolt_py.profile.fitting import Fitted

MAX_STALE_SHARE = 0.5
NOTED_STALE_SHARE = 0.001
MIN_SAMPLES = 5000
# The share of hot forward branches that seem taken: about 0.2 after PGO, 0.35 or more without.
MAX_LAID_OUT_SHARE, MIN_JUDGED_BRANCHES = 0.28, 200


@dataclass(frozen=True)
class Judgement:
    outcomes: list[Outcome]
    stale_share: float
    warnings: list[str]


def judge(
    program: Program, fitted: Fitted, outcomes: list[Outcome], options: OptimizeOptions
) -> Judgement:
    """Raises if the profile is of something else, or lets nothing move."""
    weights, path = fitted.records.weights, fitted.path
    fitting = sum(weights[o.index] for o in outcomes if o.pin != Pin(Reason.STALE))
    stale = 1 - fitting / fitted.total
    warnings = _check_stale(program, fitted, stale, options.ignore_build_id)
    if fitted.records.are_samples and fitted.total < MIN_SAMPLES:
        warnings.append(
            f"{path}: {fitted.total} samples are too few for a good layout; record for longer or "
            "faster (perf record -F 20000), or use -instrument"
        )
    outcomes, spared = _spare_laid_out(path, outcomes)
    if all(outcome.pin for outcome in outcomes):
        reason = outcomes[0].pin if outcomes else "the profile names none of them"
        raise UnsupportedError(f"{program.binary.path}: no function can be moved: {reason}")
    return Judgement(outcomes, stale, warnings + spared)


def _check_stale(
    program: Program, fitted: Fitted, share: float, ignore_build_id: bool
) -> list[str]:
    """Raises if the profile is mostly of something else. Returns warnings."""
    path, what = fitted.path, f"{share:.1%} of the profile does not fit {program.binary.path}"
    if fitted.names_this_build and share >= NOTED_STALE_SHARE:
        return [f"{path}: {what}, though it is of this build; those functions are left alone"]
    if share > MAX_STALE_SHARE and not ignore_build_id:
        raise BadInputError(
            f"{path}: {what}: it is of another program or another build "
            "(-profiled-binary OLD carries it over; -ignore-build-id uses what still fits)"
        )
    if share < NOTED_STALE_SHARE:
        other = (
            f"{path}: a profile of another build of {program.binary.path}, so its counts may lie "
            "on the wrong code (-profiled-binary OLD carries them over)"
        )
        return [other] if fitted.names_this_build is False else []
    return [
        f"{path}: {what}; the functions concerned are left alone "
        "(-profiled-binary OLD carries their counts over)"
    ]


def _spare_laid_out(path: Path, outcomes: list[Outcome]) -> tuple[list[Outcome], list[str]]:
    """A compiler that had exact counts knew more than samples tell, so its layout stays.

    Only the function that the samples contradict most is moved then. Also returns warnings.
    """
    judged = [taken for outcome in outcomes for taken in outcome.forward_taken]
    if len(judged) < MIN_JUDGED_BRANCHES or sum(judged) > MAX_LAID_OUT_SHARE * len(judged):
        return outcomes, []
    movable = [outcome for outcome in outcomes if not outcome.pin]
    worst = max(movable, key=lambda o: 2 * sum(o.forward_taken) - len(o.forward_taken))
    spared = [
        o if o.pin or o is worst else Outcome(o.index, Pin(Reason.LAID_OUT)) for o in outcomes
    ]
    warning = (
        f"{path}: the code already follows its hot paths, as after PGO, and timer samples are too "
        "coarse to improve on that; almost nothing was moved. -instrument gives exact counts"
    )
    return spared, [warning]
