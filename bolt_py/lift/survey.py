"""One sweep over all code, to learn what refers to what.

A region that decodes cleanly gives exact references. All other bytes of the code sections give
guesses: every byte is tried as the start of a reference. Guesses err towards too many, which
only costs a patch here and there. The large code model's distances from the GOT are guesses too.
"""

from dataclasses import dataclass, fields
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86 import flags
from bolt_py.arrays import Bools, Bytes, Ints, distinct, find, ints, joined, windows
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.cfi import first_depth
from bolt_py.elf.eh_frame import EhFrame
from bolt_py.lift.regions import Regions
from bolt_py.lift.traits import Trait, Traits, find_traits
from bolt_py.workers import Workers

ENTRY_ZONE = 9  # An endbr64 and a jump.
GUESS_CHUNK = 1 << 20


class Use(IntEnum):
    CALLED = 0
    JUMPED = 1
    BRANCHED = 2
    TAKEN = 3  # The address itself is the value.
    READ = 4


CALLED, JUMPED, BRANCHED, TAKEN, READ = Use


@dataclass(frozen=True)
class References:
    """Parallel arrays, in the order of `end`."""

    field: Ints  # The address of the 32-bit field; 0 for a short jump.
    end: Ints  # Of the instruction.
    target: Ints
    use: Ints

    def __getitem__(self, index: Bools | Ints | slice) -> "References":
        return References(*(getattr(self, column.name)[index] for column in fields(self)))

    @classmethod
    def join(cls, parts: list["References"]) -> "References":
        return cls(*(joined([getattr(p, column.name) for p in parts]) for column in fields(cls)))


@dataclass(frozen=True)
class Survey:
    relative: References  # All but the jumps within a region that pass over its first bytes.
    absolute: References  # Immediates and displacements that might be addresses.
    guesses: Ints
    traits: Ints  # For each region.
    tail_calls: Ints  # The ends of the jumps that leave nothing above the return address. Sorted.
    return_uses: Ints  # The instructions that touch their function's return address. Sorted.
    reaches: Ints  # For each region: the highest word that it uses above its return address.
    call_depths: Ints  # Of the stack, for each call in `relative`.
    flag_passers: Ints  # Entries of functions that take or return a value in the flags. Sorted.
    starts: Bytes  # A bit for each byte from `origin` on: whether an instruction starts there.
    origin: int

    def is_instruction(self, addresses: Ints) -> Bools:
        at = np.clip(addresses - self.origin, -1, 8 * len(self.starts) - 1)  # The last is clear.
        return np.asarray(self.starts[at >> 3] >> (at & 7) & 1 == 1)

    def has(self, trait: Trait) -> Bools:
        """For each region, and last for none."""
        return np.append(self.traits & trait != 0, False)

    def targets(self, *uses: Use) -> Ints:
        """What instructions refer to in any of these ways, sorted."""
        both = (self.relative, self.absolute)
        return distinct(*(rows.target[np.isin(rows.use, uses)] for rows in both))


class _Swept(NamedTuple):
    relative: References
    absolute: References
    traits: Traits
    flag_passers: Ints
    first_byte: int  # Of `starts`, in the whole survey's.
    starts: Bytes


def survey_code(binary: Binary, frame: EhFrame, regions: Regions, workers: Workers) -> Survey:
    sweep, origin = partial(_sweep, binary, frame, regions), regions.all[0].start
    sizes = (regions.ends - regions.starts).tolist()
    found = list(workers.map("Reading code", sweep, range(len(sizes)), sizes))
    starts = np.zeros((regions.all[-1].end - origin) // 8 + 2, np.uint8)
    for part in found:
        starts[part.first_byte : part.first_byte + len(part.starts)] |= part.starts
    traits = joined([part.traits.of_regions for part in found])
    sound = traits & Trait.UNSOUND == 0
    guesses = _guess(binary, regions.starts[sound], regions.ends[sound])
    return Survey(
        References.join([part.relative for part in found]),
        References.join([part.absolute for part in found]),
        distinct(guesses, _guess_from_got(binary)),
        traits,
        joined([part.traits.tail_calls for part in found]),
        joined([part.traits.return_uses for part in found]),
        joined([part.traits.reaches for part in found]),
        joined([part.traits.call_depths for part in found]),
        distinct(*(part.flag_passers for part in found)),
        starts,
        origin,
    )


def _sweep(binary: Binary, frame: EhFrame, regions: Regions, batch: list[int]) -> _Swept:
    starts, ends = regions.starts[batch], regions.ends[batch]
    pieces = [(a, binary.read(a, b - a)) for a, b in zip(starts.tolist(), ends.tolist())]
    code, firsts, decoded = x86.decode(pieces)
    owner = np.repeat(np.arange(len(batch)), np.diff(firsts))
    is_branch = np.isin(code.kind, (x86.JCC, x86.JMP, x86.CALL, x86.XBEGIN, x86.RIGID))
    inside = (code.target >= starts[owner]) & (code.target < ends[owner])
    unsound = ints(decoded) != ends - starts
    internal = np.flatnonzero(is_branch & inside)
    aims = np.full(len(owner), -1)
    aims[internal] = find(code.address, code.target[internal])
    unsound[owner[internal[aims[internal] < 0]]] = True

    is_lea = code.opcode == x86.LEA
    use = np.select(
        [code.kind == x86.CALL, code.kind == x86.JCC, is_branch, is_lea],
        [CALLED, BRANCHED, JUMPED, TAKEN],
        READ,
    )
    local = (code.kind == x86.JCC) | (code.kind == x86.JMP)
    local &= inside & (code.target >= starts[owner] + ENTRY_ZONE)
    refers = (code.field > 0) | (is_branch & (code.target >= 0))
    sound, end = ~unsound[owner], code.address + code.size
    field = np.where(code.field > 0, code.address + code.field, 0)
    relative = References(field, end, code.target, use)[sound & refers & ~local]

    numbers = []
    if not binary.is_position_independent:
        lowest, last = binary.loads[0].address, binary.loads[-1]
        for position, uses in (
            (code.displacement, use),
            (code.immediate * _may_hold_address(code), np.full_like(use, TAKEN)),
        ):
            rows = np.flatnonzero(sound & (position > 0))
            field = code.address[rows] + position[rows]
            values = windows(binary.data, "<u4")[binary.offsets_of(field, 4)].astype(np.int64)
            found = References(field, end[rows], values, uses[rows])
            is_inside = (values >= lowest) & (values < last.address + last.memory_size)
            numbers.append(found[is_inside | np.isin(values, binary.image_ends)])
    absolute = References.join(numbers)
    absolute = absolute[np.argsort(absolute.end, kind="stable")]

    fdes = (regions.all[index].fde for index in batch)
    depths = ints([first_depth(frame, fde) if fde else 0 for fde in fdes])
    traits = find_traits(binary, code, owner, aims, (starts, ends, depths), unsound)
    bits = code.address - regions.all[0].start
    first_byte = int(starts[0] - regions.all[0].start) // 8
    marked = np.bincount((bits >> 3) - first_byte, 1 << (bits & 7)).astype(np.uint8)
    passers = _find_flag_passers(code, ints(firsts))
    return _Swept(relative, absolute, traits, passers, first_byte, marked)


def _may_hold_address(code: x86.Instructions) -> Bools:
    """The immediate of a bitwise operation or a product is a number."""
    is_group = code.opcode == 0x81
    is_number = np.isin(code.opcode, (0x0D, 0x25, 0x69, 0xA9, 0xF7))
    return np.asarray(~is_number & ~(is_group & np.isin(code.register & 7, (1, 4))))


def _find_flag_passers(code: x86.Instructions, firsts: Ints) -> Ints:
    """Assembly may read flags at a function's entry or after a call, which the ABI forbids."""
    effects = flags.flag_effects(code.id)
    effects[np.isin(code.kind, (x86.JMP, x86.INDIRECT_JMP, x86.RET))] = flags.WRITES
    calls = np.flatnonzero(code.kind == x86.CALL)
    limits = firsts[np.searchsorted(firsts, calls, side="right")]
    returning = calls[flags.next_effects(effects, calls, limits) == flags.READS]
    taking = firsts[:-1][flags.next_effects(effects, firsts[:-1], firsts[1:]) == flags.READS]
    return joined([code.target[returning], code.address[taking]])


def _guess(binary: Binary, starts: Ints, ends: Ints) -> Ints:
    """What the bytes outside the given ranges might refer to."""
    found = []
    for area in binary.code_areas:
        code = binary.content(area) + bytes(16)
        byte, word = np.frombuffer(code, np.uint8), windows(code, "<i4")
        edges = np.zeros(area.size + 1, np.int8)
        mine = (starts >= area.address) & (starts < area.end)
        edges[starts[mine] - area.address] += 1
        edges[ends[mine] - area.address] -= 1
        unknown = np.cumsum(edges[:-1], dtype=np.int8) == 0
        for low in range(0, area.size, GUESS_CHUNK):
            at = low + np.flatnonzero(unknown[low : low + GUESS_CHUNK])
            this, here = byte[at], at + area.address
            near = (this & 0xFE == 0xE8) | ((this & 0xF0 == 0x80) & (byte[at - 1] == 0x0F))
            short = (this & 0xF0 == 0x70) | (this & 0xFC == 0xE0) | (this == 0xEB)
            far = here + 5 + word[at + 1]
            found += [far[near], (here + 2 + byte[at + 1].view(np.int8))[short]]
            found += [far[this & 0xC7 == 5] + immediate for immediate in (0, 1, 2, 4)]
            if not binary.is_position_independent:
                found.append(distinct(word[at].astype(np.int64)))
    return distinct(*found)


def _guess_from_got(binary: Binary) -> Ints:
    """With -mcmodel=large, code adds a constant to its own address to find the GOT, and another
    to the GOT's to find a function. Neither changes, so the addresses must not.
    """
    found = []
    for area in binary.code_areas:  # A movabs of a number that would fit in 32 bits.
        byte = np.frombuffer(binary.data, np.uint8, area.size, area.offset)
        at = np.flatnonzero(byte[:-9] & 0xFE == 0x48)
        numbers = windows(binary.data, "<i8")[area.offset + at[byte[at + 1] & 0xF8 == 0xB8] + 2]
        found.append(numbers[(numbers >> 32 == 0) | (numbers >> 32 == -1)].astype(np.int64))
    distances = joined(found)
    tables = [section.address for section in map(binary.section, (".got", ".got.plt")) if section]
    tables.append(binary.dynamic.get(c.DT_PLTGOT, 0) % (1 << 62))
    return distinct(*(table + sign * distances for table in tables for sign in (1, -1)))
