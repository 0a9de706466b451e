"""What the whole input shows, gathered once for the rules that judge each function."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find, ints
from bolt_py.elf.binary import within
from bolt_py.elf.library import is_allocator
from bolt_py.elf.lsda import TypeTable, parse_lsda
from bolt_py.elf.pointers import OMIT
from bolt_py.errors import BadInputError
from bolt_py.ir.reasons import Pin
from bolt_py.lift.program import Program
from bolt_py.lift.stored_labels import Links
from bolt_py.lift.survey import READ, TAKEN
from bolt_py.lift.traits import Trait
from bolt_py.safety import conventions, orderings, ranges, red_zone, trap_handlers
from bolt_py.safety.neighbours import Neighbours
from bolt_py.safety.return_addresses import ReturnUses
from bolt_py.safety.trap_handlers import Handlers

GNU_PROPERTY_NOTE, X86_FEATURES, SHADOW_STACK = 5, b"\x02\0\0\xc0\x04\0\0\0", 2


@dataclass(frozen=True)
class Permits:
    program: Program
    pins: dict[int, Pin]  # By region: what is known without lifting it.
    taken: Links  # From the last byte of an instruction that makes an address in code a value.
    listed: Links  # From a word of data that reads as such an address.
    exports: Ints  # Sorted, as are the next.
    landings: Ints  # Every address in code that anything refers to, or might.
    is_plain: Bools  # For each region, and last for none: surely instructions that nothing reads.
    is_walked: Bools  # Likewise: a callee may reach its return address by frame pointers.
    is_over_data: Bools  # Likewise: a caller may keep data below this function's frame.
    variables: tuple[Ints, Ints]  # The starts and ends of those that have symbols.
    proven_personalities: frozenset[int]  # They are used with a table of call sites.
    allocators: frozenset[int]
    has_skipping_pointer: bool  # An indirect call may return past what follows it.
    passes_r11: bool  # An indirect call may have an argument in it.
    has_shadow_stack: bool


def find_permits(program: Program) -> Permits:
    neighbours = Neighbours(program)
    handlers, returns = trap_handlers.find_handlers(neighbours), ReturnUses(neighbours)
    pins = _pin_ranges(neighbours, handlers, returns)
    symbols, taken = program.dynamic_symbols, _find_taken(program)
    far_pads, personalities = _read_lsda_heads(program)
    exported = np.flatnonzero(symbols.is_function).tolist()
    return Permits(
        program,
        pins,
        taken,
        _find_listed(neighbours, handlers),
        distinct(symbols.values[symbols.has_address]),
        _find_landings(program, far_pads),
        _find_plain_code(program, pins, taken),
        returns.find_walked_frames(),
        red_zone.find_over_data(program),
        _find_variables(program),
        personalities,
        frozenset(int(symbols.values[i]) for i in exported if is_allocator(symbols.name(i))),
        returns.has_skipping_pointer(),
        conventions.passes_r11(program),
        _has_shadow_stack(program),
    )


def _pin_ranges(neighbours: Neighbours, handlers: Handlers, returns: ReturnUses) -> dict[int, Pin]:
    program, regions = neighbours.program, neighbours.program.regions
    pins: dict[int, Pin] = {}
    for start, end, pin in chain(
        ranges.relocated_code(program),
        ranges.embedded_code(program),
        ranges.bounded_sections(program),
        ranges.measured_code(program),
        returns.callers_that_stay(),
        trap_handlers.code_that_handlers_see(neighbours, handlers),
        orderings.ordered_code(neighbours, handlers, returns),
    ):
        first = int(regions.ends.searchsorted(start, side="right"))
        for index in range(first, int(regions.starts.searchsorted(end))):
            pins.setdefault(index, pin)
    return pins


def _find_listed(neighbours: Neighbours, handlers: Handlers) -> Links:
    """Numbers read as labels by chance. The more a program sees of traps, the less is a number."""
    program = neighbours.program
    found = [program.labels.listed]
    if trap_handlers.may_handle_traps(program, handlers):
        found.append(program.labels.distances)
    if handlers.reads_context.any():
        found.append(trap_handlers.labels_that_handlers_see(neighbours, handlers))
    return Links.of(*((each.source, each.target) for each in found))


def _find_variables(program: Program) -> tuple[Ints, Ints]:
    symbols = program.symbols
    is_variable = symbols.has_address & ~symbols.is_function
    rows = np.flatnonzero(is_variable & (symbols.entries["size"] > 0))
    rows = rows[np.argsort(symbols.values[rows])]
    return symbols.values[rows], symbols.values[rows] + symbols.entries["size"][rows]


def _find_taken(program: Program) -> Links:
    relative, absolute = program.survey.relative, program.survey.absolute
    if program.static_relocations.present:
        absolute = absolute[find(program.static_relocations.absolute, absolute.field) >= 0]
    both = relative[relative.use >= TAKEN], absolute[absolute.use == TAKEN]
    code = program.binary.code_areas
    in_code = (rows[within(code, rows.target) | within(code, rows.target - 1)] for rows in both)
    pairs, loose = [(rows.end - 1, rows.target) for rows in in_code], program.labels.loosely_taken
    return Links.of(*pairs, (loose.source, loose.target))


def _find_landings(program: Program, far_pads: Ints) -> Ints:
    tables = (program.symbols, program.dynamic_symbols)
    places = distinct(
        *(program.branch_targets, program.taken_addresses, program.read_addresses),
        *(program.pointers.words.target, program.labels.listed.target, program.labels.reachable),
        *(table.values[table.has_address] for table in tables),
        *(program.survey.guesses, program.header_addresses, far_pads),
    )
    return np.asarray(places[within(program.binary.code_areas, places)])


def _find_plain_code(program: Program, pins: dict[int, Pin], taken: Links) -> Bools:
    regions, relative = program.regions, program.survey.relative
    plain = np.array([bool(region.fde and not region.pin) for region in regions.all] + [False])
    plain &= ~program.survey.has(Trait.UNSOUND)
    plain[ints([*pins])] = False
    plain[regions.locate(taken.target[find(regions.starts, taken.target) < 0])] = False
    plain[regions.locate(relative.target[relative.use == READ])] = False
    return plain


def _read_lsda_heads(program: Program) -> tuple[Ints, frozenset[int]]:
    """The pads of LSDAs with a base of their own, which may lie in any function.

    Also the personality routines that some LSDA with call sites shows to read the usual format.
    """
    binary, pads, proven = program.binary, list[int](), set[int]()
    for fde in (fde for fde in program.frame.fdes if fde.lsda):
        has_base = binary.read(fde.lsda, 1) != bytes([OMIT])
        if has_base or fde.cie.personality not in proven:
            try:
                reader = binary.reader(fde.lsda, "the LSDA")
                sites = parse_lsda(reader, fde.start, fde.end, TypeTable(), False, program.lsdas)
            except BadInputError:
                continue  # It names no pad, and its function stays.
            pads += [site.landing_pad % (1 << 62) for site in sites]
            proven.update([fde.cie.personality] * bool(sites))
    return ints(pads), frozenset(proven)


def _has_shadow_stack(program: Program) -> bool:
    """The loader may then have the processor check that each return matches a call."""
    for note in program.binary.notes:
        if (note.owner, note.type) == (b"GNU", GNU_PROPERTY_NOTE):
            features = note.description.partition(X86_FEATURES)[2]
            if features and features[0] & SHADOW_STACK:
                return True
    return False
