"""The new code, instruction by instruction: each is what the map says it is.

Only the new bytes are decoded. An old instruction that has the same bytes outside one
displacement decodes the same way, so its operand is read from the same place.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bolt_py.arch.x86 import disassembly
from bolt_py.arrays import Bools, Bytes, Ints, distinct, find, find_range, ints, joined, spread
from bolt_py.elf import address_map as maps
from bolt_py.elf import constants as c
from bolt_py.verify.subject import NOWHERE, Subject, read_integers
from bolt_py.verify.values import Redirections, holds_immediate
from bolt_py.verify.walk import glimpse, settle
from bolt_py.workers import BATCH_BYTES, Workers

CALL_THROUGH_RIP, JUMP_THROUGH_RIP, BND, LOCK = 0x15FF, 0x25FF, 0xF2, 0xF0
IMMEDIATE_SIZES = (0, 1, 2, 4)
# The no-ops that processor manuals recommend, without their optional prefixes.
PLAIN_NOPS = {
    bytes.fromhex(form)
    for form in ("90", "0f1f00", "0f1f4000", "0f1f440000", "0f1f8000000000", "0f1f840000000000")
}


@dataclass(frozen=True)
class NewCode:
    """One row for each new instruction."""

    listing: disassembly.Listing
    role: Bytes  # The kind of its piece.
    old: Ints  # Its old address; NOWHERE for padding.
    old_size: Bytes  # Of the old instruction; 1 for most that are no copies.
    context: NDArray[np.integer[Any]]
    is_inner: Bools  # It relies on the instruction before it, so nothing may jump to it.

    @property
    def columns(self) -> list[NDArray[Any]]:
        """Those of the listing first."""
        _, *own = vars(self).values()
        return [*vars(self.listing).values(), *own]


def check_copies(subject: Subject, workers: Workers) -> tuple[NewCode, Redirections]:
    """Returns the new code, and the addresses that it yields in place of old ones."""
    _check_sources(subject)
    marks = np.arange(subject.map.code_address, subject.code_end, BATCH_BYTES)
    cuts = distinct(joined([ints([0, len(subject.map.pieces)]), subject.pieces_at(marks)])).tolist()
    spans = list(pairwise(cuts))
    check = partial(_check_span, subject)
    none = disassembly.Listing.join([])
    empty = NewCode(
        none, none.size, ints([]), none.size, np.zeros(0, _context_type(subject)), none.is_branch
    )
    columns, values = [bytearray() for _ in empty.columns], []  # They grow without being copied.
    for part, found in workers.map("Checking copies", check, spans, [BATCH_BYTES] * len(spans)):
        values.append(found)
        for column, more in zip(columns, part.columns):
            column += more.tobytes()
    whole = [np.frombuffer(column, like.dtype) for column, like in zip(columns, empty.columns)]
    split = len(vars(none))
    return NewCode(disassembly.Listing(*whole[:split]), *whole[split:]), Redirections.join(values)


def _context_type(subject: Subject) -> type[np.integer[Any]]:
    return np.int32 if len(subject.map.inlined) else np.int8


def _check_sources(subject: Subject) -> None:
    kinds, sizes, olds = subject.map.pieces.T
    loads = [load for load in subject.original.loads if load.flags & c.PF_X]
    starts = ints([load.address for load in loads])
    ends = starts + ints([load.file_size for load in loads])
    first = find_range(starts, ends, olds)
    last = find_range(starts, ends, olds + np.maximum(sizes - 1, 0) * (kinds == maps.COPY))
    sound = ((first >= 0) & (first == last)) | (kinds == maps.PADDING) | (kinds == maps.JUMP)
    subject.require(
        kinds < maps.COUNTER, subject.piece_starts, "it counts, in a file that has no counters"
    )
    subject.require(sound, subject.piece_starts, "the map's old address is not in the input's code")


def _check_span(subject: Subject, batch: list[tuple[int, int]]) -> tuple[NewCode, Redirections]:
    span = slice(batch[0][0], batch[-1][1])
    starts, (kinds, sizes, olds) = subject.piece_starts[span], subject.map.pieces[span].T
    start, size = int(starts[0]), int(sizes.sum())
    raw = subject.output.read(start, size)
    listing = disassembly.list_instructions([(start, raw)])
    if (decoded := int(listing.size.sum())) < size:
        raise subject.error_at(start + decoded, "the new code cannot be decoded")
    whole = (find(listing.address, starts) >= 0) | (sizes == 0)
    subject.require(whole, starts - 1, "an instruction runs past the end of its piece")

    piece = np.searchsorted(starts, listing.address, side="right") - 1
    role = kinds[piece].astype(np.uint8)
    inward, is_copy = listing.address - starts[piece], role == maps.COPY
    old = np.where(role == maps.PADDING, NOWHERE, olds[piece] + inward * is_copy)
    is_sequence = np.isin(role, (maps.ENTER, maps.GUARD, maps.CASE))
    is_guarded = subject.map.pieces[span.start + piece - 1, 0] == maps.GUARD
    context = subject.map.contexts[span][piece].astype(_context_type(subject))
    sizes_before = np.where(is_copy, listing.size, 1).astype(np.uint8)
    code = NewCode(
        listing, role, old, sizes_before, context, (is_sequence & (inward > 0)) | is_guarded
    )
    alone = is_copy | is_sequence | (role == maps.PADDING) | (listing.size == sizes[piece])
    subject.require(alone, listing.address, "a branch is not the only instruction of its piece")
    _check_branches(subject, code)
    _check_got_calls(subject, code)
    _check_padding(subject, listing[role == maps.PADDING], raw, start)
    return code, _check_copied(subject, listing[is_copy], old[is_copy])


def _check_branches(subject: Subject, code: NewCode) -> None:
    """Conditions and destinations are a matter of control flow, and are checked there."""
    for role, kind, long_size in (
        (maps.JUMP, disassembly.JMP, 5),
        (maps.BRANCH, disassembly.JCC, 6),
    ):
        found = code.listing[code.role == role]
        bare = (found.kind == kind) & ((found.size == 2) | (found.size == long_size))
        bare &= glimpse(subject.output, found.address).end == found.end
        subject.require(bare, found.address, "the instruction is not the jump that the map lists")
    rows = np.flatnonzero(code.role == maps.BRANCH)
    old = glimpse(subject.original, code.old[rows])
    problem = "the old instruction is not a conditional jump"
    subject.require(old.kind == disassembly.JCC, code.listing.address[rows], problem)
    code.old_size[rows] = old.end - code.old[rows]


def _check_got_calls(subject: Subject, code: NewCode) -> None:
    original, rows = subject.original, np.flatnonzero(code.role == maps.GOT_CALL)
    calls, old = code.listing[rows], glimpse(original, code.old[rows])
    stubs = settle(original, old.target)
    stubs += read_integers(original, stubs, "u1") == BND
    sound = np.isin(old.kind, (disassembly.CALL, disassembly.JMP))
    sound &= read_integers(original, stubs, "<u2") == JUMP_THROUGH_RIP
    opcodes = np.where(old.kind == disassembly.CALL, CALL_THROUGH_RIP, JUMP_THROUGH_RIP)
    sound &= read_integers(subject.output, calls.address, "<u2") == opcodes
    sound &= calls.target == stubs + 6 + read_integers(original, stubs + 2, "<i4")
    subject.require(sound, calls.address, "the call does not use the GOT slot of its old callee")
    code.old_size[rows] = old.end - code.old[rows]


def _check_padding(subject: Subject, padding: disassembly.Listing, raw: bytes, start: int) -> None:
    others = padding[(padding.kind != disassembly.TRAP) | (padding.size != 1)]
    for address, end in zip(others.address.tolist(), others.end.tolist()):
        form = raw[address - start : end - start].lstrip(b"\x66").removeprefix(b"\x2e")
        if form not in PLAIN_NOPS:
            raise subject.error_at(address, "padding holds something other than no-ops and traps")


def _check_copied(subject: Subject, new: disassembly.Listing, old: Ints) -> Redirections:
    skips_lock = (new.kind == disassembly.JCC) & (new.size == 2) & (new.target == new.end + 1)
    skips_lock &= (np.roll(old, -1) == old + 2) & (np.roll(new.address, -1) == new.end)
    skips_lock[skips_lock] = read_integers(subject.original, old[skips_lock] + 2, "u1") == LOCK
    movable = ~np.isin(new.kind, (disassembly.RIGID, disassembly.JCC, disassembly.JMP)) | skips_lock
    subject.require(movable, new.address, "the instruction cannot be copied as it is")
    relative = np.flatnonzero((new.is_branch & ~skips_lock) | new.uses_rip)
    field = np.full(len(old), NOWHERE)
    field[relative] = _find_displacements(subject, new[relative])

    sizes = new.size.astype(np.int64)
    owner, places = np.repeat(np.arange(len(old)), sizes), spread(new.address, sizes)
    differs = read_integers(subject.output, places, "u1")
    differs = differs != read_integers(subject.original, spread(old, sizes), "u1")
    owner, places = owner[differs], places[differs]
    stray = (places < field[owner]) | (places >= field[owner] + 4)
    changed = distinct(owner[stray]).tolist()
    found = [_changed_immediate(subject, new, row, int(old[row]), field) for row in changed]

    rows = np.flatnonzero(new.uses_rip)
    shift = old[rows] - new.address[rows]
    before = new.end[rows] + shift + read_integers(subject.original, field[rows] + shift, "<i4")
    moved: Bools = before != new.target[rows]
    rows, before = rows[moved], before[moved]
    sound = (new.kind[rows] == disassembly.LEA) & subject.is_new(new.target[rows])
    subject.require(sound, new.address[rows], "a RIP-relative operand has another address")
    return Redirections.join([*found, Redirections(new.address[rows], before, new.target[rows])])


def _find_displacements(subject: Subject, code: disassembly.Listing) -> Ints:
    """Where each instruction keeps the distance that Capstone reports."""
    field = np.full(len(code.address), NOWHERE)
    for trailing in IMMEDIATE_SIZES:
        at = code.end - trailing - 4
        fits = read_integers(subject.output, at, "<i4") == code.target - code.end
        after_modrm = read_integers(subject.output, at - 1, "u1") & 0xC7 == 5
        fits &= np.where(code.is_branch, trailing == 0, after_modrm) & (at > code.address)
        field[fits] = at[fits]
    subject.require(field != NOWHERE, code.address, "the operand is not a 32-bit displacement")
    return field


def _changed_immediate(
    subject: Subject, code: disassembly.Listing, row: int, old: int, displacements: Ints
) -> Redirections:
    address, size = int(code.address[row]), int(code.size[row])
    new_bytes, old_bytes = subject.output.read(address, size), subject.original.read(old, size)
    masked = bytearray(old_bytes)
    if (field := int(displacements[row]) - address) > 0:
        masked[field : field + 4] = new_bytes[field : field + 4]
    for at in () if subject.original.is_position_independent else (size - 4, size - 8):
        before, after = (int.from_bytes(b[at : at + 4], "little") for b in (old_bytes, new_bytes))
        if (
            at > 0
            and masked[:at] + new_bytes[at : at + 4] + masked[at + 4 :] == new_bytes
            and subject.map.code_address <= after < subject.code_end
            and holds_immediate(new_bytes, address, after)
            and holds_immediate(old_bytes, old, before)
        ):
            return Redirections(ints([address]), ints([before]), ints([after]))
    raise subject.error_at(address, "the instruction differs from the original")
