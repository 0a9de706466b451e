"""The ELF header and the program headers: the old ones stay, and ours are added."""

from dataclasses import replace

from bolt_py.arrays import align_up
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import FILE_HEADER, SEGMENT_HEADER, FileHeader, Segment
from bolt_py.elf.interpreters import may_be_interpreter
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
    if not is_first_format(subject):
        _check_old_header(subject)
        _check_interpreter(subject)
    before, after = _notes(subject.original), _notes(subject.output)
    if not subject.original.build_id:
        after = [note for note in after if note in before or note[:2] != BUILD_ID]
    if before != after:
        raise subject.error("the notes differ from the input's in more than the build id")


def is_first_format(subject: Subject) -> bool:
    """Such files do not yet serve old kernels, `__ehdr_start` and offsets of appended data."""
    return subject.map.version == 1


def find_unmapped(subject: Subject) -> list[tuple[int, int]]:
    """The ranges of the old image that the output leaves out, sorted."""
    holes = []
    for old in subject.original.loads:
        reached, end = old.address, old.address + old.file_size
        for part in _parts_of(subject, old):
            holes.append((reached, part.address))
            reached = part.address + part.file_size
        holes.append((reached, end))
    return [(start, end) for start, end in holes if start < end]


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
        parts = _parts_of(subject, old)
        if not _keeps(subject, old, parts):
            raise subject.error(f"the segment at {old.address:#x} has changed its place or flags")
        added = [load for load in added if load not in parts]
    wanted = [c.PF_R | c.PF_X, c.PF_R, *[c.PF_R | c.PF_W] * subject.is_instrumented]
    if len(added) != len(wanted) or added[1] != subject.tables:
        raise subject.error(f"{len(added)} segments were added, not those for code and tables")
    for load, flags in zip(added, wanted):
        what = f"the new segment at {load.address:#x}"
        if load.flags != flags:
            raise subject.error(f"{what} has the flags {load.flags:#x}, not {flags:#x}")
        alignment = load.alignment
        if alignment < c.PAGE_SIZE or alignment & (alignment - 1):
            raise subject.error(f"{what} has the alignment {alignment:#x}")
        is_stored = load.file_size == load.memory_size or flags & c.PF_W
        if not is_stored or (load.file_size and (load.address - load.offset) % alignment):
            raise subject.error(f"{what} is not mapped from the file as it should be")
        if any(_share_a_page(load, other) for other in subject.output.loads if other is not load):
            raise subject.error(f"{what} shares a page with another")
    start, end = added[0].address, added[0].address + added[0].file_size
    if not start <= subject.map.code_address <= subject.code_end <= end:
        raise subject.error(f"the map's code is not in the new segment at {start:#x}")
    for low, high in ((start, subject.map.code_address), (subject.code_end, end)):
        if subject.output.read(low, high - low).strip(b"\xcc"):
            raise subject.error(f"the new code at {low:#x} is neither in the map nor padding")


def _parts_of(subject: Subject, old: Segment) -> list[Segment]:
    end = old.address + old.memory_size
    return [s for s in subject.output.loads if old.address - s.memory_size < s.address < end]


def _keeps(subject: Subject, old: Segment, parts: list[Segment]) -> bool:
    """The first segment may have grown for the headers, and `.bss` may be stored as zeros.

    One that is only read may have holes, which `check_holes` judges.
    """
    if any(part.flags != old.flags for part in parts):
        return False
    is_first, end = old is subject.original.loads[0], old.address + old.memory_size
    below = old.address - parts[0].address if parts else 0
    above = parts[-1].address + parts[-1].memory_size - end if parts else 0
    is_fixed = not subject.original.is_position_independent
    if below > 0 and not (is_first and is_fixed and below % c.PAGE_SIZE == 0):
        return False
    if above > 0 and not (is_first and above <= -end % c.PAGE_SIZE):
        return False
    if not old.flags & c.PF_W and old.file_size == old.memory_size:
        return all(part.file_size == part.memory_size for part in parts)
    if len(parts) != 1 or min(below, above) < 0:
        return False
    stored = parts[0].file_size - below - old.file_size
    zeros = subject.output.read(old.address + old.file_size, stored) if stored > 0 else b""
    return stored == above or (stored > 0 and zeros == bytes(stored))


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


def _check_old_header(subject: Subject) -> None:
    """Through `__ehdr_start`, a program must find the segments and the search table as they are."""
    output, first = subject.output, subject.original.loads[0]
    if output.loads[0].address == first.address:
        return
    header = FileHeader._make(FILE_HEADER.unpack(output.read(first.address, FILE_HEADER.size)))
    size = header.segment_count * SEGMENT_HEADER.size
    table = output.read(first.address + header.segment_table, size)

    def view(segments: list[Segment]) -> set[tuple[int, int, int, int]]:
        kinds = (c.PT_LOAD, c.PT_GNU_EH_FRAME)
        return {
            (s.type, s.flags, max(s.address, first.address), s.address + s.memory_size)
            for s in segments
            if s.type in kinds
        }

    if view([Segment(*row) for row in SEGMENT_HEADER.iter_unpack(table)]) != view(output.segments):
        raise subject.error("the old ELF header does not lead to the true program headers")


def _check_interpreter(subject: Subject) -> None:
    """Linux before 6.7 makes `.bss` only at the end, and clears the rest of the last page."""
    *others, last = subject.output.loads
    is_clearable = last.flags & c.PF_W or (last.address + last.file_size) % c.PAGE_SIZE == 0
    has_no_bss = all(load.file_size == load.memory_size for load in others)
    if may_be_interpreter(subject.original) and not (is_clearable and has_no_bss):
        raise subject.error("Linux before 6.7 could not load it as an interpreter")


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
