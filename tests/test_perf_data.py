"""The perf.data reader, on real recordings and on built ones."""

import contextlib
import hashlib
import json
import os
import random
import struct
import threading
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import perf_builder as pb
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bolt_py.errors import BadInputError, BoltError
from bolt_py.profile.model import EXTERNAL, Target, combine
from bolt_py.profile.perf import counts as perf_counts
from bolt_py.profile.perf import reader as perf
from bolt_py.profile.perf import records as perf_records
from bolt_py.profile.perf.file import is_perf_data, open_perf_file
from bolt_py.profile.perf.reader import read_perf_data
from bolt_py.profile.perf.samples import decode_samples

REAL = Path(__file__).resolve().parents[2] / "shared" / "perf-data"
EXPECTED = json.loads((REAL / "expected.json").read_text()) if REAL.is_dir() else {}

BUILD_ID, OTHER_ID = bytes(range(1, 21)), bytes(range(2, 22))
APP = Target("app", BUILD_ID, True, ((0x1000, 0x1000, 0x3000),))
BIAS, LIBRARY, KERNEL = 0x5555_0000_0000, 0x7F00_0000_0000, 0xFFFF_FFFF_8100_0000
EVENT = pb.Event()
FORMATS = [pb.file_format, pb.pipe_format]
BRANCHES = [[0x1010, 0x1100, 1, 0], [0x1120, 0x2000, 1, 1]]
TRACES = [[0x1010, 0x1100, 0x1120, 1]]


def load(event=EVENT, path="/bin/app", bias=BIAS, **options):
    return event.mmap2(path, bias + 0x1000, 0x3000, 0x1000, **options)


def hit(event=EVENT, bias=BIAS, **options):
    stack = [(bias + 0x1120, bias + 0x2000, 1), (bias + 0x1010, bias + 0x1100)]
    return event.sample(stack, ip=bias + 0x2004, **options)


def built(*records, event=EVENT):
    return pb.file_format([event], records, {"/bin/app": BUILD_ID})


def patched(data, offset, *values):
    return data[:offset] + pb.words(*values) + data[offset + 8 * len(values) :]


def assert_hits(recording, count=1):
    assert recording.branches.tolist() == [[a, b, count * n, count * m] for a, b, n, m in BRANCHES]
    assert recording.traces.tolist() == [[*row[:3], count] for row in TRACES]


@pytest.fixture
def read(tmp_path):
    def read(data, target=APP, **options):
        (tmp_path / "perf.data").write_bytes(data)
        return read_perf_data(tmp_path / "perf.data", target, **options)

    return read


def checksum(pairs):
    digests = (hashlib.sha256(struct.pack("<QQ", *pair)).digest() for pair in pairs)
    return f"{sum(int.from_bytes(digest[:8], 'little') for digest in digests) % 2**64:016x}"


@pytest.mark.skipif(not EXPECTED, reason="the real recordings are not here")
@pytest.mark.parametrize("name", EXPECTED)
def test_real_recording(name):
    places, entries, depths, kinds = [], [], [], Counter()
    with open_perf_file(REAL / name) as file:
        for chunk in file.chunks():
            kinds.update(record.kind for record in chunk.records(perf_records.PROCESS_RECORDS))
            for samples in decode_samples(chunk, chunk.samples, file.events):
                places += zip(samples.pids.tolist(), samples.ips.tolist())
                entries += np.transpose(samples.entries(samples.depths >= 0)).tolist()
                if samples.event.sample_type & pb.BRANCH_STACK:
                    depths += samples.depths.tolist()
    found = {
        "samples": len(places),
        "samples_with_branch_field": len(depths),
        "empty_branch_stacks": depths.count(0),
        "branch_entries": len(entries),
        "zero_entries": sum(entry[:2] == [0, 0] for entry in entries),
        "mispredicted_entries": sum(entry[2] & 1 for entry in entries),
        "branch_checksum": checksum(entry[:2] for entry in entries),
        "pid_ip_checksum": checksum(places),
    }
    assert found == {key: EXPECTED[name][key] for key in found}
    for kind, label in {1: "MMAP", 3: "COMM", 7: "FORK", 10: "MMAP2"}.items():
        assert kinds[kind] == EXPECTED[name]["records"][label]
    assert file.warnings == []
    with pytest.raises(BadInputError, match="another program"):
        read_perf_data(REAL / name, APP)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "event",
    [
        *(pb.Event(attr_size=size) for size in (64, 80, 96, 112, 136, 256)),
        pb.Event(0xFFF | pb.IDENTIFIER, pb.ANY_USER | pb.HW_INDEX),
        *(pb.Event(EVENT.fields | pb.READ, read_format=bits) for bits in (0, 7, 8, 23, 31)),
        pb.Event(EVENT.fields & ~pb.TIME),
        pb.Event(sample_id_all=False),
    ],
)
def test_layouts(read, form, event):
    recording = read(form([event], [load(event), hit(event)], {"/bin/app": BUILD_ID}))
    assert_hits(recording)
    assert (recording.samples, recording.entries, recording.ignored) == (1, 2, 0)
    assert (recording.events, recording.warnings) == (["cycles:u:"], [])


@pytest.mark.parametrize("form", FORMATS)
def test_several_events(read, form):
    plain = pb.Event(pb.PLAIN | pb.IDENTIFIER, id=1)
    stacks = pb.Event(EVENT.fields | pb.IDENTIFIER | pb.CPU | pb.CALLCHAIN, id=2)
    records = [hit(plain), hit(stacks), load(stacks), hit(replace(plain, id=3))]
    data = form([plain, stacks], records, {"/bin/app": BUILD_ID}, ["cpu-clock", "br_inst:upp"])
    recording = read(data)
    assert_hits(recording)
    assert recording.events == ["br_inst:upp:"]
    assert "does not describe" in recording.warnings[0]
    assert "1 samples of events without branch stacks" in recording.warnings[1]
    assert read(data, basic_events=True).ips.tolist() == [[0x2004, 2]]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("version", [1, 2])
def test_compression(read, form, version):
    records = pb.compressed([hit(time=n) for n in range(5, 45)], version=version)
    records.insert(2, load())
    assert_hits(read(form([EVENT], records)), 40)


@pytest.mark.parametrize("form", FORMATS)
def test_fifo(tmp_path, form, monkeypatch):
    monkeypatch.setattr(perf_records, "CHUNK_SIZE", 256)
    monkeypatch.setattr(perf, "PIPE_LOOKAHEAD", 1024)
    data = form([EVENT], [*[hit()] * 5, load(), *[hit()] * 45], {"/bin/app": BUILD_ID})
    os.mkfifo(fifo := tmp_path / "fifo")
    writer = threading.Thread(target=fifo.write_bytes, args=[data], daemon=True)
    writer.start()
    recording = read_perf_data(fifo, APP)
    writer.join()
    assert_hits(recording, 50)
    assert recording.warnings == []


def test_payloads_and_unknown_records_are_passed_over(read, monkeypatch):
    monkeypatch.setattr(perf_records, "CHUNK_SIZE", 128)
    payload = hit() * 4
    tracing = pb.record(66, struct.pack("<I", len(payload))) + payload
    auxtrace = pb.record(71, pb.words(len(payload), 0, 0, 0, 0)) + payload
    records = [load(), tracing, hit(), auxtrace, pb.record(999, b"odd"), hit()]
    assert_hits(read(pb.pipe_format([EVENT], records)), 2)


@pytest.mark.parametrize("size", [0x3000, 1 << 27, 1 << 33])
@pytest.mark.parametrize("chunk_size", [3000, 1 << 20])
def test_random_stacks_against_plain_counting(read, monkeypatch, size, chunk_size):
    monkeypatch.setattr(perf_records, "CHUNK_SIZE", chunk_size)
    monkeypatch.setattr(perf_counts, "KEY_BATCH", 500)
    monkeypatch.setattr(perf_counts, "ROW_BATCH", 100)
    rng = random.Random(1)
    inside = [0x1000, 0x1001, 0x11FD, 0x11FE, 0x1200, 0x1000 + size - 9, 0x1000 + size - 1]
    biases = {9: BIAS, 10: BIAS + (1 << 40)}
    records = [EVENT.mmap("/app", b + 0x1000, size, 0x1000, pid=p) for p, b in biases.items()]
    taken, missed, traces = Counter(), Counter(), Counter()
    for _ in range(300):
        pid = rng.choice([9, 10, 11])
        bias = biases.get(pid, BIAS)
        link = {bias + address: address for address in inside}
        pool = [*link, 0, 9, bias + 0xFFF, bias + 0x1000 + size, LIBRARY, KERNEL]
        stack = [(*rng.choices(pool, k=2), rng.getrandbits(64)) for _ in range(rng.randrange(12))]
        records.append(EVENT.sample(stack, pid=pid))
        kept = [
            (link.get(source, EXTERNAL), link.get(target, EXTERNAL), flags & 1)
            for source, target, flags in stack
            if KERNEL not in (source, target) and flags >> 24 & 3 != 1 and pid in biases
        ]
        taken.update(entry[:2] for entry in kept if entry[:2] != (EXTERNAL, EXTERNAL))
        missed.update(entry[:2] for entry in kept if entry[2])
        traces.update((*older[:2], newer[0]) for newer, older in pairwise(kept))
    recording = read(built(*records), replace(APP, segments=((0x1000, 0x1000, size),)))
    assert recording.branches.tolist() == [[*key, taken[key], missed[key]] for key in sorted(taken)]
    assert recording.traces.tolist() == [[*key, traces[key]] for key in sorted(traces)]


def test_fork_and_exec_in_any_file_order(read, monkeypatch):
    monkeypatch.setattr(perf_records, "CHUNK_SIZE", 256)
    moved = BIAS + 0x100000
    records = [
        load(time=10),
        hit(time=9),  # Too early.
        EVENT.fork(10, 10, 11),
        EVENT.comm(10, 12, is_exec=False),
        EVENT.fork(20, 10, 20),
        hit(pid=20, time=21),
        EVENT.comm(20, 22),
        hit(pid=20, time=23),  # Runs another program.
        load(pid=20, bias=moved, time=24),
        hit(pid=20, bias=moved, time=25),
        EVENT.fork(20, 99, 26),
        hit(pid=20, bias=moved, time=27),  # The pid was used again.
        hit(time=30),
        load(path="/lib/other.so", time=31),
        hit(time=32),  # Something else is there now.
    ]
    for seed in range(5):
        random.Random(seed).shuffle(records)
        recording = read(built(*records))
        assert_hits(recording, 3)
        assert (recording.samples, recording.ignored) == (7, 4)


def test_two_loads_in_one_process(read):
    assert_hits(read(built(load(), load(bias=LIBRARY), hit(), hit(bias=LIBRARY))), 2)


def test_text_moved_to_anonymous_memory_still_counts(read):
    assert_hits(read(built(load(), load(path="//anon", time=2), hit())))


@pytest.mark.parametrize(
    ("target", "mappings", "bias"),
    [
        (replace(APP, is_position_independent=False), [(0x1000, 0x3000, 0x1000)], 0),
        (replace(APP, segments=((0x8, 0x1008, 0x2000),)), [(0x1000, 0x3000, 0)], BIAS),
        (APP, [(0x1000, 0x1000, 0x1000), (0x2000, 0x2000, 0x2000)], BIAS),
        (
            replace(APP, segments=((0x1000, 0x1000, 0x800), (0x5000, 0x2000, 0x10))),
            [(0x1000, 0x1000, 0x1000), (0x2000, 0x1000, 0x5000)],
            BIAS,
        ),
    ],
    ids=["fixed address", "unaligned segment", "split mapping", "two segments"],
)
def test_load_bias(read, target, mappings, bias):
    records = [EVENT.mmap2("/bin/app", bias + at, size, offset) for at, size, offset in mappings]
    data_mapping = load(bias=bias + 0x800, protection=1, time=2)
    assert_hits(read(built(*records, data_mapping, hit(bias=bias)), target))


@pytest.mark.parametrize("path", ["/my files/my app", "/bin/my app (deleted)"])
def test_choice_by_name(read, path):
    recording = read(pb.file_format([EVENT], [load(path=path), hit()]), replace(APP, name="my app"))
    assert_hits(recording)
    assert "build id could not be checked" in recording.warnings[0]


@pytest.mark.parametrize("size", [8, 20, 32])
def test_choice_by_build_id(read, size):
    build_id = bytes(range(1, size + 1))
    renamed = replace(APP, name="renamed", build_id=build_id)
    listed = pb.file_format([EVENT], [load(), hit()], {"/bin/app": build_id[:20]})
    assert_hits(read(listed, renamed))
    assert_hits(read(pb.pipe_format([EVENT], [load(build_id=build_id[:20]), hit()]), renamed))


def test_another_build(read):
    data = pb.file_format([EVENT], [load(), hit()], {"/bin/app": OTHER_ID})
    with pytest.raises(BadInputError, match=f"another build of app.*{OTHER_ID.hex()}.*-ignore-b"):
        read(data)
    assert_hits(read(data, ignore_build_id=True))
    both = read(built(load(), hit(), load(pid=20, build_id=OTHER_ID), hit(pid=20)))
    assert_hits(both)
    assert "are ignored" in both.warnings[0]


def test_pid_limit_and_progress(read):
    data, calls = built(load(), EVENT.fork(20, 10, 2), hit(), hit(pid=20), hit()), []
    assert_hits(read(data, pid=20, progress=lambda *call: calls.append(call)))
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]
    assert_hits(read(data, max_samples=2), 2)
    with pytest.raises(BadInputError, match="no samples of pid 30"):
        read(data, pid=30)
    with pytest.raises(BadInputError, match="pid 30 did not have app loaded"):
        read(built(load(), hit(), hit(pid=30)), pid=30)


@pytest.mark.parametrize(
    "event", [pb.Event(pb.PLAIN), pb.Event(branch_type=pb.CALL_STACK), EVENT], ids=range(3)
)
def test_addresses_are_used_without_branch_entries(read, event):
    samples = [event.sample(ip=ip) for ip in (BIAS + 0x1234, BIAS + 0x1234, LIBRARY, KERNEL)]
    recording = read(built(load(event), *samples, event=event))
    assert not recording.has_branches
    assert recording.ips.tolist() == [[EXTERNAL, 2], [0x1234, 2]]


def test_the_frames_of_call_chains(tmp_path):
    event, user = pb.Event(pb.PLAIN | pb.CALLCHAIN), 2**64 - 512
    here, caller, outer = BIAS + 0x1234, BIAS + 0x2005, BIAS + 0x3005
    samples = [
        *[event.sample(ip=here, chain=[user, here, caller, outer])] * 2,
        event.sample(ip=here, chain=[user, here, outer]),
        event.sample(ip=here, chain=[user, here, LIBRARY, outer]),
        event.sample(ip=KERNEL, chain=[2**64 - 128, KERNEL, user, here, caller]),
        event.sample(ip=here, chain=[user, here]),
        event.sample(ip=caller, chain=[user, caller]),
        event.sample(ip=here, chain=[]),
        event.sample(ip=here, chain=[user, here, caller, 2**64 - 1]),  # perf discards it too.
    ]
    (tmp_path / "perf.data").write_bytes(built(*samples, event=event))
    with open_perf_file(tmp_path / "perf.data") as file:
        (chunk,) = file.chunks()
        (decoded,) = decode_samples(chunk, chunk.samples, file.events)
    frames, lengths = decoded.frames(decoded.depths >= 0)
    assert [chain.tolist() for chain in np.split(frames, lengths.cumsum()[:-1])] == [
        *[[here, caller, outer]] * 2,
        *([here, outer], [here, LIBRARY, outer], [here, caller], [here], [caller], [], []),
    ]


def test_wrong_path_entries_are_dropped(read):
    newer, older = (BIAS + 0x1120, BIAS + 0x2000, 1 | 3 << 24), (BIAS + 0x1010, BIAS + 0x1100)
    undone = (BIAS + 0x1110, BIAS + 0x3000, 1 << 24)
    assert_hits(read(built(load(), EVENT.sample([undone, newer, undone, (*older, 2 << 24)]))))


@pytest.mark.parametrize(
    ("branch", "depth", "count"),
    [
        ((0x1010, 0x1100), 32, 1),
        ((0x1010, 0x1100), 16, 2),
        ((0x1110, 0x1100), 32, 2),
        ((0x1210, 0x1100), 32, 1),
    ],
    ids=["forward", "not Skylake", "a loop", "back across a return"],
)
def test_doubled_newest_entry(read, branch, depth, count):
    code = (b"\x90" * 0x1200 + b"\xc3").ljust(0x4000, b"\x90")
    target = replace(APP, read=lambda address, size: code[address : address + size])
    stack = [[BIAS + address for address in branch]] * 2 + [(LIBRARY, LIBRARY)] * (depth - 2)
    recording = read(built(load(), EVENT.sample(stack)), target)
    assert recording.branches.tolist() == [[*branch, count, 0]]


@pytest.mark.parametrize(("read_format", "lost"), [(0, 24), (16, 12)])
def test_lost_records_are_counted(read, read_format, lost):
    event = pb.Event(read_format=read_format)
    losses = [pb.record(2, pb.words(1, 5)), pb.record(2, pb.words(1, 7))]
    losses += [pb.record(13, pb.words(12)), pb.record(13, pb.words(99), 1 << 15)]
    (warning,) = read(built(load(), *losses, hit(), event=event)).warnings
    assert f": {lost} records were lost" in warning


def test_directory(tmp_path):
    with pytest.raises(BadInputError, match="no file named data"):
        read_perf_data(tmp_path, APP)
    header = pb.file_format([EVENT], [EVENT.comm(10, 0)], {"/bin/app": BUILD_ID}, None, {24: b"1"})
    (tmp_path / "data").write_bytes(header)
    with pytest.raises(BadInputError, match="only the header"):
        read_perf_data(tmp_path, APP)
    parts = [
        hit() * 2,
        b"",
        b"".join(pb.compressed([hit(), load()])),
        b"".join(pb.compressed([hit()])),
    ]
    for number, part in enumerate(parts):
        (tmp_path / f"data.{number}").write_bytes(part)
    for path in (tmp_path, tmp_path / "data"):
        assert_hits(recording := read_perf_data(path, APP), 4)
        assert recording.warnings == []
    (tmp_path / "data.1").unlink()
    assert "data.1 is missing" in read_perf_data(tmp_path, APP).warnings[0]


def test_filtered_branches_give_no_traces(read):
    calls = pb.Event(branch_type=1 << 4)
    recording = read(built(load(), hit(), event=calls))
    assert (recording.branches.tolist(), recording.traces.tolist()) == (BRANCHES, [])


def test_empty_stacks_get_one_warning(read):
    event = pb.Event(EVENT.fields | pb.CALLCHAIN)
    recording = read(built(load(), hit(event), *[event.sample()] * 3, event=event))
    assert_hits(recording)
    assert recording.empty_stacks == 3
    (warning,) = recording.warnings
    assert "3 of 4 samples (75.0%)" in warning


def test_feature_table_outside_the_file(read):
    data = built(load(), hit())
    table = sum(struct.unpack_from("<QQ", data, 40))
    recording = read(patched(data, table, 0x50000100000001, 0xFFFFFFFF))
    assert_hits(recording)
    (warning,) = recording.warnings
    assert "BUILD_ID" in warning and "build id could not be checked" in warning


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pb.file_format([EVENT], [load(), hit(), hit()])[:-9], "cut short"),
        (pb.pipe_format([EVENT], [load(), hit(), hit()])[:-9], "cut short"),
        (patched(pb.file_format([EVENT], [load(), hit(), hit()])[:-9], 48, 0), "data size is 0"),
        (patched(pb.file_format([EVENT], [load(), hit(), bytes(99)]), 48, 0), "data size is 0"),
    ],
    ids=range(4),
)
def test_unfinished_recording(read, data, message):
    recording = read(data)
    assert_hits(recording)
    assert sum(message in warning for warning in recording.warnings) == 1


NO_IP = pb.Event(pb.TID | pb.TIME)
REFUSED = {
    "is empty": b"",
    "not a perf.data": b"B 1 2 3 4\n",
    "big-endian": b"2ELIFREP" + bytes(200),
    "header lies outside": built()[:50],
    "event table lies outside": patched(built(), 32, 1 << 60),
    "has no samples": built(load()),
    "another program": built(load(path="/bin/other"), hit()),
    "no sample fell in its code": built(load(), hit(bias=LIBRARY)),
    "do not fit its segments": built(EVENT.mmap("/bin/app", BIAS, 0x1000, 0x9000), hit()),
    "all are in the kernel": built(load(), EVENT.sample(ip=KERNEL)),
    "all are in its libraries": built(load(), EVENT.sample(ip=LIBRARY)),
    "all are of other processes": built(load(), hit(pid=11)),
    "another program .'other'": built(load(path="/x/other"), load(path="/libc.so.6"), hit()),
    "does not say what each process had loaded": built(hit()),
    "recorded on 'aarch64'": pb.file_format([EVENT], [hit()], features={6: b"\7\0\0\0aarch64"}),
    "hardware trace": built(load(), pb.record(70, bytes(8))),
    "`perf stat` wrote": built(pb.record(75, bytes(8))),
    "no samples before the cut": pb.pipe_format([EVENT], [load(), hit()])[:-9],
    "no samples; 7 records were lost": built(load(), pb.record(2, pb.words(1, 7))),
    "without their addresses": built(load(), NO_IP.sample(), event=NO_IP),
    "bad size": built(load(), bytes(8), hit()),
    "too short for its branch stack": built(load(), patched(hit(), 40, 1 << 61)),
    "does not describe its events": pb.pipe_format([], [hit()]),
    "compressed data is damaged": built(pb.record(81, b"not zstd")),
    "expands more than": built(*pb.compressed([pb.record(99, bytes(65000))] * 1200, piece=60000)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(read, message):
    with pytest.raises(BadInputError, match=message):
        read(REFUSED[message])


def test_combine(read):
    data = built(load(), hit())
    assert is_perf_data(data[:8]) and not is_perf_data(b"no_lbr\n")
    assert_hits(combine([read(data), read(data)]), 2)
    with pytest.raises(BadInputError, match="with and without branch stacks"):
        combine([read(data), read(data, basic_events=True)])


RICH = [pb.Event(0xFFF | pb.IDENTIFIER, read_format=15), pb.Event(pb.PLAIN | pb.IDENTIFIER, id=2)]
RICH_RECORDS = [load(RICH[0]), RICH[1].fork(20, 10, 5), hit(RICH[0], pid=20), hit(RICH[1])]
SOUND = [
    form(RICH, records, {"/bin/app": BUILD_ID}, ["a", "b"])
    for form in FORMATS
    for records in (RICH_RECORDS, pb.compressed(RICH_RECORDS, version=2))
]


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(SOUND), st.randoms(use_true_random=True))
def test_damage_gives_only_our_errors(read, sound, rng):
    data = bytearray(sound)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data))
        junk = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, bytes(8)])
        data[at : at + len(junk)] = junk
    with contextlib.suppress(BoltError):
        read(data[: rng.choice([None, None, rng.randrange(len(data))])])
