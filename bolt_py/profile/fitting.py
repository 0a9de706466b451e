"""From a profile's file to its records in the terms of the program that is being optimized."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bolt_py.arrays import Ints
from bolt_py.elf.binary import Binary
from bolt_py.errors import BadInputError
from bolt_py.lift.program import Program
from bolt_py.options import OptimizeOptions
from bolt_py.profile import sources
from bolt_py.profile.addresses import undescribed_warnings
from bolt_py.profile.counts import Records, group_records
from bolt_py.profile.formats.counter_file import build_name, code_digest
from bolt_py.profile.formats.fdata import Fdata
from bolt_py.profile.model import Recording
from bolt_py.workers import Workers

if TYPE_CHECKING:
    from bolt_py.profile.matching.carry import Carried


@dataclass(frozen=True)
class Fitted:
    path: Path
    records: Records
    total: int  # Of its counts, with those that name nothing in the program.
    warnings: list[str]
    carried: "Carried | None"  # If it is of an earlier build.
    counted: Ints | None  # As in AddressProfile.
    names_this_build: bool | None  # None if it does not say which build it is of.


def open_profile(
    binary: Binary, path: Path, options: OptimizeOptions, workers: Workers
) -> sources.Source | None:
    """None for a profile of an earlier build, which is read in that build's terms."""
    if options.profiled_binary:
        return None
    return sources.read_source(binary, path, options.ignore_build_id, workers)


def fit_profile(
    program: Program,
    path: Path,
    source: sources.Source | None,
    options: OptimizeOptions,
    workers: Workers,
) -> Fitted:
    carried, builds = None, set[str]()
    if source is not None:
        profile = sources.apply_source(program, source, workers).bounded()
        warnings = list(source.warnings) if isinstance(source, Recording) else []
        builds.update(source.builds if isinstance(source, Fdata) else ())
    else:
        from bolt_py.profile.matching.carry import carry_profile

        assert options.profiled_binary
        carried = carry_profile(
            program, options.profiled_binary, path, options.ignore_build_id, workers
        )
        profile, warnings = carried.profile, list(carried.warnings)
    warnings += undescribed_warnings(profile)
    if not profile.total:
        hint = f": {warnings[-1]}" if profile.undescribed else ""
        raise BadInputError(f"{path}: the profile holds no counts for {program.binary.path}{hint}")
    is_own = builds == {build_name(code_digest(program.binary))} if builds else None
    if is_own and profile.unmatched:
        is_own = None  # The code is the same, but its names are not.
    records = group_records(program, profile)
    return Fitted(path, records, profile.total, warnings, carried, profile.counted, is_own)
