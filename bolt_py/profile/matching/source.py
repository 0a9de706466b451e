"""Reading the earlier build, and its profile in its own terms."""

from pathlib import Path

import numpy as np

from bolt_py.elf import constants as c
from bolt_py.elf.address_map import COUNTERS_MAGIC, find_marked_segment
from bolt_py.elf.binary import Binary, read_binary
from bolt_py.elf.eh_frame import read_eh_frame
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.elf.symbols import read_symbols
from bolt_py.errors import BadInputError
from bolt_py.lift.program import read_program
from bolt_py.lift.regions import Regions, discover_regions
from bolt_py.origin.image import as_original
from bolt_py.origin.new_code import is_optimized, read_new_code
from bolt_py.profile import sources
from bolt_py.profile.addresses import AddressProfile, to_addresses, to_names
from bolt_py.profile.formats.counter_file import build_name, code_digest, read_counter_file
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
    regions, own = read_regions(old), build_name(code_digest(old))
    # A map of version 1 does not give back every byte of the code.
    knows_build = not is_optimized(given) or read_new_code(given).map.version > 1
    if kind is sources.Kind.FDATA:
        named, builds = parse_fdata(path)
        profile = to_addresses(named, regions.address_of)
    else:
        counters = read_counter_file(path)
        builds, (profile, names) = {build_name(counters.code_digest)}, counters.solve()
        if own not in builds and (knows_build or not np.array_equal(names.starts, regions.starts)):
            profile = to_addresses(to_names(profile, names), regions.address_of)
    is_other = knows_build and bool(builds) and own not in builds
    if not ignore_build_id and (
        is_other or profile.unmatched > MAX_UNMATCHED_SHARE * profile.total
    ):
        raise BadInputError(
            f"{path}: not a profile of {binary}; -profiled-binary names the very file that was "
            "profiled, or its optimized output (-ignore-build-id uses what still fits)"
        )
    return Build(old, regions), profile, []


def read_regions(binary: Binary) -> Regions:
    tables = read_symbols(binary, c.SHT_SYMTAB), read_symbols(binary, c.SHT_DYNSYM)
    return discover_regions(binary, read_eh_frame(binary), tables, read_dynamic_relocations(binary))
