"""Functions whose bytes differ only in addresses. Most do, and these need no decoding."""

import numpy as np

from bolt_py.arrays import Bytes, Ints, distinct, find_range, ints, windows
from bolt_py.lift.survey import Survey
from bolt_py.profile.matching.code import Build, References
from bolt_py.profile.matching.tables import NONE, look_up, mix

MAX_JUMP_SIZE = 7


class Identical:
    def __init__(self, old: Build, new: Build, survey: Survey, olds: Ints, partners: Ints) -> None:
        """Picks them among the sorted regions `olds`. The survey is the new build's."""
        self._old, self._new = old, new
        olds = olds[partners[olds] >= 0]
        olds = olds[ints(old.size_of(olds)) == ints(new.size_of(partners[olds]))]
        news = partners[olds]
        differing = np.flatnonzero(_joined_code(old, olds) != _joined_code(new, news))
        ends = np.cumsum(ints(old.size_of(olds)))
        owner = np.searchsorted(ends, differing, side="right")
        fields = distinct(survey.relative.field, survey.absolute.field)
        in_field = find_range(
            fields, fields + 4, differing + (new.regions.ends[news] - ends)[owner]
        )
        is_same = np.bincount(owner[in_field < 0], minlength=len(olds)) == 0
        self.regions, news = olds[is_same], news[is_same]
        self._starts, self._ends = old.regions.starts[self.regions], old.regions.ends[self.regions]
        self._shifts = new.regions.starts[news] - self._starts

        # What each instruction refers to, in the order of the old addresses.
        index = np.full(len(new.regions.all), NONE)
        index[news] = np.arange(len(news))
        index = look_up(index, new.regions.locate(survey.relative.end - 1))
        kept = np.flatnonzero(index >= 0)
        kept = kept[np.argsort(index[kept], kind="stable")]
        rows, shifts = survey.relative[kept], self._shifts[index[kept]]
        self._owners, self._partners = self.regions[index[kept]], news[index[kept]]
        self._sites, self._new_sites, self._new_targets = rows.end - shifts, rows.end, rows.target
        distances = windows(old.binary.data, "<i4")[old.binary.offsets_of(rows.field - shifts, 4)]
        self._targets = np.where(rows.field > 0, self._sites + distances, rows.target - shifts)

    def move(self, addresses: Ints) -> Ints:
        """The new addresses of old ones, or NONE."""
        index = find_range(self._starts, self._ends, addresses)
        return np.where(index >= 0, addresses + look_up(self._shifts, index), NONE)

    def direct_targets(self, sources: Ints, targets: Ints) -> Ints:
        """Where each old call or jump that names its target now leads, or NONE."""
        index = np.searchsorted(self._sites, sources, side="right")
        index[index == len(self._sites)] = NONE
        is_direct = look_up(self._targets, index) == targets
        is_direct &= look_up(self._sites, index) - sources <= MAX_JUMP_SIZE
        return np.where(is_direct, look_up(self._new_targets, index), NONE)

    def unmatched_references(self, partners: Ints) -> tuple[References, References]:
        """Their old references to functions without a partner, and the new ones in their place."""
        olds = _resolve(self._old, self._targets)
        rows = np.flatnonzero((olds >= 0) & (partners[olds] < 0))
        news, contexts = _resolve(self._new, self._new_targets[rows]), mix(self._sites[rows])
        return (
            References(self._sites[rows], self._owners[rows], olds[rows], 0 * rows, contexts),
            References(self._new_sites[rows], self._partners[rows], news, 0 * rows, contexts),
        )


def _joined_code(build: Build, regions: Ints) -> Bytes:
    parts = map(build.binary.read, build.regions.starts[regions].tolist(), build.size_of(regions))
    return np.frombuffer(b"".join(parts), np.uint8)


def _resolve(build: Build, addresses: Ints) -> Ints:
    targets, index = np.unique(addresses, return_inverse=True)
    return build.resolve(targets)[0][index]
