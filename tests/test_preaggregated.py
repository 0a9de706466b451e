"""Reading pre-aggregated profiles."""

import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bolt_py.errors import BadInputError, BoltError
from bolt_py.profile.formats.preaggregated import read_preaggregated
from bolt_py.profile.model import EXTERNAL, NO_SOURCE

CLEAN = b"""\
E cycles:u
B 10 20 3 1
B abc123:10 20 1 1
B X:10 30 1 0
B 0 X:5 9 0
T 10 20 28 2
T 40 50 ffffffffffffffff 1
R 60 15 18 4
F 20 28 5
f 30 38 6
r 30 38 1
S 24 7
"""


@pytest.fixture
def read(tmp_path):
    def read(data, basic_events=False, **options):
        (tmp_path / "p.txt").write_bytes(data)
        return read_preaggregated(tmp_path / "p.txt", basic_events=basic_events, **options)

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n\r\n"),
        CLEAN.replace(b" ", b" \t").rstrip(),
    ],
    ids=range(3),
)
def test_every_kind_of_line(read, data):
    recording = read(data)
    assert recording.has_branches and recording.events == ["cycles:u"]
    assert recording.branches.tolist() == [
        [EXTERNAL, 0x30, 1, 0],
        [0x10, 0x20, 6, 2],
        [0x40, 0x50, 1, 0],
    ]
    assert recording.traces.tolist() == [
        [NO_SOURCE, 0x20, 0x28, 5],
        [EXTERNAL, 0x30, 0x38, 7],
        [0x10, 0x20, 0x28, 2],
        [0x60, 0x15, 0x18, 4],
    ]
    assert "-ba" in recording.warnings[0]


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("T ffffffffffffffff 20 28 5", "F 20 28 5"),
        ("T -1 20 28 5", "F 20 28 5"),
        ("T 0xFFFFFFFFFFFFFFFE 20 28 5", "f 20 28 5"),
        ("T -2 20 28 5", "f 20 28 5"),
        ("R -3 20 28 5 0", "r 20 28 5"),
        ("B 10 20 5", "B 10 20 5 0"),
        ("T 10 20 -1 5 2", "B 10 20 5 2"),
        ("B deadbeef:10 AB12:20 5", "B X:0 20 5"),
        ("T 10 deadbeef:20 deadbeef:28 5", "T 10 0 0 5"),
    ],
)
def test_lines_that_mean_the_same(read, line, meaning):
    first, second = (read(text.encode(), build_id=b"\xab\x12") for text in (line, meaning))
    assert first.branches.tolist() == second.branches.tolist()
    assert first.traces.tolist() == second.traces.tolist()


def test_addresses_of_several_files(read):
    def branches(data, **options):
        return read(data, build_id=b"\xab", **options).branches[:, :2].tolist()

    assert branches(b"B 10 ab:20 1\n") == [[0x10, 0x20]]
    assert branches(b"B 10 ab:20 1\n", is_library=True) == [[EXTERNAL, 0x20]]
    assert branches(b"B 10 20 1\n", is_library=True) == [[0x10, 0x20]]
    with pytest.raises(BadInputError, match="build id cd, not ab; pass -ignore-build-id"):
        branches(b"B cd:10 cd:20 1\n")


def test_samples(read):
    for recording in (read(CLEAN, basic_events=True), read(b"S 24 3\nS 24 4\n")):
        assert not recording.has_branches
        assert recording.ips.tolist() == [[0x24, 7]]
    with pytest.raises(BadInputError, match="-ba needs S lines"):
        read(b"B 1 2 3 0\n", basic_events=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"E cycles\n", ": the profile is empty"),
        (b"\nQ 1 2\n", ":2: a line starts with"),
        (b"B 1 2\n", r":1: expected B FROM TO COUNT \[MISPREDICTED]"),
        (b"F 1 2 3 0\n", ":1: expected F START END COUNT,"),
        (b"T -4 2 3 1\n", ":1: '-4' is not a hexadecimal address"),
        (b"F 1 g 3\n", ":1: 'g' is not a hexadecimal address"),
        (b"F 1 2 -3\n", ":1: '-3' is not a decimal count"),
        (b"S 1 9000000000000000000\n" * 2, ":2: counts add up"),
    ],
)
def test_refusals(read, data, message):
    with pytest.raises(BadInputError, match=f"p.txt{message}"):
        read(data)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(CLEAN)), st.binary(max_size=4), st.booleans())
def test_damage_gives_only_our_errors(read, at, junk, basic_events):
    with contextlib.suppress(BoltError):
        read(CLEAN[:at] + junk + CLEAN[at + 1 :], basic_events)
