"""Reading, writing and merging fdata."""

import contextlib
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bolt_py.errors import BadInputError, BoltError
from bolt_py.profile.formats.fdata import parse_fdata, write_fdata
from bolt_py.profile.formats.lines import MAX_LINE_LENGTH
from bolt_py.profile.model import MAX_COUNT, Profile

BRANCHES = b"""\
0 [unknown] 0 1 main 21 0 4
1 a\\ b\\\\ 0 1 caf\xc3\xa9\xff/1 ff 0 1
1 main 1c 1 getpid@PLT 0 2 3
4 main a 3 [unknown] ffffffff81000000 1
"""
SAMPLES = b"boltedcollection\nno_lbr cycles:u:\n1 main 8 2\n"
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def read(tmp_path):
    def read(data, into=None):
        (tmp_path / "p.fdata").write_bytes(data)
        return parse_fdata(tmp_path / "p.fdata", into).profile

    return read


def written(profile):
    write_fdata(profile, file := io.BytesIO())
    return file.getvalue()


def test_content(read):
    assert read(BRANCHES) == Profile(
        branches={
            ("", 0, "main", 0x21): [4, 0],
            ("a b\\", 0, "caf\xe9\udcff/1", 0xFF): [1, 0],
            ("main", 0x1C, "getpid@PLT", 0): [3, 2],
        },
        memory={("main", 0xA, "", 0xFFFFFFFF81000000): 1},
    )
    assert read(SAMPLES) == Profile(
        samples={("main", 8): 2}, no_lbr=True, events=["cycles:u:"], bolted=True
    )


@pytest.mark.parametrize("clean", [BRANCHES, SAMPLES])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n" + data.replace(b"\n", b" \n \t\n "),
        lambda data: data.replace(b"1 ", b"1\t").replace(b" 0", b"   0"),
        lambda data: data.rstrip(b"\n"),
    ],
)
def test_ordinary_forms_are_written_back_clean(read, clean, change):
    assert written(read(change(clean))) == clean


def test_spellings_of_one_edge_add_up(read):
    profile = read(b"1 f a 0 [unknown] 0 1 2\n2 f 0A 0 libc.so.6 1234 1 3\n")
    assert profile.branches == {("f", 10, "", 0): [5, 2]}


@pytest.mark.parametrize("data", [BRANCHES, SAMPLES])
def test_every_way_of_adding_agrees(read, data):
    merged = Profile()
    merged.merge(read(data), "a")
    merged.merge(read(data), "b")
    assert merged == read(data, read(data)) == read(data + data) != read(data)


@pytest.mark.parametrize(
    ("other", "message"), [(SAMPLES, "no_lbr"), (b"boltedcollection\n" + BRANCHES, "boltedcoll")]
)
def test_kinds_do_not_mix(read, other, message):
    with pytest.raises(BadInputError, match=f"p.fdata:.*cannot mix.*{message}"):
        read(other, read(BRANCHES))
    with pytest.raises(BadInputError, match=f"^b: cannot mix.*{message}"):
        read(BRANCHES).merge(read(other), "b")


REFUSED = {
    ": the profile is empty": [b"", b"\n\n", b"no_lbr\n"],
    ":1: this is a YAML": [b"---\nheader:\n"],
    ":1: this is a perf.data": [b"PERFILE2h\0\0\0"],
    ":1: the sample .* needs a no_lbr": [b"1 f 0 1\n"],
    ":1: the line is longer": [b"1 " + b"f" * MAX_LINE_LENGTH],
    ":1: the offset": [b"1 f ffffffffffffffff 1 f 0 0 1\n"],
    ":2: counts add up": [b"1 f 0 1 f 0 0 %d\n" % MAX_COUNT * 2],
    ":2: expected .* after no_lbr": [b"no_lbr\n1 f 0 1 f 0 0 1\n"],
    ":5: cannot mix": [BRANCHES + b"no_lbr\n"],
    ":5: expected": [
        BRANCHES + line
        for line in (
            b"6 f 0 1 f 0 0 1",
            b"1 f 0x1 1 f 0 0 1",
            b"1 main 0 1 main 0 0 -1\n",
            b"1 main 0 1 main 0 0 1_0\n",
            b"1 main 0 1 main 0  1\n",
            b"1 f 0 1 f 0 0",
            b"1  0 1 f 0 0 1",
            b"1 main 0 1 main 0 0 " + b"9" * 5000 + b"\n",
        )
    ],
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(read, message):
    for data in REFUSED[message]:
        with pytest.raises(BadInputError, match=f"p.fdata{message}"):
            read(data)


@SEEDED
@given(st.text(" \t\\a0/\xa0\x0c\u2028", min_size=1), st.integers(0, MAX_COUNT))
def test_names_survive(read, name, number):
    profile = Profile(branches={(name, number, name, 0): [number, 0]})
    assert read(written(profile)) == profile


@SEEDED
@given(st.sampled_from([BRANCHES, SAMPLES]), st.integers(0, 130), st.binary(max_size=4))
def test_damage_gives_only_our_errors(read, data, at, junk):
    with contextlib.suppress(BoltError):
        written(read(data[:at] + junk + data[at + 1 :]))
