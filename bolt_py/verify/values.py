"""Addresses that are values. Programs compare them, so each changes everywhere or nowhere."""

from dataclasses import dataclass

import numpy as np

from bolt_py.arch.x86 import disassembly
from bolt_py.arrays import Bools, Ints, find, joined
from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.headers import Section
from bolt_py.elf.relocations import read_dynamic_relocations
from bolt_py.elf.symbols import SymbolTable, read_symbols
from bolt_py.verify.subject import Subject

DATA_TYPES = (c.SHT_PROGBITS, c.SHT_INIT_ARRAY, c.SHT_FINI_ARRAY, c.SHT_PREINIT_ARRAY)
UNWIND_SECTIONS = (".eh_frame", ".gcc_except_table", ".sframe", ".interp", ".stapsdt")
WORDS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Redirections:
    """The instruction or word at each site yielded `old`, and now yields `new`."""

    site: Ints
    old: Ints
    new: Ints

    def __getitem__(self, rows: Bools) -> "Redirections":
        return Redirections(self.site[rows], self.old[rows], self.new[rows])

    @classmethod
    def join(cls, parts: list["Redirections"]) -> "Redirections":
        columns = ([p.site for p in parts], [p.old for p in parts], [p.new for p in parts])
        return cls(*map(joined, columns))


def holds_immediate(code: bytes, address: int, value: int) -> bool:
    """Whether the instruction has `value` as an immediate, or computes an address from it."""
    mnemonic, operands = disassembly.describe(code, address)
    last = operands.rpartition(", ")[2]
    is_sum = mnemonic == "lea" and "rip" not in last
    return last == f"{value:#x}" or (is_sum and last.endswith(f"{value:#x}]"))


def relocation_targets(binary: Binary, symbols: SymbolTable) -> tuple[Ints, Ints, Ints]:
    """The place, type and target of each dynamic relocation that refers to the file itself."""
    rows = read_dynamic_relocations(binary)
    own = np.isin(rows.types, (c.R_X86_64_RELATIVE, c.R_X86_64_IRELATIVE))
    targets = rows.addends.copy()
    named = np.flatnonzero(~own & (rows.symbols < len(symbols.entries)))
    own[named] = symbols.has_address[rows.symbols[named]]
    targets[named] += symbols.values[rows.symbols[named]]
    return rows.places[own], rows.types[own], targets[own]


def data_areas(binary: Binary) -> list[Section]:
    areas = (area for area in binary.areas if not area.is_code and area.type in DATA_TYPES)
    return [area for area in areas if not area.name.startswith(UNWIND_SECTIONS)]


def check_agreement(subject: Subject, values: Redirections) -> None:
    """One address has one replacement, and two functions never share one."""
    of_functions = find(subject.functions.entries, values.old) >= 0
    for keys, others, rows, problem in (
        (values.old, values.new, np.arange(len(values.old)), "has two different replacements"),
        (values.new, values.old, np.flatnonzero(of_functions), "now equals another function's"),
    ):
        rows = rows[np.argsort(keys[rows], kind="stable")]
        clashes = rows[1:][(np.diff(keys[rows]) == 0) & (np.diff(others[rows]) != 0)]
        if len(clashes):
            site, old = int(values.site[clashes[0]]), int(values.old[clashes[0]])
            raise subject.error_at(site, f"the address {old:#x} {problem}", old)


def refuse_stale(subject: Subject, redirected: Ints, sites: Ints, found: Ints, what: str) -> None:
    """Fail if any of the values `found` is one of the sorted `redirected` addresses."""
    stale = np.flatnonzero(find(redirected, found) >= 0)
    if len(stale):
        site, old = int(sites[stale[0]]), int(found[stale[0]])
        problem = f"{what} still yields {old:#x}, which is redirected elsewhere"
        raise subject.error_at(site, problem, old)


def check_stale_data(subject: Subject, redirected: Ints) -> None:
    if not len(redirected):
        return
    output = subject.output
    symbols = read_symbols(output, c.SHT_DYNSYM)
    places, types, targets = relocation_targets(output, symbols)
    kept = types != c.R_X86_64_IRELATIVE  # The loader calls a resolver; nothing compares it.
    refuse_stale(subject, redirected, places[kept], targets[kept], "a relocation")
    exported = symbols.values[symbols.has_address]
    refuse_stale(subject, redirected, exported, exported, "a dynamic symbol")
    for area in () if output.is_position_independent else data_areas(subject.original):
        for low in range(area.address + -area.address % 8, area.end, 8 * WORDS_AT_ONCE):
            count = min((area.end - low) // 8, WORDS_AT_ONCE)
            words = np.frombuffer(output.read(low, 8 * count), "<i8")
            refuse_stale(subject, redirected, low + 8 * np.arange(count), words, "a data word")
