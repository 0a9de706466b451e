"""From moved functions to a whole optimized file, within the bound on its growth."""

from dataclasses import dataclass
from pathlib import Path

from bolt_py.arrays import between, distinct
from bolt_py.dwarf.plan import plan_debug_information
from bolt_py.elf.address_map import AddressMap
from bolt_py.elf.binary import Binary, parse_binary
from bolt_py.elf.stripping import stripped_size
from bolt_py.emit.file_plan import BYTES_PER_NAME
from bolt_py.emit.linker import Placement, link, place_fragments, write_clones
from bolt_py.emit.mapping import make_map
from bolt_py.emit.output import Output
from bolt_py.ir.fixups import Space
from bolt_py.lift.selection import Selection
from bolt_py.optimizer import budget
from bolt_py.optimizer.arrangement import choose_patches, list_fragments, order_functions
from bolt_py.optimizer.functions import Outcome
from bolt_py.optimizer.setting import Setting
from bolt_py.safety.pointers import Slots, find_redirectable
from bolt_py.workers import Workers

BYTES_PER_FRAGMENT, BYTES_PER_PIECE, BYTES_PER_SITE = 44, 1.15, 6  # Alignment and FDE; map; LSDA.
MARGIN = 1.3  # So much more is taken out than seems needed, since another attempt is slow.


@dataclass(frozen=True)
class Optimized:
    binary: Binary
    outcomes: list[Outcome]
    placement: Placement
    growth: int  # Of the stripped file.
    warnings: list[str]
    debug_files: dict[Path, bytes]


@dataclass(frozen=True)
class _Draft:
    output: Output
    address_map: AddressMap
    code: bytearray


def build_optimized(
    setting: Setting,
    selection: Selection,
    outcomes: list[Outcome],
    room: tuple[int, int],
    path: Path,
    workers: Workers,
) -> Optimized:
    program, allotment, options = setting.permits.program, setting.allotment, setting.policy.options
    slots = find_redirectable(setting.permits)
    costs = {each.index: _cost(setting, each) for each in outcomes if not each.pin}
    excess = set(budget.find_excess(allotment, costs, sum(costs.values()) - allotment.room))
    ordered = order_functions(
        program, [o for o in outcomes if not o.pin and o.index not in excess], options
    )
    while True:
        outcomes = [
            Outcome(o.index, setting.pin_uncopied(o.index)) if o.index in excess else o
            for o in outcomes
        ]
        ordered = [outcome for outcome in ordered if outcome.index not in excess]
        draft = _draft(setting, selection, outcomes, ordered, slots, room[0])
        output, placement = draft.output, draft.output.placement
        debug = plan_debug_information(
            program, placement, draft.address_map, path, options, workers
        )
        data = output.finish(draft.code, room[1], debug_sections=debug.sections)
        growth = stripped_size(parse_binary(path, data)) - allotment.size
        over = int(MARGIN * (growth - allotment.limit))
        excess = set(
            budget.find_excess(allotment, {o.index: costs[o.index] for o in ordered}, over)
        )
        if not excess:
            break
    if growth > allotment.limit and allotment.is_strict:
        raise budget.refuse_bound(program, allotment, growth)
    data, files = debug.finish(program, placement, data)
    return Optimized(
        parse_binary(path, data),
        outcomes,
        placement,
        growth,
        output.warnings + debug.warnings,
        files,
    )


def _draft(
    setting: Setting,
    selection: Selection,
    outcomes: list[Outcome],
    ordered: list[Outcome],
    slots: Slots,
    start: int,
) -> _Draft:
    program = setting.permits.program
    placement = place_fragments(list_fragments(program, ordered, slots), start)
    patches = choose_patches(setting, selection, placement, outcomes, slots)
    with_tables = {index for outcome in ordered for index in outcome.with_tables}
    address_map = make_map(program, placement, patches, with_tables)
    sections = {".bolt.map": address_map.pack()}
    if clones := write_clones(placement):
        sections[".bolt.tables"] = clones
    output = Output.start(program, placement, patches, sections, 2)
    spaces = {Space.CLONES: output.read_only.sections[1].address} if clones else {}
    return _Draft(output, address_map, link(program, placement, distinct(slots.target), spaces))


def _cost(setting: Setting, outcome: Outcome) -> int:
    """An estimate of what the copy adds to the file."""
    start = setting.permits.program.regions.all[outcome.index].start
    name = BYTES_PER_NAME * bool(between(setting.permits.exports, start, start + 1))
    total = len(outcome.words) // 5 + 10
    for fragment in outcome.fragments:
        total += sum(len(f.program) + BYTES_PER_SITE * len(f.sites or ()) for f in fragment.frames)
        total += len(fragment.code) + sum(fragment.clones[::3]) + BYTES_PER_FRAGMENT + name
        total += int(BYTES_PER_PIECE * len(fragment.pieces) / 4) + name * len(fragment.inlined)
    return total
