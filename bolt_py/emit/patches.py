"""The changes to the old image that steer execution into the new code."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.encode import ALWAYS, JUMP_SIZE, TRAP, branch_opcode
from bolt_py.arch.x86.engine import disassemble
from bolt_py.arrays import Bools, Ints, between, distinct, find, ints, joined, windows
from bolt_py.elf import address_map as kinds
from bolt_py.elf.binary import Binary
from bolt_py.emit.linker import Placement, Translation
from bolt_py.lift.bounds import find_used_ends
from bolt_py.lift.data_pointers import within
from bolt_py.lift.function import Function, Slot
from bolt_py.lift.program import Program
from bolt_py.lift.regions import FILLER
from bolt_py.lift.survey import BRANCHED, CALLED, JUMPED, READ, TAKEN

LONGEST_READ = 8  # How far before a patch a read of code may start and still be noticed.
MAX_POINTER_ALIGNMENT = 64
MAX_TAG = 7  # A compiler folds a constant tag into the address, which then hides the entry.
MAX_ALIGNED_TAG = 15  # For an entry that is aligned to 16 bytes, as most are.


@dataclass(frozen=True)
class Patches:
    """Parallel arrays. A value is the number that is stored, not the address that it means."""

    kind: Ints
    offset: Ints  # In the input file.
    base: Ints
    value: Ints

    @classmethod
    def of(cls, kind: int, offsets: Ints, values: Ints, bases: Ints | int = 0) -> "Patches":
        return cls(np.full_like(offsets, kind), offsets, np.zeros_like(offsets) + bases, values)

    @classmethod
    def join(cls, parts: list["Patches"]) -> "Patches":
        """Where two overlap, the one that starts first is kept: an entry jump hides a call."""
        kind, offset, base, value = (
            joined([getattr(part, name) for part in parts])
            for name in ("kind", "offset", "base", "value")
        )
        order = np.lexsort((kind, offset))
        ends = np.maximum.accumulate(offset[order] + ints(kinds.PATCH_SIZES)[kind[order]])
        order = order[offset[order] >= np.append(0, ends)[:-1]]
        return cls(kind[order], offset[order], base[order], value[order])

    def apply(self, image: bytearray) -> None:
        wide, entry = self.kind == kinds.POINTER, self.kind == kinds.ENTRY
        windows(image, "<i8")[self.offset[wide]] = self.value[wide]
        windows(image, "<i4")[(self.offset + entry)[~wide]] = self.value[~wide]
        windows(image, "u1")[self.offset[entry]] = branch_opcode(ALWAYS, True)[0]

    def rows(self, binary: Binary) -> Ints:
        """As the address map lists them."""
        addresses = self.offset.copy()
        for load in binary.loads:
            inside = (self.offset >= load.offset) & (self.offset < load.offset + load.file_size)
            addresses[inside] = self.offset[inside] + load.address - load.offset
        return np.column_stack([self.kind, addresses, self.base])[np.argsort(addresses)]


def entry_patch_site(program: Program, function: Function) -> int:
    """Where a jump can replace the function's first bytes, or 0 if nowhere."""
    part = function.parts[0]
    site = part.start + len(x86.ENDBR64) * (program.binary.read(part.start, 4) == x86.ENDBR64)
    end = site + JUMP_SIZE
    if between(program.known_places, site + 1, end):
        return 0
    if between(program.read_addresses, max(part.start, site - LONGEST_READ), site + 1):
        return 0
    entered = {*function.landing_pads, *function.table_targets}
    for jump in function.jumps.values():
        entered.update(jump.targets)
    inner = [address for address in range(site + 1, end) if address in function.positions]
    if not entered.isdisjoint(range(site + 1, end)) or _may_be_computed(function, inner):
        return 0
    return site if end <= part.end or _is_padded(program, function, end) else 0


def _may_be_computed(function: Function, addresses: list[int]) -> bool:
    """A jump leaves the frame as it is, so it cannot land where the frame is different."""
    sources = [address for address, jump in function.jumps.items() if jump.unresolved]
    if not sources or not addresses or not function.unwind:
        return bool(sources and addresses)
    frames = {function.unwind.row_at(address)[:3] for address in sources}
    return any(function.unwind.row_at(address)[:3] in frames for address in addresses)


def _is_padded(program: Program, function: Function, end: int) -> bool:
    """Whether only filler, which nothing runs into, lies between the function and the next."""
    part, limit = function.parts[0], int(program.regions.padded_ends[function.index])
    last = next(block for block in function.blocks if block.end == part.end)
    if end > limit or last.falls_through or between(program.known_places, part.end, limit):
        return False
    gap = program.binary.read(part.end, limit - part.end)
    if not gap.strip(TRAP):
        return True
    lines = disassemble(gap, 0)
    return sum(size for _, size, mnemonic, _ in lines if mnemonic == "nop") == len(gap)


def patch_entries(program: Program, placement: Placement, sites: dict[int, int]) -> Patches:
    """`sites` holds the patch site of each function that has one."""
    places, doors = [], []
    for fragment, address in zip(placement.fragments, placement.addresses.tolist()):
        if fragment.door >= 0 and sites.get(fragment.function):
            places.append(sites[fragment.function])
            doors.append(address + fragment.door)
    values = ints(doors) - ints(places) - JUMP_SIZE
    return Patches.of(kinds.ENTRY, program.binary.offsets_of(ints(places)), values)


def patch_tables(placement: Placement, slots: Iterable[Slot]) -> Patches:
    offsets, bases, targets = np.array(list(slots), np.int64).reshape(-1, 3).T
    values = placement.copies(targets) - bases
    fits = (bases == 0) | (values == values.astype(np.int32))
    moved = (find(placement.copies.old, targets) >= 0) & fits
    kind = np.where(bases > 0, kinds.TABLE_ENTRY, kinds.POINTER)
    return Patches(kind[moved], offsets[moved], bases[moved], values[moved])


def patch_calls(
    program: Program, placement: Placement, entries: Ints, callers: Ints, closed: Ints
) -> Patches:
    """Calls and tail calls in old code go straight to the copies of `entries`.

    Only calls in the functions `callers` change, and those of the entries in `closed`, which have
    no jump. All three are sorted.
    """
    rows = program.survey.relative
    direct = np.isin(rows.use, (CALLED, JUMPED, BRANCHED)) & (rows.field > 0)
    rows = rows[direct & (find(entries, rows.target) >= 0)]
    is_chosen = find(callers, program.owners_of(rows.field)) >= 0
    rows = rows[is_chosen | (find(closed, rows.target) >= 0)]
    rows = rows[_is_plain_code(program)[program.regions.locate(rows.field)]]
    values = placement.copies(rows.target) - rows.end
    return Patches.of(kinds.DISPLACEMENT, program.binary.offsets_of(rows.field), values)


def _is_plain_code(program: Program) -> Bools:
    """For each region, whether its bytes are surely instructions that nothing reads."""
    regions = program.regions
    plain = np.array([bool(region.fde and not region.problem) for region in regions.all] + [False])
    inner = joined([program.taken_addresses, program.pointers.held, program.pointers.registered])
    inner = inner[find(regions.starts, inner) < 0]
    plain[regions.locate(joined([program.read_addresses, inner]))] = False
    return plain


def pointer_alignment(address: int) -> int:
    """Programs keep tags in the low bits of pointers, so a new address keeps them clear."""
    return min(address & -address, MAX_POINTER_ALIGNMENT)


def find_redirectable(program: Program) -> Ints:
    """The entries that are used as values, and of which every such use can be changed."""
    binary, words, survey = program.binary, program.pointers.words, program.survey
    if not binary.is_position_independent and not program.static_relocations.present:
        return ints([])
    if binary.code_areas[-1].end in find_used_ends(binary, survey, program.pointers):
        return ints([])  # A pointer may be compared with `etext`.
    plain = _is_plain_code(program)
    relative = survey.relative[np.isin(survey.relative.use, (TAKEN, READ))]
    numbers, symbols = survey.absolute, program.dynamic_symbols
    proven = find(program.static_relocations.absolute, numbers.field) >= 0
    stuck = [
        *(survey.guesses, program.pointers.distances, program.pointers.registered),
        program.read_addresses,
        words.target[(words.proven == 0) | (words.offset < 0)],
        relative.target[~plain[program.regions.locate(relative.field)]],
        numbers.target[~proven | ~plain[program.regions.locate(numbers.field)]],
        program.header_addresses,
        symbols.values[symbols.has_address],
        program.static_relocations.narrow_targets,
    ]
    used = distinct(words.target, program.taken_addresses)
    starts = program.regions.starts
    near = used[within(binary.code_areas, used) & (find(starts, used) < 0)]
    near = joined([near, program.pointers.tagged])
    stuck += [near & ~MAX_ALIGNED_TAG, *(near - tag for tag in range(-MAX_TAG, MAX_TAG + 1))]
    free = np.flatnonzero((find(used, starts) >= 0) & (find(distinct(*stuck), starts) < 0))
    unbound = (index for index in free.tolist() if not program.regions.all[index].is_bound)
    return starts[ints([index for index in unbound if not _may_have_prefix(program, index)])]


def _may_have_prefix(program: Program, index: int) -> bool:
    """Data before an entry is read through pointers: KCFI's type hashes, GHC's info tables."""
    regions, start = program.regions.all, program.regions.all[index].start
    low = max(area.address for area in program.binary.code_areas if area.address <= start)
    if index and regions[index - 1].end > low:
        if not regions[index - 1].fde:
            return True
        low = regions[index - 1].end
    return not FILLER.fullmatch(program.binary.read(low, start - low))


def choose_redirected(program: Program, placement: Placement, entries: Ints) -> Translation:
    """`entries` are sorted, redirectable and copied."""
    new = placement.copies(entries)
    keep = (new < 1 << 31) | program.binary.is_position_independent
    return Translation(entries[keep], new[keep])


def patch_pointers(program: Program, redirected: Translation) -> list[Patches]:
    binary, words = program.binary, program.pointers.words
    words = words[find(redirected.old, words.target) >= 0]
    leas, numbers = (
        rows[(rows.use == TAKEN) & (find(redirected.old, rows.target) >= 0)]
        for rows in (program.survey.relative, program.survey.absolute)
    )
    distances = redirected(leas.target) - leas.end
    return [
        Patches.of(kinds.POINTER, words.offset, redirected(words.target)),
        Patches.of(kinds.DISPLACEMENT, binary.offsets_of(leas.field), distances),
        Patches.of(kinds.IMMEDIATE, binary.offsets_of(numbers.field), redirected(numbers.target)),
    ]
