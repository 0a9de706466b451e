"""The pseudo-probes of `clang -fpseudo-probe-for-profiling`: numbered blocks and calls.

`.pseudo_probe_desc` lists each function's id, the checksum of its graph and its name.
`.pseudo_probe` has trees for each function or split-off part, with a node for each inlined call:

    node  = id, number of probes, number of children, probes, (number of the call, node)...
    probe = number, flags, address, [discriminator]

An id is the low half of the MD5 sum of a name. An address counts from the probe before. The first
counts from the symbol of the tree's function, or from the one that a *sentinel* names by its id.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bolt_py.arrays import Ints, distinct, ints
from bolt_py.dwarf.samples.model import (
    Location,
    Place,
    Profiles,
    Samples,
    canonical,
    executions,
    innermost,
)
from bolt_py.dwarf.sections import DebugSections
from bolt_py.elf.binary import Binary
from bolt_py.elf.debug_file import find_symbols
from bolt_py.elf.headers import MAX_ADDRESS, raw, text
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError
from bolt_py.lift.program import COLD_NAME

PROBES, DESCRIPTIONS = ".pseudo_probe", ".pseudo_probe_desc"
KIND_MASK, BLOCK = 0x0F, 0
SENTINEL, HAS_DISCRIMINATOR, IS_RELATIVE = 0x20, 0x40, 0x80
NO_PROBE, ENTRY_PROBE = 0, 1
MAX_INLINE_DEPTH = 300


@dataclass(eq=False, slots=True)
class Body:
    """A function's own code, or one inlined copy."""

    function: str
    callers: tuple[Place, ...]
    outermost: str  # The function whose tree it is in.
    is_cut_off: bool  # It was inlined through a call without a probe, and `callers` start there.
    locations: list[Location] = field(default_factory=list)


class Probe(NamedTuple):
    address: int
    body: Body
    location: Location
    is_call: bool

    @property
    def places(self) -> tuple[Place, ...]:
        return (*self.body.callers, (self.body.function, self.location))

    @property
    def is_entry(self) -> bool:
        return self.location[0] == ENTRY_PROBE


@dataclass(frozen=True)
class ProbeMap:
    addresses: Ints  # Sorted. Several probes can have one.
    probes: list[Probe]
    calls: dict[int, Probe]
    entries: dict[int, str]
    checksums: dict[str, int]


def has_probes(binary: Binary) -> bool:
    return bool(binary.section(PROBES) and binary.section(DESCRIPTIONS))


def read_probes(binary: Binary, addresses: Ints) -> ProbeMap:
    """The probes of the functions that hold the addresses, with all their parts."""
    symbols, sections = find_symbols(binary), DebugSections(binary)
    rows, addresses = np.flatnonzero(symbols.is_function), distinct(addresses)
    if not len(rows):
        raise BadInputError(
            f"{binary.path}: its pseudo-probes count from symbols, and it has none; "
            "use the file as it was before stripping"
        )
    firsts, sizes = symbols.values[rows], symbols.entries["size"][rows]
    is_profiled = addresses.searchsorted(firsts + sizes) > addresses.searchsorted(firsts)
    wanted = {COLD_NAME.sub("", symbols.name(row)) for row in rows[is_profiled].tolist()}
    starts, entries = defaultdict(list), dict[int, str]()
    for name, address in zip(map(symbols.name, rows.tolist()), firsts.tolist()):
        if COLD_NAME.sub("", name) in wanted:
            starts[_id_of(name)].append(address)
        if name in wanted:
            entries.setdefault(address, canonical(name))
    try:
        names, checksums = _read_descriptions(sections.reader(DESCRIPTIONS, 0, "a function"))
        decoder = _Decoder(sections.reader(PROBES, 0, "a function"), names, starts)
        probes = sorted(decoder.read_all(), key=lambda probe: probe.address)
    except BadInputError as error:
        raise BadInputError(f"{binary.path}: {error}") from error
    # Of several symbols at one address, the profile knows the one that has the probes.
    entries |= {at: name for at, name in decoder.anchors.items() if at in entries}
    calls = {probe.address: probe for probe in reversed(probes) if probe.is_call}
    return ProbeMap(ints([probe.address for probe in probes]), probes, calls, entries, checksums)


def _id_of(name: str) -> int:
    return int.from_bytes(hashlib.md5(raw(name), usedforsecurity=False).digest()[:8], "little")


def _read_descriptions(reader: Reader) -> tuple[dict[int, str], dict[str, int]]:
    names, checksums = dict[int, str](), dict[str, int]()
    while reader.left:
        identity, checksum = reader.integer(8, "an id"), reader.integer(8, "a checksum")
        name = text(reader.take(reader.uleb("the size of a name"), "a name"))
        names.setdefault(identity, name)
        checksums.setdefault(name, checksum)
    return names, checksums


class _Decoder:
    def __init__(self, reader: Reader, names: dict[int, str], starts: dict[int, list[int]]) -> None:
        self.anchors: dict[int, str] = {}  # The symbols that trees count from, and whose they are.
        self._reader = reader
        self._names = names
        self._starts = starts
        self._probes: list[Probe] = []
        self._address: int | None = None  # None in a tree that is not wanted.
        self._symbol: int | None = None  # The id of the one that the next probe counts from.
        self._has_addresses = False
        self._last_symbol = 0
        self._start: int | None = None  # Its address,
        self._trees: set[str] = set()  # and the functions of its trees so far.

    def read_all(self) -> list[Probe]:
        while self._reader.left:
            self._read_node(None, 0)
        return self._probes

    def _read_node(self, parent: Body | None, depth: int) -> None:
        reader = self._reader
        call = reader.uleb("a call's number") if parent else NO_PROBE
        identity = reader.integer(8, "a function's id")
        if identity not in self._names:
            raise reader.error(f"probes of a function that {DESCRIPTIONS} does not list")
        if depth > MAX_INLINE_DEPTH:
            raise reader.error(f"calls are inlined more than {MAX_INLINE_DEPTH} deep")
        name = self._names[identity]
        if parent is None:
            body, self._symbol = Body(name, (), name, False), identity
        elif call == NO_PROBE:
            body = Body(name, (), parent.outermost, True)
        else:
            callers = (*parent.callers, (parent.function, (call, 0)))
            body = Body(name, callers, parent.outermost, parent.is_cut_off)
        probes, children = reader.uleb("a number of probes"), reader.uleb("a number of calls")
        for _ in range(probes):
            self._read_probe(body)
        for _ in range(children):
            self._read_node(body, depth + 1)

    def _read_probe(self, body: Body) -> None:
        reader = self._reader
        number, flags = reader.uleb("a probe's number"), reader.byte("a probe's flags")
        if flags & IS_RELATIVE:
            distance, start = reader.sleb("a probe's distance"), self._take_start(body)
            self._address = None if start is None else start + distance
        elif flags & SENTINEL:
            self._symbol = reader.integer(8, "a symbol's id")
        else:  # Before clang 16, a tree began with an address, or went on from the tree before.
            self._address, self._has_addresses = reader.integer(8, "an address"), True
        discriminator = reader.uleb("a discriminator") if flags & HAS_DISCRIMINATOR else 0
        if not flags & SENTINEL and self._address is not None and 0 < self._address < MAX_ADDRESS:
            location = number, discriminator
            body.locations.append(location)
            self._probes.append(Probe(self._address, body, location, flags & KIND_MASK != BLOCK))

    def _take_start(self, body: Body) -> int | None:
        """The trees of one symbol follow each other; code that lost its inlined call has its own.

        Static functions of one name have their trees and their symbols in the same order.
        """
        symbol, self._symbol = self._symbol, None
        if symbol is None or self._has_addresses:
            return self._address
        if symbol != self._last_symbol or body.outermost in self._trees:
            starts = self._starts.get(symbol)
            self._start = starts.pop(0) if starts else None
            self._last_symbol, self._trees = symbol, set()
        self._trees.add(body.outermost)
        if self._start is not None and _id_of(body.outermost) == symbol:
            self.anchors[self._start] = body.outermost
        return self._start


def count_probes(code: ProbeMap, ranges: Ints, branches: Ints) -> Profiles:
    """Copies of a probe add up. In a function that ran, those that did not get a count of 0."""
    profiles: Profiles = defaultdict(Samples)
    counts = executions(code.addresses, ranges).tolist()
    ran = {probe.body.outermost for probe, count in zip(code.probes, counts) if count}
    for probe, count in zip(code.probes, counts):
        if probe.body.outermost in ran:
            samples = innermost(profiles, probe.places, count)
            samples.lines[probe.location] += count
            samples.head += count * probe.is_entry
    for source, target, count in branches.tolist():
        if count and source in code.calls and target in code.entries:
            call = code.calls[source]
            innermost(profiles, call.places, 0).add_call(call.location, code.entries[target], count)
    for samples in profiles.values():
        samples.cover_calls()
    return profiles
