"""A build's code as flat tables, with hashes that a rebuild leaves alone.

Nothing here has to be right, so it is far cheaper than lifting: a function is one region, and jump
tables are not read.
"""

import zlib
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.tokens import Tokens, read_tokens
from bolt_py.arrays import Bools, Ints, find, ints, windows
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import raw
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.elf.symbols import read_symbols
from bolt_py.lift.regions import Regions
from bolt_py.profile.matching.tables import NONE, join, look_up, mix, run_starts, total
from bolt_py.workers import Workers

TRAP = x86.RIGID  # As a block's exit.
_TEXT = np.isin(np.arange(256), [9, 10, *range(32, 127)])


class Steps(NamedTuple):
    """Instructions."""

    address: Ints
    kind: Ints
    target: Ints
    token: Ints  # 0 for one that says nothing about the source.


class Blocks(NamedTuple):
    start: Ints
    last: Ints  # The address of the last instruction.
    end: Ints
    region: Ints
    exit: Ints  # JCC, JMP, INDIRECT_JMP, RET, TRAP or PLAIN.
    condition: Ints
    target: Ints
    tight: Ints  # A hash of all tokens, in any order; 0 if there are none.
    loose: Ints  # One of the operations alone, without moves.
    tight_bits: Ints  # A bit for each token, so that similar blocks share bits.
    loose_bits: Ints


class References(NamedTuple):
    site: Ints
    region: Ints
    callee: Ints  # The region that is called, or whose address is taken; or NONE.
    name: Ints  # A hash of the import or the string; or 0.
    context: Ints  # The loose hash of the block.


class Functions(NamedTuple):
    region: Ints
    shape: Ints  # Equal for the same operations and branches in the same order.


class Code(NamedTuple):
    steps: Steps
    blocks: Blocks
    references: References
    functions: Functions


@dataclass(frozen=True)
class Build:
    binary: Binary
    regions: Regions

    @cached_property
    def slots(self) -> tuple[Ints, Ints, Ints]:
        """For each word that the loader fills: its place, its value, and a hash of its import."""
        rows = read_dynamic_relocations(self.binary)
        symbols = read_symbols(self.binary, c.SHT_DYNSYM)
        index = np.where(rows.symbols < len(symbols.entries), rows.symbols, NONE)
        names = np.zeros(len(symbols.entries), np.int64)
        for symbol in np.flatnonzero(symbols.entries["section"] == 0)[1:].tolist():
            names[symbol] = hash_name(symbols.name(symbol))
        values = look_up(symbols.values, index, 0) + rows.addends
        return rows.places, values, look_up(names, index, 0)

    @cached_property
    def stub_slots(self) -> Ints:
        return ints([region.got_slot for region in self.regions.all])

    def size_of(self, regions: Ints) -> list[int]:
        sizes: list[int] = (self.regions.ends - self.regions.starts)[regions].tolist()
        return sizes

    def resolve(self, addresses: Ints) -> tuple[Ints, Ints]:
        """The region that each address stands for, and a hash of its import or its string."""
        places, values, imports = self.slots
        stub = look_up(self.stub_slots, find(self.regions.starts, addresses), 0)
        slot = find(places, np.where(stub > 0, stub, addresses))
        addresses = np.where(slot >= 0, look_up(values, slot), addresses)
        callees, names = find(self.regions.starts, addresses), look_up(imports, slot, 0)
        data = np.flatnonzero((names == 0) & (self.regions.locate(addresses) < 0))
        names[data] = self._hash_strings(addresses[data])
        return callees, names

    def _hash_strings(self, addresses: Ints) -> Ints:
        """Of their start only, as Rust's strings have no end."""
        offsets = self.binary.offsets_of(addresses, 16)
        words = windows(self.binary.data, "<i8")
        head = np.column_stack([words[offsets], words[offsets + 8]]).view(np.uint8)
        is_text = np.logical_and.accumulate(_TEXT[head], axis=1)
        low, high = (head * is_text).view(np.int64).T
        return np.asarray(mix(low, high & 0xFFFFFFFF) * (is_text[:, 2] & (offsets >= 0)))


def hash_name(name: str) -> int:
    return zlib.crc32(raw(name)) + (len(name) << 32)


def read_code(build: Build, regions: Ints, workers: Workers) -> Code:
    _ = build.slots, build.stub_slots  # For the workers to share.
    read = partial(read_batch, build)
    parts = list(workers.map("Matching", read, regions.tolist(), build.size_of(regions)))
    return join_code(parts or [read([])])


def join_code(parts: list[Code]) -> Code:
    steps, blocks, references, functions = zip(*parts)
    return Code(join(steps), join(blocks), join(references), join(functions))


def read_batch(build: Build, batch: list[int]) -> Code:
    binary, regions = build.binary, ints(batch)
    starts, ends = build.regions.starts[regions], build.regions.ends[regions]
    pieces = [(a, binary.read(a, b - a)) for a, b in zip(starts.tolist(), ends.tolist())]
    code, firsts, _ = x86.decode(pieces)
    owner = np.repeat(np.arange(len(batch)), np.diff(firsts))
    last = binary.loads[-1]
    image = range(binary.loads[0].address, last.address + last.memory_size)
    offsets = code.address + (binary.offsets_of(starts) - starts)[owner]
    tokens = read_tokens(
        code, binary.data, offsets, range(0) if binary.is_position_independent else image
    )

    is_jump = (code.kind == x86.JCC) | (code.kind == x86.JMP)
    is_inner = is_jump & (code.target >= starts[owner]) & (code.target < ends[owner])
    landing = np.full(len(owner), NONE)
    landing[is_inner] = find(code.address, code.target[is_inner])
    sites = np.flatnonzero((tokens.address >= 0) & ~is_inner)
    callees, names = build.resolve(tokens.address[sites])
    named = np.zeros(len(owner), np.int64)
    named[sites] = names
    says = (tokens.operation != 0) | (named != 0)
    tight = mix(tokens.operation, tokens.offset, tokens.constant, named) * says
    loose = mix(tokens.operation, named) * ((says & ~tokens.is_move) | (named != 0))

    exits = np.where((code.kind >= x86.JCC) & (code.kind <= x86.RET), code.kind, x86.PLAIN)
    exits[tokens.is_trap] = TRAP
    heads = _find_leaders(exits, tokens, landing, run_starts(owner))
    tails = np.append(heads[1:], len(owner))[: len(heads)] - 1
    blocks = Blocks(
        *(code.address[heads], code.address[tails], (code.address + code.size)[tails]),
        *(regions[owner[heads]], exits[tails], code.opcode[tails], code.target[tails]),
        *(np.add.reduceat(hashes, heads) for hashes in (tight, loose)),
        *(np.bitwise_or.reduceat(bit_of(hashes), heads) for hashes in (tight, loose)),
    )
    known = (callees >= 0) | (names != 0)
    sites = sites[known]
    context = blocks.loose[np.searchsorted(heads, sites, side="right") - 1]
    references = References(
        code.address[sites], regions[owner[sites]], callees[known], names[known], context
    )
    first = ints(firsts)[owner]
    shapes = mix(code.id, np.arange(len(owner)) - first, (landing - first) * is_inner)
    shapes[heads] = mix(shapes[heads])
    functions = Functions(regions, total(owner, shapes, len(batch)))
    return Code(Steps(code.address, code.kind, code.target, tight), blocks, references, functions)


def bit_of(hashes: Ints) -> Ints:
    return np.asarray((hashes != 0).astype(np.int64) << (hashes & 63))


def _find_leaders(exits: Ints, tokens: Tokens, landing: Ints, entries: Ints) -> Ints:
    """Code after padding that nothing runs through starts a block: a jump table leads there."""
    leads: Bools = np.zeros(len(exits) + 1, bool)
    leads[1:] = exits != x86.PLAIN
    leads[entries] = leads[landing[landing >= 0]] = True
    real = np.append(np.flatnonzero(~tokens.is_filler), len(exits))
    leads[real[np.searchsorted(real, np.flatnonzero(exits > x86.JCC) + 1)]] = True
    return np.flatnonzero(leads[:-1])
