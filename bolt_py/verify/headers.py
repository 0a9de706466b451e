"""The ELF header and the program headers: the old ones stay, and two segments are added."""

from dataclasses import replace

from bolt_py.arrays import align_up
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import SEGMENT_HEADER, Segment
from bolt_py.elf.loader import read_loader_view
from bolt_py.verify.subject import Subject

MOVABLE = (c.PT_INTERP, c.PT_GNU_PROPERTY)
REBUILT = (c.PT_LOAD, c.PT_PHDR, c.PT_NOTE, c.PT_GNU_EH_FRAME)
BUILD_ID = (b"GNU", c.NT_GNU_BUILD_ID)
KEPT_FIELDS = ("ident", "type", "machine", "version", "entry", "flags", "size")


def check_headers(subject: Subject) -> None:
    for name in KEPT_FIELDS:
        if getattr(subject.original.header, name) != getattr(subject.output.header, name):
            raise subject.error(f"the ELF header's field {name!r} has changed")
    _check_loads(subject)
    _check_other_segments(subject)
    _check_table(subject)
    before, after = _notes(subject.original), _notes(subject.output)
    if not subject.original.build_id:
        after = [note for note in after if note in before or note[:2] != BUILD_ID]
    if before != after:
        raise subject.error("the notes differ from the input's in more than the build id")


def check_with_lief(subject: Subject) -> None:
    """A reader that shares no code with ours must see the same file."""
    output = subject.output
    segments, dynamic = read_loader_view(output)
    if segments != output.segments:
        raise subject.error("LIEF reads other program headers than were written")
    if dynamic != [(tag % (1 << 32), value) for tag, value, _ in output.dynamic_entries]:
        raise subject.error("LIEF reads other dynamic entries than were written")


def _check_loads(subject: Subject) -> None:
    old_loads, added = subject.original.loads, list(subject.output.loads)
    for old in old_loads:
        kept = next((new for new in added if _keeps(subject, old, new)), None)
        if kept is None:
            raise subject.error(f"the segment at {old.address:#x} has changed its place or flags")
        added.remove(kept)
    code = [load for load in added if load is not subject.tables]
    if len(added) != 2 or len(code) != 1:
        raise subject.error(f"{len(added)} segments were added, not one of code and one of tables")
    for load, flags in ((code[0], c.PF_R | c.PF_X), (subject.tables, c.PF_R)):
        what = f"the new segment at {load.address:#x}"
        if load.flags != flags:
            raise subject.error(f"{what} has the flags {load.flags:#x}, not {flags:#x}")
        alignment = load.alignment
        if alignment < c.PAGE_SIZE or alignment & (alignment - 1):
            raise subject.error(f"{what} has the alignment {alignment:#x}")
        if load.file_size != load.memory_size or (load.address - load.offset) % alignment:
            raise subject.error(f"{what} is not mapped from the file as it should be")
        if any(_share_a_page(load, other) for other in subject.output.loads if other is not load):
            raise subject.error(f"{what} shares a page with another")
    start, end = code[0].address, code[0].address + code[0].file_size
    if not start <= subject.map.code_address <= subject.code_end <= end:
        raise subject.error(f"the map's code is not in the new segment at {start:#x}")
    for low, high in ((start, subject.map.code_address), (subject.code_end, end)):
        if subject.output.read(low, high - low).strip(b"\xcc"):
            raise subject.error(f"the new code at {low:#x} is neither in the map nor padding")


def _keeps(subject: Subject, old: Segment, new: Segment) -> bool:
    """The first segment of a fixed-address file may have grown downwards by whole pages."""
    growth = old.address - new.address
    may_grow = old is subject.original.loads[0] and not subject.original.is_position_independent
    if growth and not (may_grow and growth > 0 and growth % c.PAGE_SIZE == 0):
        return False
    grown = old.flags, old.file_size + growth, old.memory_size + growth
    return (new.flags, new.file_size, new.memory_size) == grown


def _share_a_page(one: Segment, other: Segment) -> bool:
    first, second = sorted((one, other), key=lambda load: load.address)
    return align_up(first.address + first.memory_size, c.PAGE_SIZE) > second.address


def _check_other_segments(subject: Subject) -> None:
    output = subject.output
    before, after = (
        sorted((s for s in file.segments if s.type not in REBUILT), key=lambda s: s.type)
        for file in (subject.original, output)
    )
    if [s.type for s in before] != [s.type for s in after]:
        raise subject.error("a program header was added or lost")
    for old, new in zip(before, after):
        address = new.address if old.type in MOVABLE else old.address
        wanted = old.flags, address, old.file_size, old.memory_size
        if (new.flags, new.address, new.file_size, new.memory_size) != wanted:
            raise subject.error(f"the program header of type {old.type:#x} has changed")
    unmapped = {s.type for s in subject.original.segments if not _is_mapped(subject.original, s)}
    for segment in output.segments:
        if segment.type not in unmapped and not _is_mapped(output, segment):
            raise subject.error(f"the header for {segment.address:#x} has the wrong file offset")


def _is_mapped(binary: Binary, segment: Segment) -> bool:
    size = segment.file_size
    return not size or binary.offset_of(segment.address, size) == segment.offset


def _check_table(subject: Subject) -> None:
    """The loader and the unwinder find the program headers in memory."""
    output = subject.output
    offset, size = output.header.segment_table, len(output.segments) * SEGMENT_HEADER.size
    if table_address(output) is None and table_address(subject.original) is not None:
        raise subject.error("the program header table is not loaded")
    own = output.segment(c.PT_PHDR)
    if own is None and subject.original.segment(c.PT_PHDR):
        raise subject.error("PT_PHDR was lost")
    if own and (own.offset, own.file_size, own.memory_size) != (offset, size, size):
        raise subject.error("PT_PHDR does not describe the program header table")
    if sum(segment.type == c.PT_GNU_EH_FRAME for segment in output.segments) > 1:
        raise subject.error("there is more than one PT_GNU_EH_FRAME")


def table_address(binary: Binary) -> int | None:
    offset, size = binary.header.segment_table, len(binary.segments) * SEGMENT_HEADER.size
    for load in binary.loads:
        if load.offset <= offset <= load.offset + load.file_size - size:
            return load.address + offset - load.offset
    return None


def _notes(binary: Binary) -> list[tuple[bytes, int, bytes]]:
    """What the PT_NOTE headers show. Of a build id, only the length counts."""
    found = set()
    for owner, kind, _, description in replace(binary, sections=[]).notes:
        is_id = (owner, kind) == BUILD_ID
        found.add((owner, kind, bytes(len(description)) if is_id else description))
    return sorted(found)
