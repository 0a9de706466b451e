"""What has left the file: only tables that have a copy, and to which the program does not refer."""

import numpy as np

from bolt_py.arch.x86.disassembly import list_instructions
from bolt_py.arrays import Ints, distinct, find, find_range, ints, joined, windows
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import Section
from bolt_py.elf.old_unwind import find_restorable
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.verify.subject import Subject

LEA, MODRM_MASK, FROM_RIP = 0x8D, 0xC7, 0x05
START_UP_RECORDS = 8  # The label that a static program registers is among them.


def check_holes(
    subject: Subject, holes: list[tuple[int, int]], moved: list[tuple[int, int]]
) -> None:
    """Both lists hold ranges of the input's addresses."""
    original = subject.original
    if holes and not original.sections:
        raise subject.error(f"the old image is not mapped at {holes[0][0]:#x}")
    lost = [
        a for a in original.areas if any(a.address < high and low < a.end for low, high in holes)
    ]
    if not lost:
        return
    restorable = find_restorable(original, subject.functions.frame)
    for area in lost:
        has_moved = any(low <= area.address and area.end <= high for low, high in moved)
        if not has_moved and area.address not in restorable:
            raise subject.error(f"the section {area.name} at {area.address:#x} is not mapped")
    starts, ends = ints([area.address for area in lost]), ints([area.end for area in lost])
    used = _find_references(subject, lost)
    inside = find_range(starts, ends, used) >= 0
    subject.require(~inside, used, "the program refers to this table, which has left the file")


def _find_references(subject: Subject, lost: list[Section]) -> Ints:
    """What relocations and exports name, and those labels in `lost` that code or data holds."""
    original, frame = subject.original, subject.functions.frame
    symbols, relocations = subject.functions.dynamic_symbols, read_dynamic_relocations(original)
    records = [frame.address + fde.offset for fde in frame.fdes[:START_UP_RECORDS]]
    labels = distinct(ints([*records, *(area.address for area in lost)]))
    found = [
        relocations.places,
        relocations.own_targets(symbols),
        symbols.values[symbols.has_address],
    ]
    for area in original.code_areas:
        found.append(_find_operands(subject, area, labels))
    for area in () if original.is_position_independent else original.areas:
        if area.holds_variables:
            words = original.aligned_words(area)
            found.append(words[np.isin(words, labels)])
    return joined(found)


def _find_operands(subject: Subject, area: Section, labels: Ints) -> Ints:
    """Bytes that look like a label are suspects, until their function is decoded."""
    original, functions = subject.original, subject.functions
    fields, targets, is_relative = _find_suspects(original, area, labels)
    found = []
    for field, target, relative in zip(fields.tolist(), targets.tolist(), is_relative.tolist()):
        (tile,) = functions.locate(ints([field]))
        start, end = int(functions.starts[tile]), int(functions.ends[tile])
        code = list_instructions([(start, original.read(start, end - start))])
        is_last = (code.end == field + 4) & (code.size > 4) & ~code.is_branch
        if (is_last & (code.uses_rip == relative)).any():
            found.append(target)
    return ints(found)


def _find_suspects(binary: Binary, area: Section, labels: Ints) -> tuple[Ints, Ints, Ints]:
    """The address of each 32-bit field that yields a label, the label, and 1 if it is a lea's."""
    byte = np.frombuffer(binary.data, np.uint8, area.size, area.offset)
    word = windows(binary.data, "<i4")[area.offset : area.offset + max(0, area.size - 3)]
    relative = np.flatnonzero(byte[:-5] == LEA) + 2
    relative = relative[byte[relative - 1] & MODRM_MASK == FROM_RIP]
    absolute = ints([])
    if not binary.is_position_independent:
        absolute = np.flatnonzero((word >= labels[0]) & (word <= labels[-1]))
    fields = area.address + joined([relative, absolute])
    is_relative = (np.arange(len(fields)) < len(relative)).astype(np.int64)
    targets = word[fields - area.address] + is_relative * (fields + 4)
    hits = find(labels, targets) >= 0
    return fields[hits], targets[hits], is_relative[hits]
