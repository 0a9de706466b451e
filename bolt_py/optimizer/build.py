"""From moved functions to a whole optimized file."""

import hashlib
from dataclasses import dataclass

import numpy as np

from bolt_py.arrays import Ints, ints
from bolt_py.elf.address_map import PADDING, AddressMap
from bolt_py.emit.linker import Placement, link, place_fragments
from bolt_py.emit.output import Output
from bolt_py.emit.patches import choose_redirected
from bolt_py.lift.program import Program
from bolt_py.optimizer.assembly import find_redirectable, order_fragments, plan_patches
from bolt_py.optimizer.functions import Outcome
from bolt_py.options import OptimizeOptions
from bolt_py.workers import Workers

DEBUG_INFO = (".debug_info", ".zdebug_info")


@dataclass(frozen=True)
class Optimized:
    data: bytes
    placement: Placement
    warnings: list[str]


def build_optimized(
    program: Program,
    outcomes: list[Outcome],
    options: OptimizeOptions,
    sampled: bool,
    room: tuple[int, int],
    workers: Workers,
) -> Optimized:
    moved = [outcome for outcome in outcomes if not outcome.reason]
    redirectable = find_redirectable(program, moved)
    placement = place_fragments(order_fragments(program, moved, options, redirectable), room[0])
    redirected = choose_redirected(program, placement, ints(sorted(redirectable)))
    patches = plan_patches(program, placement, outcomes, redirected, sampled)
    address_map = _make_map(program, placement, patches.rows(program.binary))
    output = Output.start(program, placement, patches, {".bolt.map": address_map.pack()}, 2)
    debug_sections, warnings = _debug_sections(program, placement, address_map, options, workers)
    code = link(program, placement, redirected, {})
    data = output.finish(code, room[1], debug_sections=debug_sections)
    return Optimized(data, placement, output.warnings + warnings)


def _make_map(program: Program, placement: Placement, patches: Ints) -> AddressMap:
    pieces = placement.pieces[:, :3].copy()
    pads = np.flatnonzero(pieces[:, 0] == PADDING)
    pieces[pads, 2] = pieces[pads - 1, 2] + pieces[pads - 1, 1]  # This packs best.
    old = b"".join(program.binary.read(at, 5) for at in patches[patches[:, 0] == 0, 1].tolist())
    digest, zeros = hashlib.sha256(program.binary.data).digest(), np.zeros_like
    columns = pieces, patches, zeros(pieces[:, 0]), zeros(patches[:, 0])
    code = np.array(
        [(s.offset, s.address, s.file_size) for s in program.binary.loads if s.flags & 1]
    )
    return AddressMap(
        digest,
        placement.start,
        *columns,
        overwritten=old,
        input_build_id=program.binary.build_id,
        input_code=code,
    )


def _debug_sections(
    program: Program,
    placement: Placement,
    address_map: AddressMap,
    options: OptimizeOptions,
    workers: Workers,
) -> tuple[dict[str, bytes], list[str]]:
    if not any(map(program.binary.section, DEBUG_INFO)):
        return {}, []
    if not options.update_debug_sections:
        return {}, ["moved code has no source lines; -update-debug-sections adds them"]
    from bolt_py.dwarf.update import update_debug_sections

    ends = placement.addresses + ints([len(fragment.code) for fragment in placement.fragments])
    entries = program.regions.starts[ints([fragment.function for fragment in placement.fragments])]
    fragments = np.column_stack([placement.addresses, ends, entries])
    return update_debug_sections(program.binary, address_map, fragments, workers)
