"""From a profile of an earlier build to one of the program at hand."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bolt_py.arrays import distinct
from bolt_py.errors import BadInputError
from bolt_py.lift.program import Program
from bolt_py.profile.addresses import AddressProfile
from bolt_py.profile.matching.code import Build
from bolt_py.profile.matching.pairing import EXACT, LOOSE, Pairing
from bolt_py.profile.matching.source import read_profiled
from bolt_py.profile.matching.tables import total
from bolt_py.profile.matching.transfer import move_branches
from bolt_py.profile.model import sum_rows
from bolt_py.workers import Workers

MIN_MATCHED_SHARE = 0.2  # Unrelated programs have some library code in common.
FRESH_LOST_SHARE, FRESH_EXACT_SHARE = 0.2, 0.5  # Past either, a fresh profile is due.


@dataclass(frozen=True)
class Carried:
    profile: AddressProfile  # In the new build's terms.
    # Shares of the old profile's counts: in blocks that are the same, that are alike, or gone.
    exact: float
    loose: float
    lost: float
    warnings: list[str]


def carry_profile(
    program: Program, profiled_binary: Path, path: Path, ignore_build_id: bool, workers: Workers
) -> Carried:
    """Read the profile at `path`, which was taken on `profiled_binary`, as one of `program`."""
    old, profile, warnings = read_profiled(profiled_binary, path, ignore_build_id, workers)
    if not profile.total:
        raise BadInputError(f"{path}: the profile holds no counts for {profiled_binary}")
    moved, exact, loose = match_profile(old, program, profile.bounded(), workers)
    lost = max(0.0, 1 - exact - loose)
    what = f"{lost:.0%} of the profile has no counterpart in {program.binary.path}"
    if not moved.total or (exact + loose < MIN_MATCHED_SHARE and not ignore_build_id):
        raise BadInputError(
            f"{path}: {what}: is {profiled_binary} another program? "
            "(-ignore-build-id uses what still fits)"
        )
    if lost > FRESH_LOST_SHARE or exact < FRESH_EXACT_SHARE:
        warnings.append(f"{path}: {what}, and {loose:.0%} only a loose one; a fresh profile is due")
    return Carried(moved.bounded(), exact, loose, lost, warnings)


def match_profile(
    old: Build, program: Program, profile: AddressProfile, workers: Workers
) -> tuple[AddressProfile, float, float]:
    """Returns the new profile, and the shares of the old that were matched exactly and loosely."""
    if profile.is_sampled:
        places, counts = profile.samples.T
        touched = places
    else:
        sources, targets, counts, _ = profile.branches.T
        places, touched = np.where(sources >= 0, sources, targets), distinct(sources, targets)
    profiled = distinct(old.regions.locate(touched))
    profiled = profiled[[i >= 0 and not old.regions.all[i].is_stub for i in profiled.tolist()]]
    pairing = Pairing(old, program, profiled, workers)
    if profile.is_sampled:
        rows = np.column_stack([pairing.move(places), counts])
        moved = AddressProfile(samples=sum_rows([rows[rows[:, 0] >= 0]], 1))
    else:
        moved = AddressProfile(move_branches(pairing, profile.branches, workers))
    inside = np.isin(old.regions.locate(places), profiled)
    sums = total(pairing.grade(places[inside]), counts[inside], 3)
    shares = sums / max(1, int(sums.sum()) + profile.unmatched)
    return replace(moved, events=profile.events), float(shares[EXACT]), float(shares[LOOSE])
