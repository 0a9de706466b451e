"""The dynamic symbols: lookups find what they found before, and added names are true."""

import struct

import numpy as np

from bolt_py.arrays import Ints, distinct, find, find_range, ints, joined, spread
from bolt_py.elf import constants as c
from bolt_py.elf.address_map import PADDING
from bolt_py.elf.binary import Binary
from bolt_py.elf.symbols import SYMBOL
from bolt_py.verify.subject import Subject

SECTION_FIELD = 6  # Its offset in a symbol.


def check_exports(subject: Subject) -> Ints:
    """Returns the input's addresses of the bytes in its tables that were rightly changed."""
    original, count = subject.original, len(subject.functions.dynamic_symbols.entries)
    if not count or not original.sections or c.DT_SYMTAB not in original.dynamic:
        return ints([])
    if original.dynamic.keys() != subject.output.dynamic.keys():
        raise subject.error("a dynamic entry was added or lost")
    changed, added = [_renumbered(subject)], {0}
    for tag, check in ((c.DT_GNU_HASH, _check_gnu_chain), (c.DT_HASH, _check_sysv_chains)):
        if original.dynamic.get(tag) != subject.output.dynamic.get(tag):
            word, more = check(subject, original.dynamic[tag], subject.output.dynamic[tag], count)
            changed.append(original.dynamic[tag] + word + np.arange(4 if more else 0))
            added.add(more)
    if max(added):
        _check_names(subject, count, max(added))
    return joined(changed)


def _words(subject: Subject, binary: Binary, address: int, count: int) -> tuple[int, ...]:
    if count < 0 or len(data := binary.read(address, 4 * count)) < 4 * count:
        raise subject.error(f"the hash table at {address:#x} is cut short")
    return struct.unpack(f"<{count}I", data)


def _check_gnu_chain(subject: Subject, old: int, new: int, count: int) -> tuple[int, int]:
    """Returns the offset of the last hash, and the number of symbols that now follow it."""
    buckets, first, filter_words, _ = _words(subject, subject.original, old, 4)
    last = 16 + 8 * filter_words + 4 * (buckets + count - first - 1)
    before, after = subject.original.read(old + last, 4), subject.output.read(new + last, 4)
    if before == after or not any(
        _words(subject, subject.original, old + 16 + 8 * filter_words, buckets)
    ):
        return last, 0
    rest = subject.output.read(
        new + last + 4, subject.tables.address + subject.tables.file_size - new - last - 4
    )
    zeros = len(rest) - len(rest.lstrip(b"\0"))
    is_open = int.from_bytes(before, "little") == int.from_bytes(after, "little") | 1
    if not is_open or zeros % 4 or rest[zeros : zeros + 4] != b"\1\0\0\0":
        raise subject.error("a lookup in the GNU hash table could find another symbol than before")
    return last, zeros // 4 + 1


def _check_sysv_chains(subject: Subject, old: int, new: int, count: int) -> tuple[int, int]:
    """No bucket and no old link changes, so nothing leads to the added symbols."""
    _, before = _words(subject, subject.original, old, 2)
    buckets, after = _words(subject, subject.output, new, 2)
    if after != before and (
        before != count
        or any(_words(subject, subject.output, new + 8 + 4 * (buckets + count), after - count))
    ):
        raise subject.error("the System V hash table links symbols that were added")
    return 4, after - before


def _renumbered(subject: Subject) -> Ints:
    """Strip renumbers sections. The loader asks only whether a symbol has one."""
    before = subject.functions.dynamic_symbols.entries["section"]
    data = subject.output.read(subject.output.dynamic[c.DT_SYMTAB], len(before) * SYMBOL.itemsize)
    after = np.frombuffer(data, SYMBOL)["section"] if data else before
    ordinary = (np.minimum(before, after) > 0) & (np.maximum(before, after) < c.SHN_LORESERVE)
    rows = np.flatnonzero(ordinary & (before != after))
    fields = subject.original.dynamic[c.DT_SYMTAB] + SYMBOL.itemsize * rows + SECTION_FIELD
    return spread(fields, np.full(len(rows), 2))


def _check_names(subject: Subject, count: int, added: int) -> None:
    """Each added symbol covers new code, some of which is from an export of that name."""
    old, address = subject.functions.dynamic_symbols, subject.output.dynamic[c.DT_SYMTAB]
    data = subject.output.read(address + count * SYMBOL.itemsize, added * SYMBOL.itemsize)
    if not data or address == subject.original.dynamic[c.DT_SYMTAB]:
        raise subject.error("the hash table covers more symbols than there are")
    entries = np.frombuffer(data, SYMBOL)
    starts, ends = entries["value"].astype(np.int64), entries["value"] + entries["size"]
    is_apart = (starts < ends) & (ends <= np.append(starts[1:], subject.code_end))
    subject.require(subject.is_new(starts) & is_apart, starts, "an added symbol is out of place")
    has_section = (entries["section"] > 0) & (entries["section"] < c.SHN_LORESERVE)
    subject.require(has_section & (entries["info"] & 15 == 0), starts, "an added symbol has a type")

    kinds, _, olds = subject.map.pieces.T[:3]
    owners = find_range(starts, ends, subject.piece_starts)
    pieces = np.flatnonzero((owners >= 0) & (kinds != PADDING))
    exports = np.flatnonzero(old.is_function)
    exports = exports[np.argsort(old.entries["name"][exports], kind="stable")]
    names = old.entries["name"][exports]  # A name has a symbol for each of its versions.
    low, high = (
        np.searchsorted(names, entries["name"], side)[owners[pieces]] for side in ("left", "right")
    )
    twins, pieces = exports[spread(low, high - low)], np.repeat(pieces, high - low)
    distances = olds[pieces] - old.values[twins]
    true = distinct(owners[pieces[(distances >= 0) & (distances < old.entries["size"][twins])]])
    problem = "an added symbol has the name of another function"
    subject.require(find(true, np.arange(added)) >= 0, starts, problem)
