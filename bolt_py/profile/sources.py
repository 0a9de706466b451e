"""Profile files of every kind, told apart by their content."""

import io
from collections.abc import Sequence
from enum import Enum
from functools import partial
from pathlib import Path

from bolt_py.elf import constants as c
from bolt_py.elf.address_map import COUNTERS_MAGIC
from bolt_py.elf.binary import Binary
from bolt_py.errors import BadInputError
from bolt_py.files import open_input
from bolt_py.lift.program import Program
from bolt_py.options import AggregateOptions
from bolt_py.origin.new_code import is_optimized, read_new_code
from bolt_py.profile.addresses import AddressProfile, names_of, to_addresses, to_names
from bolt_py.profile.contexts.optimized import StackTranslator
from bolt_py.profile.contexts.unwinder import ContextCounts, Unwinder
from bolt_py.profile.formats.counter_file import (
    CounterFile,
    build_name,
    code_digest,
    read_counter_file,
)
from bolt_py.profile.formats.fdata import Fdata, parse_fdata
from bolt_py.profile.formats.preaggregated import read_preaggregated
from bolt_py.profile.model import Profile, Recording, Target, combine
from bolt_py.profile.perf.counts import CodeSpace
from bolt_py.profile.perf.file import is_perf_data
from bolt_py.profile.perf.findings import HOW_TO_RECORD_CONTEXTS
from bolt_py.profile.perf.reader import read_perf_data
from bolt_py.profile.perf.script import is_perf_script
from bolt_py.profile.shipped.relatives import Family
from bolt_py.profile.traces import aggregate_recording
from bolt_py.workers import Workers


class Kind(Enum):
    FDATA = "fdata"
    COUNTERS = "a counter file"
    PERF_DATA = "a perf recording"  # Also as text.


Source = Fdata | Profile | CounterFile | Recording


def kind_of(path: Path, if_pipe: Kind) -> Kind:
    """A pipe cannot be read twice, so it is taken to be what the command usually reads."""
    if path.exists() and not path.is_file() and not path.is_dir():
        return if_pipe
    if path.is_dir():
        return Kind.PERF_DATA
    with open_input(path) as file:
        head = file.read(io.DEFAULT_BUFFER_SIZE)
    if head.startswith(COUNTERS_MAGIC):
        return Kind.COUNTERS
    if head.startswith(b"\x7fELF"):
        raise BadInputError(f"{path}: an ELF file, not a profile")
    if head.startswith(b"PK\3\4"):
        raise BadInputError(
            f"{path}: a ZIP file; if it is a tree's profile, unpack each NAME.fdata"
        )
    return Kind.PERF_DATA if is_perf_data(head) or is_perf_script(head) else Kind.FDATA


def build_of(given: Binary, original: Binary) -> str | None:
    """The build that profiles of `given` name. A map of version 1 does not give every byte back."""
    if is_optimized(given) and read_new_code(given).map.version == 1:
        return None
    return build_name(code_digest(original))


def read_recordings(
    binary: Binary, paths: Sequence[Path], options: AggregateOptions, workers: Workers
) -> Recording:
    """In the original's addresses, also where `binary` or a recorded file is optimized."""
    family = Family(binary, _target_of)
    if options.pre_aggregated:
        return family.translate(combine([_read_preaggregated(binary, p, options) for p in paths]))
    read = _perf_reader(options, workers)
    return combine([family.read(path, read) for path in paths])


def read_contexts(
    recorded: Binary,
    program: Program,
    paths: Sequence[Path],
    options: AggregateOptions,
    workers: Workers,
) -> tuple[Recording, ContextCounts]:
    """The same, and the counts in each calling context. `program` is the original of `recorded`."""
    family, read = Family(recorded, _target_of), _perf_reader(options, workers)
    unwinder = Unwinder(program, CodeSpace(_target_of(program.binary)))

    def read_and_unwind(path: Path, target: Target) -> Recording:
        if not target.new_code:
            return read(path, target, on_chains=unwinder.add)
        old = StackTranslator(target.new_code, CodeSpace(target), program.binary, unwinder.space)
        return read(path, target, on_chains=lambda samples: unwinder.add(old.translate(samples)))

    recording = combine([family.read(path, read_and_unwind) for path in paths])
    counts, skipped = unwinder.finish(), unwinder.describe_skipped()
    if not len(counts.ranges):
        problem = skipped or "no sample has two branch entries with the binary's code between them"
        raise BadInputError(f"{paths[0]}: {problem}; {HOW_TO_RECORD_CONTEXTS}")
    recording.warnings += [skipped] if skipped else []
    if unwinder.guessed_frames:
        recording.warnings.append(
            "perf script printed the call chains as offsets without their files; "
            "a frame was taken to be the binary's where its code fits"
        )
    return recording, counts


def _perf_reader(options: AggregateOptions, workers: Workers) -> partial[Recording]:
    return partial(
        read_perf_data,
        basic_events=options.basic_events,
        ignore_build_id=options.ignore_build_id,
        pid=options.pid,
        max_samples=options.max_samples,
        progress=partial(workers.report, "Reading samples"),
    )


def _target_of(binary: Binary) -> Target:
    code = tuple((s.offset, s.address, s.file_size) for s in binary.loads if s.flags & c.PF_X)
    name = binary.path.resolve().name
    return Target(name, binary.build_id, binary.is_position_independent, code, binary.read)


def _read_preaggregated(binary: Binary, path: Path, options: AggregateOptions) -> Recording:
    if (kind := kind_of(path, Kind.FDATA)) is not Kind.FDATA:
        raise BadInputError(f"{path}: {kind.value}, not pre-aggregated text; leave out -pa")
    return read_preaggregated(
        path,
        basic_events=options.basic_events,
        build_id=None if options.ignore_build_id else binary.build_id,
        is_library=binary.is_position_independent and not binary.segment(c.PT_INTERP),
    )


def read_source(binary: Binary, path: Path, ignore_build_id: bool, workers: Workers) -> Source:
    """Read a profile, and refuse one of another binary if the file says whose it is."""
    kind = kind_of(path, Kind.FDATA)
    if kind is Kind.PERF_DATA:
        options = AggregateOptions(ignore_build_id=ignore_build_id)
        return read_recordings(binary, [path], options, workers)
    if kind is Kind.FDATA:
        return parse_fdata(path)
    counters = read_counter_file(path)
    if counters.code_digest == code_digest(binary):
        return counters
    if not ignore_build_id:
        raise BadInputError(
            f"{path}: counted in another program, or another build of {binary.path} "
            "(-profiled-binary OLD carries it over; -ignore-build-id uses what still fits)"
        )
    return to_names(*counters.solve())


def apply_source(program: Program, source: Source, workers: Workers) -> AddressProfile:
    if isinstance(source, Recording):
        return aggregate_recording(program, source, workers).profile
    if isinstance(source, CounterFile):
        return source.solve()[0]
    named = source.profile if isinstance(source, Fdata) else source
    return to_addresses(named, program.regions.address_of)


def read_counted(
    program: Program,
    build: str | None,
    paths: Sequence[Path],
    options: AggregateOptions,
    workers: Workers,
) -> tuple[AddressProfile, list[str]]:
    """The sum of fdata and counter files of this program, and warnings."""
    total, warnings = Profile(), []
    for path in paths:
        source = read_source(program.binary, path, options.ignore_build_id, workers)
        if build and isinstance(source, Fdata) and source.builds - {build}:
            warnings.append(
                f"{path}: a profile of another build of {program.binary.path}; "
                "the counts of functions that have changed are lost, or on the wrong lines"
            )
        total.merge(to_names(apply_source(program, source, workers), names_of(program)), str(path))
    return to_addresses(total, program.regions.address_of), warnings
