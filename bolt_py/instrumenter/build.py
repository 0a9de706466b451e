"""From instrumented functions to a whole instrumented file."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bolt_py.arrays import Ints, align_up, ints
from bolt_py.elf import constants as c
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.emit.linker import Placement, find_locks, link, place_fragments
from bolt_py.emit.mapping import make_map
from bolt_py.emit.output import Output
from bolt_py.emit.patches import Patches, patch_entries
from bolt_py.errors import UnsupportedError
from bolt_py.instrumenter import runtime
from bolt_py.instrumenter.functions import Batch, find_fork_targets, instrument_batch
from bolt_py.ir.fixups import Space
from bolt_py.lift.program import Program
from bolt_py.lift.selection import Selection
from bolt_py.options import InstrumentOptions
from bolt_py.profile.addresses import names_of
from bolt_py.profile.formats.counter_file import Shape, pack_description
from bolt_py.safety.permits import Permits
from bolt_py.workers import Workers


@dataclass(frozen=True)
class Instrumented:
    functions: Batch  # All of them.
    graphs: list[bytes]


def instrument_functions(permits: Permits, selection: Selection, workers: Workers) -> Instrumented:
    program, whole, graphs, wanted = permits.program, Batch(), [], []
    for index, parent in enumerate(program.parents.tolist()):
        if index == parent and not program.regions.all[index].is_stub:
            if pin := selection.pin_of(index):
                whole.pins[index] = pin
            else:
                wanted.append(index)
    work = partial(instrument_batch, permits, find_fork_targets(program))
    for batch in workers.map("Instrumenting", work, wanted, [*map(program.size_of, wanted)]):
        for fragment in batch.fragments:
            fragment.first_counter += 8 * whole.counters
        whole.fragments += batch.fragments
        whole.entry_sites |= batch.entry_sites
        whole.counters += batch.counters
        whole.indirect_calls += batch.indirect_calls
        whole.pins |= batch.pins
        whole.with_tables += batch.with_tables
        graphs.append(batch.graphs)
    if not any(whole.entry_sites.values()):
        largest = max(whole.pins, key=program.size_of, default=-1)
        reason = whole.pins.get(largest, "no entry has room for a jump")
        raise UnsupportedError(f"{program.binary.path}: no function can be instrumented: {reason}")
    return Instrumented(whole, graphs)


def build_instrumented(
    program: Program, work: Instrumented, options: InstrumentOptions, room: tuple[int, int]
) -> tuple[bytes, list[str]]:
    """The file and any warnings. The runtime is assembled twice: for its shape, then for real."""
    functions, start = work.functions, room[0]
    slots = runtime.call_slots(len(functions.indirect_calls) // 2)
    strings = runtime.make_strings(options, bytes(32))
    draft = runtime.assemble_runtime(options, strings, Shape(0, 0, slots), runtime.Places())
    placement = place_fragments([runtime.runtime_fragment(draft), *functions.fragments], start)
    returns = _return_addresses(placement, functions.indirect_calls)
    description, shape = pack_description(
        program.binary, names_of(program), returns, work.graphs, functions.counters, slots
    )
    strings, locks = runtime.make_strings(options, description), find_locks(placement)
    patches = Patches.join([patch_entries(program.binary, placement, functions.entry_sites)])
    sections = {
        ".bolt.description": description,
        ".bolt.map": make_map(program, placement, patches, functions.with_tables).pack(),
        ".bolt.strings": runtime.pack_strings(strings),
        ".bolt.locks": locks.astype("<u4").tobytes(),
    }
    output = Output.start(program, placement, patches, sections, 3)
    writable = SegmentBuilder(c.PF_R | c.PF_W, align_up(output.read_only.end, c.PAGE_SIZE))
    writable.reserve(".bolt.counters", runtime.STATE_SIZE + shape.bank_size)

    spaces = {Space.RUNTIME: start, Space.COUNTERS: writable.address + runtime.STATE_SIZE}
    code = link(program, placement, ints([]), spaces)
    offsets = {section.name: section.address - start for section in output.read_only.sections}
    places = runtime.Places(
        code_size=placement.end - start,
        description=offsets[".bolt.description"],
        strings=offsets[".bolt.strings"],
        locks=offsets[".bolt.locks"],
        lock_count=len(locks),
        state=writable.address - start,
    )
    final = runtime.runtime_fragment(runtime.assemble_runtime(options, strings, shape, places))
    assert final.locks == placement.fragments[0].locks
    code[: len(final.code)] = final.code
    return output.finish(code, room[1], writable), output.warnings


def _return_addresses(placement: Placement, calls: list[int]) -> Ints:
    """For each indirect call, where it returns to in the new code, and its old address."""
    rows = ints(calls).reshape(-1, 2)
    addresses, sizes = rows[np.argsort(rows[:, 0])].T
    index, copies = placement.copies_within(np.ascontiguousarray(addresses))
    return np.column_stack([copies + sizes[index] - placement.start, addresses[index]])
