"""Files as releases wrote them. Every later release must read all that they hold.

They come from two runs of programs/assorted.cpp. Never regenerate one: add one for a new version.
"""

import gzip
import io
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import bolt_py
from bolt_py.elf.address_map import AddressMap, parse_address_map
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError
from bolt_py.profile.formats.fdata import parse_fdata

GOLDEN = Path(__file__).resolve().parent / "golden"
COUNTERS = gzip.decompress((GOLDEN / "counters-v1.gz").read_bytes())
ADDRESS_MAP = (GOLDEN / "address-map-v1").read_bytes()


def as_fdata(path):
    output = io.BytesIO()
    bolt_py.merge([path], output)
    return output.getvalue()


def test_counter_file_of_version_1(tmp_path):
    (tmp_path / "counts").write_bytes(COUNTERS)
    assert as_fdata(tmp_path / "counts") == (GOLDEN / "branches.fdata").read_bytes()


def test_counter_file_of_version_2(tmp_path):
    """It was reset after a run before the two."""
    (tmp_path / "counts").write_bytes(gzip.decompress((GOLDEN / "counters-v2.gz").read_bytes()))
    stamp, counts = as_fdata(tmp_path / "counts").split(b"\n", 1)
    assert re.fullmatch(rb"0 \[build:[0-9a-f]{32}\] 0 0 \[unknown\] 0 0 0", stamp)
    assert counts == (GOLDEN / "branches.fdata").read_bytes()


def test_version_1_cannot_be_reset(tmp_path):
    (tmp_path / "counts").write_bytes(COUNTERS)
    with pytest.raises(BadInputError, match="version 1 cannot be reset"):
        bolt_py.merge([tmp_path / "counts"], None, reset=True)


def test_a_very_regular_address_map_can_be_read():
    pieces = np.array([[0, 8, 8 * n] for n in range(200_000)])
    none = np.zeros((0, 3), np.int64)
    packed = AddressMap(bytes(32), 4096, pieces, none, 0 * pieces[:, 0], none[:, 0]).pack()
    assert (parse_address_map(Reader.over("the map", packed)).pieces == pieces).all()


def test_address_map_of_version_1():
    reader = Reader.over("the map", ADDRESS_MAP)
    found = parse_address_map(reader)
    lines = [f"input {found.input_digest.hex()}", f"code {found.code_address:#x}"]
    lines += [f"piece {kind} {size} {old:#x}" for kind, size, old in found.pieces.tolist()]
    lines += [f"patch {kind} {at:#x} {base:#x}" for kind, at, base in found.patches.tolist()]
    assert lines == (GOLDEN / "address-map-v1.txt").read_text().splitlines()
    assert reader.left == 0


@pytest.mark.parametrize("name", ["branches.fdata", "samples.fdata", "branches-with-build.fdata"])
def test_fdata_is_written_back_as_it_was(name):
    assert as_fdata(GOLDEN / name) == (GOLDEN / name).read_bytes()


def test_fdata_means_what_it_meant():
    branches, samples = (
        parse_fdata(GOLDEN / f"{name}.fdata").profile for name in ("branches", "samples")
    )
    assert branches.branches["catcher", 4, "thrower", 0] == [2000, 0]
    assert branches.branches["", 0, "main", 0] == [2, 0]
    assert samples.samples == {("catcher.cold/1", 0x11): 3, ("main", 0x18): 40, ("odd name", 0): 1}
    assert samples.memory == {("leaf", 7, "total", 0): 5}
    assert samples.events == ["cpu-clock:u:"]


def test_later_versions_are_refused_by_number(tmp_path):
    later = struct.pack("<I", 99)
    (tmp_path / "counts").write_bytes(COUNTERS[:8] + later + COUNTERS[12:])
    with pytest.raises(BadInputError, match="counter file of version 99"):
        as_fdata(tmp_path / "counts")
    with pytest.raises(BadInputError, match="address map of version 99"):
        parse_address_map(Reader.over("the map", ADDRESS_MAP[:8] + later + ADDRESS_MAP[12:]))
