"""The operation behind `merge-fdata`."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from bolt_py.errors import BadInputError
from bolt_py.files import PathLike, as_paths, check_outputs, open_output
from bolt_py.profile.addresses import to_names
from bolt_py.profile.formats.baseline import check_resettable, write_baseline
from bolt_py.profile.formats.counter_file import CounterFile, Reading, build_name, take_reading
from bolt_py.profile.formats.fdata import UnfinishedError, parse_fdata, write_fdata
from bolt_py.profile.formats.weights import WeightedSum
from bolt_py.profile.model import MAX_COUNT, Profile
from bolt_py.profile.sources import Kind, kind_of
from bolt_py.results import MergeResult
from bolt_py.workers import Progress, Workers

MAX_LISTED = 10  # Files that get a warning each.


def merge(
    profiles: Sequence[PathLike],
    output: PathLike | BinaryIO | None,
    *,
    weights: Sequence[float] | None = None,
    reset: bool = False,
    ignore_build_id: bool = False,
    progress: Progress | None = None,
) -> MergeResult:
    """Add up fdata and counter files of one build, or directories of them, as fdata.

    `weights` has a factor for each of `profiles`. With `reset`, the counter files then start again
    from zero, also while programs count in them; `output` may be None.
    """
    groups = _group_by_weight(as_paths(profiles), weights)
    paths = [path for group in groups.values() for path in group]
    if isinstance(output, str | os.PathLike):
        check_outputs([Path(output)], paths)
    inputs = _Inputs(len(paths), reset, ignore_build_id, Workers(1, progress))
    merged = inputs.add_up(groups)
    if not inputs.used:
        raise BadInputError(inputs.skipped[0])
    if reset and not inputs.readings:
        raise BadInputError(f"{paths[0]}: only a counter file can be reset")
    if output is not None and merged.is_empty:
        raise BadInputError(f"{paths[0]}: the profiles hold no counts")
    if sum(merged.samples.values()) + sum(n for n, _ in merged.branches.values()) > MAX_COUNT:
        raise BadInputError(f"{paths[0]}: counts add up to more than the limit of 2^63 - 1")
    if isinstance(output, str | os.PathLike):
        with open_output(Path(output)) as file:
            write_fdata(merged, file, inputs.builds_to_name)
    elif output is not None:
        write_fdata(merged, output, inputs.builds_to_name)
        output.flush()
    for reading in inputs.readings:  # Last, so that a failure loses no counts.
        write_baseline(reading)
    records = len(merged.branches) + len(merged.samples)
    return MergeResult(files=inputs.used, records=records, warnings=inputs.warnings())


def _group_by_weight(paths: list[Path], weights: Sequence[float] | None) -> dict[float, list[Path]]:
    if weights is not None and len(weights) != len(paths):
        raise BadInputError(f"{len(paths)} profiles need as many weights, not {len(weights)}")
    groups: dict[float, list[Path]] = defaultdict(list)
    for path, weight in zip(paths, weights or [1] * len(paths)):
        if not 0 <= weight < math.inf:
            raise BadInputError(f"{path}: a weight is a number of 0 or more, not {weight}")
        groups[weight] += _list_profiles(path)
    return groups


def _list_profiles(path: Path) -> list[Path]:
    """A directory stands for the files in it, but for hidden ones and those in hidden folders."""
    if not path.is_dir():
        return [path]
    inside = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not inside:
        raise BadInputError(f"{path}: the directory holds no profile")
    return inside


class _Inputs:
    """Reads one file at a time, and keeps what there is to say about them."""

    def __init__(self, count: int, reset: bool, ignore_build_id: bool, workers: Workers) -> None:
        self._count, self._reset, self._mixes_builds = count, reset, ignore_build_id
        self._workers = workers
        self.used = 0
        self.skipped: list[str] = []
        self.readings: list[Reading] = []  # Of the files to reset.
        self.builds_to_name: set[str] = set()
        self._first_of_build: dict[str, Path] = {}
        self._unnamed: list[Path] = []
        self._cut: list[str] = []

    def add_up(self, groups: dict[float, list[Path]]) -> Profile:
        if list(groups) == [1]:
            return self._add_group(groups[1])
        total = WeightedSum()
        for weight, paths in groups.items():
            total.add(self._add_group(paths), weight, str(paths[0]))
        return total.rounded()

    def _add_group(self, paths: list[Path]) -> Profile:
        """Counter files of one instrumented binary are added up first, and solved once."""
        merged = Profile()
        counters: dict[bytes, CounterFile] = {}
        for path in paths:
            kind = kind_of(path, Kind.FDATA)
            if kind is Kind.PERF_DATA:
                raise BadInputError(
                    f"{path}: perf.data needs its binary; convert it with perf2bolt"
                )
            try:
                if kind is Kind.FDATA:
                    self._add_fdata(path, merged)
                else:
                    self._add_counters(take_reading(path), counters)
                self.used += 1
            except UnfinishedError as error:
                self.skipped.append(str(error))
            self._workers.report("Merging", self.used + len(self.skipped), self._count)
        for summed in counters.values():
            merged.merge(to_names(*summed.solve()), str(summed.path))
        return merged

    def _add_fdata(self, path: Path, merged: Profile) -> None:
        builds = parse_fdata(path, merged).builds
        for build in sorted(builds):
            self._check_build(build, path)
        self.builds_to_name |= builds
        if not builds:
            self._unnamed.append(path)

    def _add_counters(self, reading: Reading, counters: dict[bytes, CounterFile]) -> None:
        new = reading.file
        self._check_build(build := build_name(new.code_digest), new.path)
        if new.version > 1:  # Version 1 gives the very bytes that it always gave.
            self.builds_to_name.add(build)
        if new.is_cut:
            self._cut.append(f"{new.path}: the counter file ends inside a bank; counts may be lost")
        if self._reset:
            check_resettable(reading)
            self.readings.append(reading)
        if new.identity in counters:
            counters[new.identity].add(new)
        else:
            counters[new.identity] = new

    def _check_build(self, build: str, path: Path) -> None:
        self._first_of_build.setdefault(build, path)
        if len(self._first_of_build) > 1 and not self._mixes_builds:
            raise BadInputError(
                f"{self._mixture()}; merge each build's apart (-ignore-build-id adds them up)"
            )

    def _mixture(self) -> str:
        first, second, *_ = self._first_of_build.values()
        if first == second:
            return f"{first} holds profiles of different binaries, or builds"
        return f"{second} and {first} are profiles of different binaries, or builds"

    def warnings(self) -> tuple[str, ...]:
        faults = [f"skipped {reason}" for reason in self.skipped] + self._cut
        found = faults[:MAX_LISTED]
        if len(faults) > MAX_LISTED:
            found.append(f"{len(faults) - MAX_LISTED} more files are empty or unfinished")
        if len(self._first_of_build) > 1:
            found.append(f"{self._mixture()}; they were added up")
        if self._unnamed and self.used > 1:
            found.append(
                f"{len(self._unnamed)} of the {self.used} files, such as {self._unnamed[0]}, do "
                "not name their build, and were added up unchecked"
            )
        return tuple(found)
