"""The operation behind `merge-fdata`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from bolt_py.errors import BadInputError
from bolt_py.files import PathLike, as_paths, check_outputs, open_output
from bolt_py.profile.addresses import to_names
from bolt_py.profile.formats.counter_file import CounterFile, read_counter_file
from bolt_py.profile.formats.fdata import read_fdata, write_fdata
from bolt_py.profile.model import Profile
from bolt_py.profile.sources import Kind, kind_of
from bolt_py.results import (
    MergeResult,
)
from bolt_py.workers import Progress, Workers


def merge(
    profiles: Sequence[PathLike], output: PathLike | BinaryIO, *, progress: Progress | None = None
) -> MergeResult:
    """Add up fdata and counter files, or directories of them, as fdata."""
    paths = list_profiles(as_paths(profiles))
    if isinstance(output, str | os.PathLike):
        check_outputs([Path(output)], paths)
    merged = merge_profiles(paths, Workers(1, progress))
    if merged.is_empty:
        raise BadInputError(f"{paths[0]}: the profiles hold no counts")
    if isinstance(output, str | os.PathLike):
        with open_output(Path(output)) as file:
            write_fdata(merged, file)
    else:
        write_fdata(merged, output)
    return MergeResult(files=len(paths), records=len(merged.branches) + len(merged.samples))


def list_profiles(paths: Sequence[Path]) -> list[Path]:
    """Directories stand for the files in them, hidden ones aside."""
    found = []
    for path in paths:
        inside = [p for p in sorted(path.rglob("*")) if p.is_file() and not p.name.startswith(".")]
        if path.is_dir() and not inside:
            raise BadInputError(f"{path}: the directory holds no profile")
        found += inside or [path]
    return found


def merge_profiles(paths: Sequence[Path], workers: Workers) -> Profile:
    """Counter files of one instrumented binary are added up first, and solved once."""
    merged = Profile()
    counters: dict[bytes, CounterFile] = {}
    for done, path in enumerate(paths):
        workers.report("Merging", done, len(paths))
        kind = kind_of(path, Kind.FDATA)
        if kind is Kind.PERF_DATA:
            raise BadInputError(f"{path}: perf.data needs its binary; convert it with perf2bolt")
        if kind is Kind.FDATA:
            read_fdata(path, merged)
            continue
        new = read_counter_file(path)
        for other in counters.values():
            if other.code_digest != new.code_digest:
                raise BadInputError(f"{path} and {other.path} are profiles of different binaries")
        if counters.setdefault(new.identity, new) is not new:
            counters[new.identity].add(new)
    for summed in counters.values():
        merged.merge(to_names(*summed.solve()), str(summed.path))
    workers.report("Merging", len(paths), len(paths))
    return merged
