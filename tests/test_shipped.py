"""A profile of an optimized file must be the one that its original gives for the same run."""

import gzip
import random
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import toolchain
from perf_builder import PLAIN, Event, file_format
from toolchain import PROGRAMS, ROOT, run, symbols, tool

import bolt_py
from bolt_py.arch.x86 import decode as x86
from bolt_py.elf import address_map as kinds
from bolt_py.elf.binary import read_binary
from bolt_py.origin.image import as_original
from bolt_py.origin.instructions import decode_at
from bolt_py.profile.formats.fdata import parse_fdata

BUILDS = {"gcc": ("gcc",), "clang-fixed": ("clang", "-no-pie", "-fno-pie", "-Wl,-q")}
ALWAYS_TAKEN = (x86.CALL, x86.INDIRECT_CALL, x86.JMP, x86.INDIRECT_JMP, x86.RET)


@pytest.fixture(scope="module", params=BUILDS)
def shipped(request, tmp_path_factory):
    compiler, *flags = BUILDS[request.param]
    program = tmp_path_factory.mktemp("shipped") / "app"
    toolchain.build(PROGRAMS / "traced.c", program, "-w", "-Wl,-z,now", *flags, compiler=compiler)
    return toolchain.optimize(program)


def instructions(program):
    return [int(word, 16) for word in run(program, "trace").stdout.split()]


def record_branches(program):
    """Every branch of a run, as pre-aggregated text."""
    places = instructions(program)
    decoded = decode_at(read_binary(program), np.array(places))
    steps = zip(pairwise(places), decoded.kind.tolist(), decoded.end.tolist())
    taken = [(a, b) for (a, b), kind, end in steps if a + b and (b != end or kind in ALWAYS_TAKEN)]
    traces = Counter((*first, second[0]) for first, second in pairwise([*taken, (0, 0)]))
    names = (" ".join(f"{a:x}" if a else "X:0" for a in trace) for trace in traces)
    path = Path(f"{program}.branches")
    path.write_text("".join(f"T {name} {count}\n" for name, count in zip(names, traces.values())))
    return path


def convert(binary, recording, **options):
    output = Path(f"{recording}.fdata")
    result = bolt_py.aggregate(binary, [recording], output, bolt_py.AggregateOptions(**options))
    assert not result.mismatching
    return parse_fdata(output).profile


def branch_profile(binary, program=None):
    return convert(binary, record_branches(program or binary), pre_aggregated=True).branches


def test_every_edge_has_the_originals_count(shipped):
    pieces = shipped.address_map().pieces[:, 0]
    assert set(range(kinds.GUARD + 1)) | {kinds.CASE} <= set(pieces.tolist())
    expected = branch_profile(shipped.original)
    assert len(expected) > 50
    assert branch_profile(shipped.path) == expected


def test_a_stripped_output_gives_a_profile_for_the_original(shipped, tmp_path):
    stripped = tmp_path / "stripped"
    run(tool("strip"), shipped.path, "-o", stripped)
    recording = record_branches(stripped)
    convert(stripped, recording, pre_aggregated=True)
    again = bolt_py.optimize(shipped.original, f"{recording}.fdata", tmp_path / "again")
    assert again.stale_share == 0 and again.coverage > 0.9
    assert sum(count for count, _ in branch_profile(stripped).values()) == sum(
        count for count, _ in branch_profile(shipped.original).values()
    )


def test_the_image_and_the_symbols_come_back(shipped):
    original = read_binary(shipped.original)
    restored = as_original(read_binary(shipped.path))
    assert [(s.name, s.address, restored.content(s)) for s in restored.code_areas] == [
        (s.name, s.address, original.content(s)) for s in original.code_areas
    ]
    for name in (".rodata", ".data"):
        assert restored.content(restored.section(name)) == original.content(original.section(name))


def test_an_output_of_the_first_release(tmp_path):
    """Its map lacks the bytes under the entry jumps."""
    for name in ("traced", "traced.bolt"):
        packed = (ROOT / "tests" / "golden" / f"{name}-v1.gz").read_bytes()
        (tmp_path / name).write_bytes(gzip.decompress(packed))
        (tmp_path / name).chmod(0o755)
    assert branch_profile(tmp_path / "traced.bolt") == branch_profile(tmp_path / "traced")


@pytest.mark.parametrize("ids_in", ["header", "mappings"])
def test_timer_samples_of_both_files_add_up(shipped, tmp_path, ids_in):
    """Each process runs a file of the same name, as when one has replaced the other."""
    event = Event(PLAIN, maps_with_build_ids=ids_in == "mappings")
    records, build_ids = [], {}
    for pid, path in enumerate((shipped.original, shipped.path), 10):
        binary, name = read_binary(path), f"/gone/{pid}/{shipped.path.name}"
        base = 0x555500000000 * binary.is_position_independent
        build_ids[name] = binary.build_id
        own = {"pid": pid, "build_id": binary.build_id * event.maps_with_build_ids}
        for load in binary.loads:
            if load.flags & 1:
                start, offset = load.address & -4096, load.offset & -4096
                size = load.address + load.file_size - start
                records.append(event.mmap2(name, base + start, size, offset, **own))
        records += [event.sample(ip=base + symbols(path)["work"], pid=pid)] * pid
    recording = tmp_path / "perf.data"
    recording.write_bytes(file_format([event], records, build_ids if ids_in == "header" else None))
    result = bolt_py.aggregate(shipped.path, [recording], tmp_path / "both")
    assert parse_fdata(tmp_path / "both").profile.samples == {("work/1", 0): 21}
    assert (result.samples, result.ignored, result.warnings) == (21, 0, ())


def test_the_original_accepts_a_recording_of_its_output(shipped, tmp_path):
    recording = tmp_path / "perf.data"
    options = "-q", "-N", "-e", "cpu-clock:u", "-F", "20000", "-o", recording
    run(tool("perf"), "record", *options, shipped.path)
    profile = convert(shipped.original, recording)
    assert profile.samples == convert(shipped.path, recording).samples
    assert "work/1" in {name for name, _ in profile.samples}


def test_each_instruction_translates_to_the_one_that_the_original_runs(shipped):
    original, output = read_binary(shipped.original), read_binary(shipped.path)

    def path_of(binary, program):
        """Without what layout adds and removes."""
        places = np.array([place for place in instructions(program) if place])
        return places[np.isin(decode_at(binary, places).kind, (x86.PLAIN, x86.JCC))].tolist()

    places = bolt_py.translate(shipped.path, path_of(output, shipped.path))
    assert sum(place.moved for place in places) > 0.9 * len(places)
    olds = np.array([place.address for place in places])
    olds = olds[np.isin(decode_at(original, olds).kind, (x86.PLAIN, x86.JCC))].tolist()
    olds = [old for old, following in pairwise([*olds, 0]) if old != following]
    assert olds == path_of(original, shipped.original)
    starts = symbols(shipped.original)
    assert all(starts[p.function] + p.offset == p.address for p in places if "@" not in p.function)


def test_a_damaged_output_gives_a_profile_or_an_error(tmp_path):
    data = gzip.decompress((ROOT / "tests" / "golden" / "traced.bolt-v1.gz").read_bytes())
    path, chance = tmp_path / "app", random.Random(1)
    path.write_bytes(data)
    path.chmod(0o755)
    recording, binary, converted = record_branches(path), read_binary(path), 0
    for name in (".bolt.text", ".text", ".symtab", ".rela.dyn", ".eh_frame") * 2:
        section, damaged = binary.section(name), bytearray(data)
        for _ in range(20):
            damaged[section.offset + chance.randrange(section.size)] = chance.randrange(256)
        path.write_bytes(damaged)
        with suppress(bolt_py.BoltError):
            options = bolt_py.AggregateOptions(pre_aggregated=True, thread_count=1)
            converted += bool(
                bolt_py.aggregate(path, [recording], tmp_path / "out", options).records
            )
    assert converted
