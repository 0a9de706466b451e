"""The new `.eh_frame` and its search table: old records kept, new ones sound, all findable."""

import struct

import numpy as np

from bolt_py.arrays import Ints, find, ints, joined, spread, windows
from bolt_py.elf import constants as c
from bolt_py.elf import pointers
from bolt_py.elf.eh_frame import EhFrame, Fde, parse_eh_frame, read_search_table
from bolt_py.elf.old_unwind import OldUnwind, read_old_unwind, restore_search_table
from bolt_py.elf.reader import Reader
from bolt_py.verify.functions import FdeIndex
from bolt_py.verify.subject import Subject

TABLE_HEADER = struct.Struct("<4siI")
TABLE_FORMAT = bytes(
    [1, pointers.PCREL_SDATA4, pointers.UDATA4, pointers.DATAREL | pointers.SDATA4]
)
AUGMENTATIONS = (b"zR", b"zPR", b"zPLR")
TERMINATOR = bytes(4)


def read_tables(subject: Subject) -> Reader:
    """A reader over the new read-only segment."""
    tables = subject.tables
    data = subject.output.read(tables.address, tables.file_size)
    return Reader.over("the new tables", data, tables.address)


def check_frames(subject: Subject, tables: Reader) -> EhFrame:
    """Returns the records that were added."""
    old, header = subject.functions.frame, subject.output.segment(c.PT_GNU_EH_FRAME)
    before = subject.original.segment(c.PT_GNU_EH_FRAME)
    if header is None or (before and before.address == header.address):
        if before and (header is None or header.file_size != before.file_size):
            raise subject.error("PT_GNU_EH_FRAME was lost or cut")
        return EhFrame()
    reader = tables.at(header.address - tables.address, ".eh_frame_hdr")
    reader = reader.sub(header.file_size, ".eh_frame_hdr")
    form, distance, count = TABLE_HEADER.unpack(reader.take(TABLE_HEADER.size, ".eh_frame_hdr"))
    if form != TABLE_FORMAT or reader.left != 8 * count:
        raise subject.error(f"the search table at {header.address:#x} has a bad header")
    entries = np.frombuffer(reader.take(8 * count, "the search table"), "<i4").astype(np.int64)

    address = header.address + 4 + distance
    section = subject.output.section(".eh_frame")
    if section and section.address != address:
        raise subject.error(f"the search table at {header.address:#x} is not for .eh_frame")
    records = tables.at(address - tables.address, ".eh_frame")
    _check_old_records(subject, records.take(len(old.data), "the old records"), address)
    new = parse_eh_frame(records.at(records.offset, "the new records"))
    starts, places = header.address + entries[0::2], header.address + entries[1::2]
    _check_search_table(subject, starts, places, address, new)
    records.skip(len(new.data), "the new records")
    if new.problems or records.take(4, "the terminator") != TERMINATOR:
        raise subject.error(f"the new unwind records at {new.address:#x} are damaged or unended")
    _check_new_records(subject, new)
    _check_old_tables(subject, places)
    return new


def _check_old_records(subject: Subject, copy: bytes, address: int) -> None:
    old = subject.functions.frame
    differs = np.frombuffer(old.data, np.uint8) != np.frombuffer(copy, np.uint8)
    offsets, sizes = np.array(old.relative_fields, np.int64).reshape(-1, 2).T
    differs[spread(offsets, sizes)] = False
    for size in (4, 8):
        at = offsets[sizes == size]
        before, after = (windows(data, f"<i{size}")[at] for data in (old.data, copy))
        differs[at] = before.astype(np.int64) + old.address != after.astype(np.int64) + address
    if differs.any():
        offset = int(differs.argmax())
        owners = [fde for fde in old.fdes if fde.offset <= offset < fde.program[1]]
        owners = owners or [fde for fde in old.fdes if fde.offset > offset] or old.fdes
        problem = "the copy of an old unwind record differs from it"
        raise subject.error_at(address + offset, problem, owners[0].start if owners else None)


def _check_search_table(
    subject: Subject, starts: Ints, places: Ints, address: int, new: EhFrame
) -> None:
    """Entries that the input listed may stay even if their records could not be parsed."""
    old = subject.functions.frame
    base, raw = read_search_table(subject.original)
    listed = base + np.frombuffer(raw, "<i4").astype(np.int64)
    parsed = ints([fde.start for fde in old.fdes])
    added = ints([fde.start for fde in new.fdes])
    offsets = ints([fde.offset for fde in old.fdes])
    is_inside = (listed[1::2] >= old.address) & (listed[1::2] < old.address + len(old.data))
    is_sound = is_inside & (not old.problems)  # In the copy. Such as an FDE for no bytes.
    known_starts = joined([parsed, added, listed[0::2], parsed, listed[0::2][is_sound]])
    known_places = joined(
        [
            address + offsets,
            new.address + ints([fde.offset for fde in new.fdes]),
            listed[1::2],  # The original records.
            old.address + offsets,
            listed[1::2][is_sound] + address - old.address,
        ]
    )
    known_places, first = np.unique(known_places, return_index=True)
    rows = find(known_places, places)
    true_starts = np.append(known_starts[first], -1)[rows]
    blamed = np.where(rows >= 0, true_starts, starts)
    subject.require(true_starts == starts, blamed, "its search table entry does not match an FDE")
    subject.require(np.diff(starts) >= 0, starts[1:], "the search table is not sorted")
    if raw:
        parsed = listed[0::2] if old.problems else np.intersect1d(parsed, listed[0::2])
    needed = joined([parsed, added])
    subject.require(find(starts, needed) >= 0, needed, "its FDE is not in the search table")


def _check_old_tables(subject: Subject, places: Ints) -> None:
    """If they have left the file, nothing leads to them, and the output can give them back."""
    original, output = subject.original, subject.output
    old = OldUnwind.of(original, subject.functions.frame)
    subject.require(output.offsets_of(places) >= 0, places, "a listed FDE has left the file")
    addresses = filter(None, (old.frame_size and old.frame_address, old.table_address))
    if all(output.offset_of(address) is not None for address in addresses):
        return
    table = restore_search_table(output, old) if old.table_address else b""
    wanted = old.table_header + read_search_table(original)[1] if old.table_address else b""
    if read_old_unwind(output) != old or table != wanted:
        raise subject.error("the input's unwind tables have left the file, and cannot be restored")


def _check_new_records(subject: Subject, new: EhFrame) -> None:
    index = FdeIndex.of(new)
    inside = subject.is_new(index.starts) & (index.ends <= subject.code_end)
    subject.require(inside, index.starts, "a new FDE reaches outside the new code")
    subject.require(index.ends[:-1] <= index.starts[1:], index.starts[1:], "two FDEs overlap")
    for fde in {fde.cie: fde for fde in new.fdes}.values():
        if not _has_plain_cie(fde):
            raise subject.error_at(fde.start, "its CIE has an unexpected augmentation or encoding")


def _has_plain_cie(fde: Fde) -> bool:
    """The readers pass over the bit for indirection, and an unwinder would not."""
    cie, plain = fde.cie, pointers.PCREL_SDATA4
    return (
        cie.augmentation in AUGMENTATIONS
        and cie.address_encoding == plain
        and (b"L" not in cie.augmentation or cie.lsda_encoding == plain)
        and (b"P" not in cie.augmentation or cie.personality_encoding & 0x7F == plain)
    )
