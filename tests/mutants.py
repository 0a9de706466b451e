"""Copies of a sound input and output, to be changed by address and then checked."""

import hashlib
import re
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from iced_x86 import Decoder
from toolchain import symbols

from bolt_py import pipeline
from bolt_py.elf import address_map as maps
from bolt_py.elf.binary import read_binary
from bolt_py.elf.eh_frame import read_eh_frame
from bolt_py.elf.headers import SEGMENT_HEADER
from bolt_py.errors import VerificationError


@contextmanager
def roomy_maps():
    """Outputs get spare bytes after their map, so that a test can rewrite it in place."""
    pack = maps.AddressMap.pack
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(maps.AddressMap, "pack", lambda self: pack(self) + bytes(256))
        yield


class Mutant:
    def __init__(self, sound, directory):
        self.sound, self.directory, self.symbols = sound, directory, symbols(sound.original)
        self.original, self.output = read_binary(sound.original), read_binary(sound.path)
        self.old, self.new = bytearray(self.original.data), bytearray(self.output.data)
        self.map = sound.address_map()
        self.code = []  # Each new instruction, with its piece's kind and its old address.
        for start, (kind, size, old) in zip(
            self.map.new_addresses.tolist(), self.map.pieces.tolist()
        ):
            for each in Decoder(64, self.output.read(start, size), ip=start):
                self.code.append((each, kind, old + each.ip - start))

    def copies(self, name):
        """The new instructions that come from a function's main part."""
        start = self.symbols[name]
        end = min(address for address in self.symbols.values() if address > start)
        return [i for i, kind, old in self.code if kind != maps.PADDING and start <= old < end]

    def first(self, name, wanted):
        return next(filter(wanted, self.copies(name)))

    def entry(self, name):
        return self.sound.function(name).new_address

    def patches(self, kind):
        return [row[1:] for row in self.map.patches.tolist() if row[0] == kind]

    def piece(self, kind, name):
        """The row and the instructions of the first piece of a kind that comes from a function."""
        starts, own = self.map.new_addresses.tolist(), {i.ip for i in self.copies(name)}
        row = next(n for n, at in enumerate(starts) if self.map.pieces[n, 0] == kind and at in own)
        size = self.map.pieces[row, 1]
        return row, [i for i, _, _ in self.code if 0 <= i.ip - starts[row] < size]

    def read(self, address, size):
        at = self.output.offset_of(address)
        return bytes(self.new[at : at + size])

    def write(self, address, content):
        at = self.output.offset_of(address)
        self.new[at : at + len(content)] = content

    def add(self, address, size, amount):
        value = int.from_bytes(self.read(address, size), "little") + amount
        self.write(address, (value % 256**size).to_bytes(size, "little"))

    def aim(self, branch, target):
        size = 1 if branch.len == 2 else 4
        self.add(branch.next_ip - size, size, target - branch.near_branch_target)

    def write_both(self, address, content):
        """As if the input had been like this all along."""
        self.write(address, content)
        at = self.original.offset_of(address)
        self.old[at : at + len(content)] = content

    def keep_pieces(self, rows):
        self.map = replace(self.map, pieces=self.map.pieces[rows], contexts=self.map.contexts[rows])

    def list_patches(self, rows):
        """Each row is a kind, an address, a base and the evidence."""
        rows = np.array(sorted(rows, key=lambda row: row[1]))
        old = b"".join(self.original.read(int(at), 5) for at in rows[rows[:, 0] == maps.ENTRY, 1])
        self.map = replace(self.map, patches=rows[:, :3], evidence=rows[:, 3], overwritten=old)

    def listed_patches(self):
        return np.column_stack([self.map.patches, self.map.evidence]).tolist()

    def drop_patch(self, address):
        self.list_patches([row for row in self.listed_patches() if row[1] != address])

    def change_segment(self, segment, **changes):
        at = self.output.header.segment_table
        at += SEGMENT_HEADER.size * self.output.segments.index(segment)
        self.new[at : at + SEGMENT_HEADER.size] = replace(segment, **changes).pack()

    def fde_at(self, address):
        frame = read_eh_frame(self.output)
        return frame, next(fde for fde in frame.fdes if fde.start <= address < fde.end)

    def check(self):
        address_map = replace(self.map, input_digest=hashlib.sha256(self.old).digest())
        self.write(self.output.section(".bolt.map").address, address_map.pack())
        for name, data in (("old", self.old), ("new", self.new)):
            (self.directory / name).write_bytes(data)
        return pipeline.check(self.directory / "old", self.directory / "new")

    def assert_refused(self, problem, name=None, address=None, size=1):
        """The message names the function, and one of the `size` addresses from `address` on."""
        with pytest.raises(VerificationError, match=problem) as caught:
            self.check()
        if name:
            found = re.match(r".*/new: ([\w.]+): at (0x[0-9a-f]+)", str(caught.value))
            assert found and found[1].removesuffix(".cold") == name, caught.value
            assert address <= int(found[2], 16) < address + size, caught.value
