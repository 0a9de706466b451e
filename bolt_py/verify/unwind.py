"""Each byte of new code unwinds like the old byte that it stands for.

Bytes are compared, not instructions, because an unwinder looks up the last byte of a call.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import disassembly
from bolt_py.arrays import Bools, Ints, distinct, ints, spread
from bolt_py.elf import address_map as maps
from bolt_py.elf import pointers
from bolt_py.elf.cfi import read_rows
from bolt_py.elf.eh_frame import EhFrame, Fde
from bolt_py.elf.lsda import TypeTable, parse_lsda
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError
from bolt_py.verify.flow import ROWS_AT_ONCE, Flow, continues_previous, runs_on
from bolt_py.verify.functions import FdeIndex
from bolt_py.verify.subject import NOWHERE, Subject, read_integers
from bolt_py.verify.walk import ENDBR64
from bolt_py.workers import Workers

PASS_THROUGH = 0  # The number of the handling that lets every exception by.
KEEPS_FRAME = (disassembly.CALL, disassembly.INDIRECT_CALL, disassembly.JCC)


class Personality(NamedTuple):
    indirect: bool
    address: int


@dataclass
class Timeline:
    """Values that hold from one address up to the next. The first is for "no FDE"."""

    addresses: list[int] = field(default_factory=lambda: [NOWHERE])
    values: list[int] = field(default_factory=lambda: [-1])
    _arrays: tuple[Ints, Ints] | None = None  # Made at the first question; nothing is added later.

    def add(self, address: int, value: int) -> None:
        self.addresses.append(address)
        self.values.append(value)

    def at(self, addresses: Ints) -> Ints:
        if self._arrays is None:
            self._arrays = ints(self.addresses), ints(self.values)
        starts, values = self._arrays
        return values[np.searchsorted(starts, addresses, side="right") - 1]


@dataclass
class Unwinding:
    """What some FDEs of one file say. Rows and handlings have numbers that both files share."""

    numbers: dict[Hashable, int]
    lsdas: list[int] = field(default_factory=list)
    has_encodings: bool = False  # They are part of a handling: a small runtime may read no others.
    rows: Timeline = field(default_factory=Timeline)
    handlings: Timeline = field(default_factory=Timeline)
    pads: Timeline = field(default_factory=Timeline)

    def add(
        self, frame: EhFrame, fde: Fde, lsda: Reader | None, is_position_independent: bool
    ) -> None:
        """FDEs must come in the order of their addresses."""
        for address, row in read_rows(frame, fde):
            key = row[2:] if row.cfa_expression else row
            self.rows.add(address, self._number((key, b"S" in fde.cie.augmentation)))
        self.rows.add(fde.end, -1)
        personality = _personality(fde)
        if lsda is None:
            self._handle(fde.start, 0, None)
            return
        gap, table = (personality, "no call site"), TypeTable()
        self._handle(fde.start, 0, gap)
        for site in parse_lsda(
            lsda, fde.start, fde.end, table, is_position_independent, self.lsdas
        ):
            actions = tuple(_meaning(number, table) for number in site.filters)
            encodings = (
                table.site_encoding,
                table.encoding & 0x7F if any(site.filters) else 0,
            ) * self.has_encodings
            handling = personality, bool(site.landing_pad), actions, encodings
            self._handle(site.start, site.landing_pad, handling if any(handling[1:3]) else None)
            self._handle(site.end, 0, gap)

    def _handle(self, address: int, pad: int, handling: Hashable) -> None:
        self.pads.add(address, pad % (1 << 62))
        self.handlings.add(address, self._number(handling))

    def _number(self, key: Hashable) -> int:
        return self.numbers.setdefault(key, len(self.numbers))


def check_unwinding(flow: Flow, frame: EhFrame, tables: Reader, workers: Workers) -> None:
    subject, code, index = flow.subject, flow.code, FdeIndex.of(frame)
    for low in range(0, len(code.old), ROWS_AT_ONCE):
        _check_coverage(flow, index, np.arange(low, min(low + ROWS_AT_ONCE, len(code.old))))
    ends = code.listing[np.searchsorted(code.listing.address, index.ends) - 1].end
    subject.require(ends == index.ends, index.ends - 1, "the FDE ends inside an instruction")

    known = {_personality(fde) for fde in subject.functions.index.fdes if fde.cie.personality}
    check = partial(_check_fdes, flow, frame, tables, known)
    list(workers.map("Checking unwinding", check, index.fdes, (index.ends - index.starts).tolist()))


def _check_coverage(flow: Flow, index: FdeIndex, rows: Ints) -> None:
    """Only jumps, and the marks for indirect branches before them, may do without an FDE."""
    subject, code, addresses = flow.subject, flow.code, flow.code.listing.address
    is_covered = index.locate(addresses[rows]) >= 0
    bare = rows[~is_covered & (code.role[rows] != maps.PADDING) & (code.role[rows] != maps.JUMP)]
    bare = bare[read_integers(subject.output, addresses[bare], "<u4") != ENDBR64]
    had_none = subject.functions.index.locate(code.old[bare]) < 0
    subject.require(had_none, addresses[bare], "the instruction has lost its FDE")
    following = addresses[rows[is_covered & runs_on(code, rows) & (rows + 1 < len(addresses))] + 1]
    subject.require(index.locate(following) >= 0, following, "the instruction has lost its FDE")


def _check_fdes(
    flow: Flow, frame: EhFrame, tables: Reader, known: set[Personality | None], fdes: list[Fde]
) -> None:
    subject, code = flow.subject, flow.code
    starts, ends = ints([fde.start for fde in fdes]), ints([fde.end for fde in fdes])
    first, last = (np.searchsorted(code.listing.address, edge) for edge in (starts, ends))
    rows = spread(first, last - first)
    is_padding = code.role[rows] == maps.PADDING
    rows, padding = rows[~is_padding], rows[is_padding]
    owners = subject.functions.index.locate(code.old[rows])
    subject.require(owners >= 0, code.listing.address[rows], "the old instruction had no FDE")
    _check_personalities(subject, known, fdes, code.listing.address[rows], owners)
    new, old = _read_both(subject, frame, tables, fdes, distinct(owners))

    places, origins = _places_to_compare(flow, rows, new, old)
    same = new.rows.at(places) == old.rows.at(origins)
    subject.require(same, places, "the unwind row differs from the original")
    same = new.handlings.at(places) == old.handlings.at(origins)
    subject.require(same, places, "the landing pad or its actions differ from the original")
    new_pads, old_pads = new.pads.at(places), old.pads.at(origins)
    fresh = (np.diff(new_pads, prepend=0) != 0) | (np.diff(old_pads, prepend=0) != 0)
    fresh &= old_pads > 0
    flow.require(places[fresh], new_pads[fresh], old_pads[fresh], "the landing pad", indirect=True)

    jumps = rows[code.role[rows] == maps.JUMP]
    jumps = jumps[continues_previous(code, jumps)]
    sound = _has_row_after_previous(flow, new, old, jumps)
    subject.require(sound, code.listing.address[jumps], "the added jump has a stale unwind row")
    if not subject.is_instrumented:  # Its padding stands for counters, which move %rsp.
        _check_padding(flow, new, old, padding)


def _places_to_compare(flow: Flow, rows: Ints, new: Unwinding, old: Unwinding) -> tuple[Ints, Ints]:
    """Each instruction's first byte, and the others of those inside which anything changes."""
    code = flow.code
    starts, olds = code.listing.address[rows], code.old[rows]
    sizes, old_sizes = code.listing.size[rows].astype(np.int64), code.old_size[rows]
    is_even = np.ones(len(rows), bool)
    for unwinding, first, size in ((new, starts, sizes), (old, olds, old_sizes)):
        changes = distinct(
            ints(unwinding.rows.addresses), ints(unwinding.pads.addresses), ints([1 << 62])
        )
        is_even &= changes[np.searchsorted(changes, first, side="right")] >= first + size
    sizes[is_even] = 1
    last_bytes = np.repeat(olds + old_sizes - 1, sizes)
    return spread(starts, sizes), np.minimum(spread(olds, sizes), last_bytes)


def _read_both(
    subject: Subject, frame: EhFrame, tables: Reader, fdes: list[Fde], owners: Ints
) -> tuple[Unwinding, Unwinding]:
    numbers: dict[Hashable, int] = {None: PASS_THROUGH}
    original, is_plain = subject.original, subject.map.version > 1
    new = Unwinding(numbers, [], is_plain)
    old = Unwinding(numbers, subject.functions.index.lsdas, is_plain)
    try:
        for fde in fdes:
            new.add(
                frame,
                fde,
                _new_lsda(tables, fde, is_plain) if fde.lsda else None,
                original.is_position_independent,
            )
        for fde in (subject.functions.index.fdes[owner] for owner in owners.tolist()):
            lsda = original.reader(fde.lsda, "the LSDA") if fde.lsda else None
            old.add(subject.functions.frame, fde, lsda, original.is_position_independent)
    except BadInputError as error:
        raise subject.error_at(fde.start, f"its unwind data cannot be read ({error})") from error
    return new, old


def _new_lsda(tables: Reader, fde: Fde, is_plain: bool) -> Reader:
    """The reader passes over the bit for indirection, so the encodings are checked here."""
    header = tables.at(fde.lsda - tables.address, "the LSDA")
    reader = header.at(header.offset, "the LSDA")
    base = header.byte("the landing pad encoding")
    if is_plain:
        if base != pointers.OMIT:
            raise header.error(
                "an LSDA with a base for its landing pads, which small runtimes ignore"
            )
        return reader
    if base != pointers.OMIT:
        header.skip(4, "the landing pad base")
    types = header.byte("the type encoding")
    if {base, types if types == pointers.OMIT else types & 0x7F} - {
        pointers.OMIT,
        pointers.PCREL_SDATA4,
    }:
        raise header.error(f"an LSDA with the encodings {base:#x} and {types:#x}")
    return reader


def _personality(fde: Fde) -> Personality | None:
    indirect = bool(fde.cie.personality_encoding & pointers.INDIRECT)
    return Personality(indirect, fde.cie.personality) if fde.cie.personality else None


def _meaning(number: int, table: TypeTable) -> Hashable:
    """A filter's number, which the landing pad compares, and the types that it stands for."""
    indices = [number] if number > 0 else []
    if number < 0:
        listed = Reader.over("a specification", table.specifications[number])
        indices = list(iter(lambda: listed.uleb("a type's number"), 0))
    types = [table.types[index] for index in indices]
    return number, *((address, bool(address) and table.indirect) for address in types)


def _check_personalities(
    subject: Subject, known: set[Personality | None], fdes: list[Fde], places: Ints, owners: Ints
) -> None:
    """Code that has call sites has its personality checked with them. This is for the rest."""
    holders = np.searchsorted([fde.start for fde in fdes], places, side="right") - 1
    fresh = (np.diff(holders, prepend=-1) != 0) | (np.diff(owners, prepend=-1) != 0)
    for place, holder, owner in zip(*(c[fresh].tolist() for c in (places, holders, owners))):
        old = subject.functions.index.fdes[owner]
        before, after = _personality(old), _personality(fdes[holder])
        if not (before == after or (after in known if before is None else not after and old.lsda)):
            raise subject.error_at(place, "the personality routine differs from the original")


def _has_row_after_previous(flow: Flow, new: Unwinding, old: Unwinding, rows: Ints) -> Bools:
    """Whether each instruction's row describes the frame as the instruction before leaves it."""
    code, index = flow.code, flow.subject.functions.index
    start = code.old[rows - 1]
    end, found = start + code.old_size[rows - 1], new.rows.at(code.listing.address[rows])
    unchanged = np.isin(code.listing.kind[rows - 1], KEEPS_FRAME)
    unchanged |= index.locate(end) != index.locate(start)  # The old FDE says nothing further.
    return np.asarray((found == old.rows.at(end)) | (unchanged & (found == old.rows.at(start))))


def _check_padding(flow: Flow, new: Unwinding, old: Unwinding, rows: Ints) -> None:
    """No-ops that are run through have one row: that of the code before them or after them."""
    code = flow.code
    firsts = rows[np.diff(rows, prepend=-2) != 1]
    lasts = rows[np.diff(rows, append=-2) != 1]
    executed = (firsts > 0) & runs_on(code, firsts - 1)
    firsts, lasts = firsts[executed], lasts[executed]
    starts, ends = code.listing.address[firsts], code.listing[lasts].end
    found = new.rows.at(starts)
    sound = _has_row_after_previous(flow, new, old, firsts) | (found == new.rows.at(ends))
    sound &= found == new.rows.at(ends - 1)
    flow.subject.require(sound, starts, "padding that is executed has a stale unwind row")
