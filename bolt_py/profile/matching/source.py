"""Reading the earlier build, and its profile in its own terms."""

from pathlib import Path

import numpy as np

from bolt_py.elf.address_map import COUNTERS_MAGIC, find_marked_segment
from bolt_py.elf.binary import read_binary
from bolt_py.errors import BadInputError
from bolt_py.lift.program import read_program
from bolt_py.origin.image import as_original
from bolt_py.origin.regions import read_regions
from bolt_py.profile import sources
from bolt_py.profile.addresses import AddressProfile, to_addresses, to_names
from bolt_py.profile.formats.counter_file import build_name, read_counter_file
from bolt_py.profile.formats.fdata import parse_fdata
from bolt_py.profile.matching.code import Build
from bolt_py.profile.model import Recording
from bolt_py.workers import Workers

MAX_UNMATCHED_SHARE = 0.5


def read_profiled(
    binary: Path, path: Path, ignore_build_id: bool, workers: Workers
) -> tuple[Build, AddressProfile, list[str]]:
    """`binary` is the file that was profiled, or its optimized output. Also returns warnings."""
    given = read_binary(binary)
    if find_marked_segment(given, COUNTERS_MAGIC):
        raise BadInputError(f"{binary}: instrumented by bolt; name the file that it was made from")
    old, kind = as_original(given), sources.kind_of(path, sources.Kind.FDATA)
    if kind is sources.Kind.PERF_DATA:
        source = sources.read_source(given, path, ignore_build_id, workers)
        program = read_program(old, workers)
        warnings = list(source.warnings) if isinstance(source, Recording) else []
        return Build(old, program.regions), sources.apply_source(program, source, workers), warnings
    regions, own = read_regions(old), sources.build_of(given, old)
    if kind is sources.Kind.FDATA:
        named, builds = parse_fdata(path)
        profile = to_addresses(named, regions.address_of)
    else:
        counters = read_counter_file(path)
        builds, (profile, names) = {build_name(counters.code_digest)}, counters.solve()
        if own not in builds and (own or not np.array_equal(names.starts, regions.starts)):
            profile = to_addresses(to_names(profile, names), regions.address_of)
    names_other_build = own and builds and own not in builds
    fits_badly = profile.unmatched > MAX_UNMATCHED_SHARE * profile.total
    if (names_other_build or fits_badly) and not ignore_build_id:
        raise BadInputError(
            f"{path}: not a profile of {binary}; -profiled-binary names the very file that was "
            "profiled, or its optimized output (-ignore-build-id uses what still fits)"
        )
    return Build(old, regions), profile, []
