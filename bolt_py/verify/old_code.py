"""The instructions of the old code that were patched, or that a patch might have broken.

Decoding all old code is slow, so every byte is first tried as the start of a reference to an
address that matters. Only functions with such a suspect or with a patch are decoded. In one
that cannot be decoded, a suspect counts as real.
"""

from functools import partial

import numpy as np

from bolt_py.arch.x86 import disassembly
from bolt_py.arrays import Bools, Ints, distinct, find, find_range, ints, joined, windows
from bolt_py.elf import address_map as maps
from bolt_py.verify.flow import Flow
from bolt_py.verify.subject import Subject, read_integers
from bolt_py.verify.values import Redirections, holds_immediate, refuse_stale
from bolt_py.workers import Workers

SCAN_SIZE = 1 << 20
LEA_OPCODE = 0x8D
NONE, SHORT, NEAR, CONDITIONAL, MODRM = range(5)

_FORMS = np.zeros(256, np.uint8)  # What a byte announces, if it is an opcode or a ModRM byte.
_FORMS[0x05:0x40:8] = MODRM
_FORMS[[*range(0x70, 0x80), *range(0xE0, 0xE4), 0xEB]] = SHORT
_FORMS[[0xE8, 0xE9]] = NEAR
_FORMS[0x80:0x90] = CONDITIONAL


def read_code_patches(flow: Flow) -> Redirections:
    """Check where patched branches lead. Returns what patched operands yield."""
    subject = flow.subject
    files, places = (subject.original, subject.output), subject.patched(maps.DISPLACEMENT)
    old, new = (places + 4 + read_integers(file, places, "<i4") for file in files)
    lea = _looks_like_lea(subject, places)
    flow.require(places[~lea], new[~lea], old[~lea], "the patched branch")
    numbers = subject.patched(maps.IMMEDIATE)
    fixed = np.full(len(numbers), not subject.original.is_position_independent)
    subject.require(fixed, numbers, "an immediate cannot hold an address in this file")
    immediates = Redirections(numbers, *(read_integers(file, numbers, "<u4") for file in files))
    return Redirections.join([Redirections(places[lea], old[lea], new[lea]), immediates])


def check_stale_copies(flow: Flow, redirected: Ints) -> None:
    subject, code = flow.subject, flow.code.listing
    leas = code[code.uses_rip & (code.kind == disassembly.LEA)]
    refuse_stale(subject, redirected, leas.address, leas.target, "a lea")
    if not subject.original.is_position_independent and len(redirected):
        _refuse_stale_immediates(subject, redirected, code[(code.size > 4) & ~code.is_branch])


def check_old_code(subject: Subject, redirected: Ints, workers: Workers) -> None:
    functions = subject.functions
    fields = joined([subject.patched(maps.DISPLACEMENT), subject.patched(maps.IMMEDIATE)])
    subject.require(functions.locate(fields) >= 0, fields, "the patched operand is not in code")
    suspects = _find_suspects(subject, redirected, workers)
    tiles = distinct(functions.locate(joined([fields, suspects])))
    sizes = functions.ends[tiles] - functions.starts[tiles]
    patched = subject.patched(maps.DISPLACEMENT), subject.patched(maps.IMMEDIATE)
    check = partial(_check_functions, subject, redirected, suspects, *patched)
    list(workers.map("Checking old code", check, tiles.tolist(), sizes.tolist()))


def _looks_like_lea(subject: Subject, fields: Ints) -> Bools:
    return np.asarray(read_integers(subject.original, fields - 2, "<u2") & 0xC7FF == 0x058D)


def _find_suspects(subject: Subject, redirected: Ints, workers: Workers) -> Ints:
    """Bytes that, if they start a reference, lead into an entry patch or to a replaced address."""
    if not len(subject.entry_patches) and not len(redirected):
        return ints([])
    spans = [
        (low, min(low + SCAN_SIZE, area.end))
        for area in subject.original.code_areas
        for low in range(area.address, area.end, SCAN_SIZE)
    ]
    scan = partial(_scan, subject, redirected)
    sizes = [high - low for low, high in spans]
    return distinct(joined(list(workers.map("Scanning old code", scan, spans, sizes))))


def _scan(subject: Subject, redirected: Ints, spans: list[tuple[int, int]]) -> Ints:
    found = []
    for low, high in spans:
        offset = subject.original.offset_of(low) or 0
        raw = subject.original.data[offset : offset + high - low + 4].ljust(high - low + 4, b"\0")
        byte, word = np.frombuffer(raw, np.uint8), windows(raw, "<i4")
        at = np.flatnonzero(_FORMS.take(byte[: high - low]))
        form = _FORMS[byte[at]]
        before = np.frombuffer(subject.original.data, np.uint8)[offset + at - 1]

        short = at[form == SHORT]
        found.append(low + short[_lands(subject, low + short + 2 + byte[short + 1].view(np.int8))])
        near = at[(form == NEAR) | ((form == CONDITIONAL) & (before == 0x0F))]
        found.append(low + near[_lands(subject, low + near + 5 + word[near + 1])])
        operands = at[form == MODRM]
        targets = low + operands + 5 + word[operands + 1]
        is_lea = before[form == MODRM] == LEA_OPCODE
        may_read = ~is_lea & (subject.map.version > 1)
        for immediate_size in (0, 1, 2, 4):
            found.append(low + operands[_lands(subject, targets + immediate_size)])
            found.append(low + operands[may_read & _lands(subject, targets + immediate_size + 1)])
        found.append(low + operands[is_lea][find(redirected, targets[is_lea]) >= 0])
        if len(redirected) and not subject.original.is_position_independent:
            numbers = word[: high - low]
            at = np.flatnonzero((numbers >= redirected[0]) & (numbers <= redirected[-1]))
            found.append(low + at[find(redirected, numbers[at].astype(np.int64)) >= 0])
    return joined(found)


def _lands(subject: Subject, targets: Ints) -> Bools:
    """As `inside_entry_patch`, but quick for the many that lie far from every patch."""
    lands, patches = np.zeros(len(targets), bool), subject.entry_patches
    if len(patches):
        rows = np.flatnonzero((targets > patches[0]) & (targets < patches[-1] + 5))
        lands[rows] = subject.inside_entry_patch(targets[rows])
    return lands


def _check_functions(
    subject: Subject,
    redirected: Ints,
    suspects: Ints,
    displacements: Ints,
    immediates: Ints,
    tiles: list[int],
) -> None:
    original = subject.original
    starts, ends = subject.functions.starts[tiles], subject.functions.ends[tiles]
    bounds = zip(starts.tolist(), ends.tolist())
    code = disassembly.list_instructions(
        (low, original.read(low, high - low)) for low, high in bounds
    )
    code_ends = code.end

    def own(addresses: Ints) -> tuple[Ints, Ints]:
        """Those that lie in this batch, each with the row of its instruction, or -1."""
        addresses = addresses[slice(*np.searchsorted(addresses, (starts[0], ends[-1])))]
        addresses = addresses[find_range(starts, ends, addresses) >= 0]
        return addresses, find_range(code.address, code_ends, addresses)

    places, rows = own(suspects)
    problem = "undecodable code may refer to a patched entry or a redirected address"
    subject.require((rows >= 0) | _is_overwritten(subject, places), places, problem)
    live = ~_is_overwritten(subject, code.address)
    suspected = np.zeros(len(live), bool)
    suspected[rows[rows >= 0]] = True

    places, rows = own(displacements)
    problem = "the patch is not the displacement of a branch or a lea"
    subject.require(rows >= 0, places, problem)
    patched = code[rows]
    is_lea = (patched.kind == disassembly.LEA) & patched.uses_rip
    sound = np.where(_looks_like_lea(subject, places), is_lea, patched.is_branch)
    sound &= patched.target == places + 4 + read_integers(original, places, "<i4")
    subject.require(sound & (patched.end == places + 4) & (patched.size > 4), places, problem)
    live[rows] = False

    for place, row in zip(*(column.tolist() for column in own(immediates))):
        raw = original.read(int(code.address[row]), int(code.size[row])) if row >= 0 else b""
        value = int.from_bytes(original.read(place, 4), "little")
        if not holds_immediate(raw, place, value) or code_ends[row] - place not in (4, 8):
            raise subject.error_at(place, "the patch is not an instruction's immediate")

    _check_references(subject, redirected, code[live & suspected])


def _is_overwritten(subject: Subject, addresses: Ints) -> Bools:
    return find_range(subject.entry_patches, subject.entry_patches + 5, addresses) >= 0


def _check_references(subject: Subject, redirected: Ints, code: disassembly.Listing) -> None:
    lands = (code.is_branch | code.uses_rip) & subject.inside_entry_patch(code.target)
    is_read = code.uses_rip & (code.kind != disassembly.LEA) & (subject.map.version > 1)
    lands |= is_read & (find(subject.entry_patches, code.target) >= 0)
    if lands.any():
        site, target = int(code.address[lands][0]), int(code.target[lands][0])
        raise subject.error_at(target, f"the instruction at {site:#x} lands inside the entry patch")
    leas = code[code.uses_rip & (code.kind == disassembly.LEA)]
    refuse_stale(subject, redirected, leas.address, leas.target, "a lea")
    if not subject.original.is_position_independent:
        _refuse_stale_immediates(subject, redirected, code[(code.size > 4) & ~code.is_branch])


def _refuse_stale_immediates(subject: Subject, redirected: Ints, code: disassembly.Listing) -> None:
    for size in (4, 8):
        values = read_integers(subject.output, code.end - size, f"<i{size}")
        for row in np.flatnonzero(find(redirected, values) >= 0).tolist():
            address, one = int(code.address[row]), slice(row, row + 1)
            raw = subject.output.read(address, int(code.size[row]))
            if holds_immediate(raw, address, int(values[row])):
                refuse_stale(subject, redirected, code.address[one], values[one], "an immediate")
