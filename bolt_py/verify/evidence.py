"""That each edit was allowed, and not only that it leads to the right place."""

import numpy as np

from bolt_py.arrays import Ints, find, ints
from bolt_py.elf import address_map as maps
from bolt_py.elf import constants as c
from bolt_py.elf.address_map import Evidence
from bolt_py.elf.relocations import DynamicRelocations, read_dynamic_relocations
from bolt_py.verify.flow import Flow
from bolt_py.verify.labels import check_labels
from bolt_py.verify.old_instructions import OldInstructions
from bolt_py.verify.subject import Subject
from bolt_py.verify.values import Redirections
from bolt_py.workers import Workers

ALLOWED = {
    maps.ENTRY: [Evidence.UNENTERED],
    maps.DISPLACEMENT: [Evidence.INSTRUCTION],
    maps.TABLE_ENTRY: [Evidence.BOUNDS_CHECK],
    maps.POINTER: [Evidence.BOUNDS_CHECK, Evidence.RELOCATION, Evidence.VTABLE],
    maps.IMMEDIATE: [],
}


def check_evidence(
    flow: Flow, old: OldInstructions, in_code: Redirections, workers: Workers
) -> None:
    """`in_code` has the addresses that instructions now yield in place of old ones."""
    subject = flow.subject
    kinds, places, _ = subject.map.patches.T
    for kind, allowed in ALLOWED.items():
        sound = (kinds != kind) | np.isin(subject.map.evidence, allowed)
        subject.require(sound, places, "the map gives no evidence that would permit the patch")
    problem = "an address that code takes has changed"
    subject.require(in_code.old == in_code.new, in_code.site, problem)
    calls = subject.patched(maps.DISPLACEMENT)
    problem = "the patched branch is in no function with known bounds"
    subject.require(subject.functions.index.locate(calls) >= 0, calls, problem)
    size = maps.PATCH_SIZES[maps.ENTRY]
    covered = b"".join(subject.original.read(at, size) for at in subject.entry_patches.tolist())
    if covered != subject.map.overwritten:
        raise subject.error("the map has other bytes than those under the entry patches")
    relocations = read_dynamic_relocations(subject.original)
    words = _word_places(subject, relocations)
    _check_vtables(subject, relocations, words)
    check_labels(flow, old, words, workers)


def _word_places(subject: Subject, relocations: DynamicRelocations) -> Ints:
    """For each patch, where the program sees it. A relocation's addend lies elsewhere."""
    places, order = subject.map.patches[:, 1], np.argsort(relocations.addend_offsets)
    rows = find(relocations.addend_offsets[order], subject.original.offsets_of(places))
    return np.where(rows >= 0, np.append(relocations.places[order], 0)[rows], places)


def _check_vtables(subject: Subject, relocations: DynamicRelocations, words: Ints) -> None:
    rows = np.flatnonzero(subject.map.evidence == Evidence.VTABLE)
    firsts, symbols = subject.map.patches[rows, 2], subject.functions.symbols
    ends: dict[int, int] = {}
    is_head = np.isin(symbols.values, firsts - 16) & symbols.has_address
    for index in np.flatnonzero(is_head).tolist():
        if symbols.name(index).startswith("_ZTV"):
            start = int(symbols.values[index])
            ends[start + 16] = start + int(symbols.entries["size"][index])
    sound = words[rows] < ints([ends.get(first, 0) for first in firsts.tolist()])
    head, slot = find(relocations.places, firsts - 8), find(relocations.places, words[rows])
    is_typed = ~sound & (head >= 0) & (slot - head == (words[rows] - firsts) // 8 + 1)
    exports = subject.functions.dynamic_symbols
    for row in np.flatnonzero(is_typed).tolist():
        (kind,) = find(relocations.places, relocations.addends[head[row : row + 1]])
        is_own = kind >= 0 and relocations.types[head[row]] == c.R_X86_64_RELATIVE
        if is_own and 0 < (symbol := int(relocations.symbols[kind])) < len(exports.entries):
            sound[row] = exports.name(symbol).startswith("_ZTVN10__cxxabiv1")
    problem = "the redirected pointer is no slot of a vtable"
    subject.require(sound & (words[rows] >= firsts), subject.map.patches[rows, 1], problem)
