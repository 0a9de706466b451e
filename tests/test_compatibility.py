"""Outputs as releases wrote them. Never regenerate one: add one for a new version.

`assorted` is programs/assorted.cpp. The map is of that program with a vtable and two more tables.
"""

import gzip
from pathlib import Path

import numpy as np
import pytest
from commands import call

from bolt_py import pipeline
from bolt_py.elf import address_map as maps
from bolt_py.elf.binary import read_binary
from bolt_py.elf.reader import Reader
from bolt_py.errors import VerificationError

GOLDEN = Path(__file__).resolve().parent / "golden"


@pytest.fixture
def released(tmp_path):
    """An input, and its output with a map of version 1."""
    paths = [tmp_path / name for name in ("assorted", "assorted.bolt-v1")]
    for path in paths:
        path.write_bytes(gzip.decompress((GOLDEN / f"{path.name}.gz").read_bytes()))
    return paths


def test_an_output_of_version_1_passes_the_check(released):
    original, output = released
    assert "203 instructions" in "".join(call("bolt", original, "-check", output))


def test_a_changed_output_of_version_1_does_not(released):
    original, output = released
    data = bytearray(output.read_bytes())
    data[data.index(b"\x21\x43\x05\0", read_binary(output).section(".bolt.text").offset)] ^= 1
    output.write_bytes(data)
    with pytest.raises(VerificationError, match=r"twig: .* differs from the original"):
        pipeline.check(original, output)


def listing(found):
    lines = [f"input {found.input_digest.hex()}", f"build id {found.input_build_id.hex()}"]
    lines += [f"code {found.code_address:#x}", f"overwritten {found.overwritten.hex()}"]
    for form, rows in (
        ("segment {:#x} {:#x} {:#x}", found.input_code),
        ("piece {} {} {:#x} in {}", np.column_stack([found.pieces, found.contexts])),
        ("patch {} {:#x} {:#x} by {}", np.column_stack([found.patches, found.evidence])),
        ("inlined {} {:#x}", found.inlined),
        ("part {:#x} {:#x}", found.parts),
    ):
        lines += [form.format(*row) for row in rows.tolist()]
    return lines


def test_address_map_of_version_2():
    reader = Reader.over("the map", (GOLDEN / "address-map-v2").read_bytes())
    found = maps.parse_address_map(reader)
    assert listing(found) == (GOLDEN / "address-map-v2.txt").read_text().splitlines()
    assert (found.version, reader.left) == (2, 0)
    assert set(found.evidence.tolist()) == {1, 2, 3, 4, 5}
    assert set(found.pieces[:, 0].tolist()) == set(range(10))
    assert len(found.inlined) and len(found.parts)
