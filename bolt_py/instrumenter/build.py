"""From instrumented functions to a whole instrumented file."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bolt_py.arrays import Ints, align_up, ints
from bolt_py.elf import constants as c
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.emit.fragment import COUNTER, RUNTIME
from bolt_py.emit.linker import Placement, Translation, find_locks, link, place_fragments
from bolt_py.emit.output import Output
from bolt_py.emit.patches import Patches, patch_entries
from bolt_py.errors import UnsupportedError
from bolt_py.instrumenter import runtime
from bolt_py.instrumenter.functions import Batch, find_fork_targets, instrument_batch
from bolt_py.lift.program import Program
from bolt_py.lift.selection import SKIPPED, select_functions
from bolt_py.options import InstrumentOptions
from bolt_py.profile.addresses import names_of
from bolt_py.profile.formats.counter_file import Shape, pack_description
from bolt_py.workers import Workers


@dataclass(frozen=True)
class Instrumented:
    functions: Batch  # All of them.
    graphs: list[bytes]


def instrument_functions(
    program: Program, options: InstrumentOptions, workers: Workers
) -> Instrumented:
    skipped = select_functions(program, options.skip_functions)
    whole, graphs = Batch(doubts=dict.fromkeys(skipped, SKIPPED)), []
    wanted = [
        index
        for index, parent in enumerate(program.parents.tolist())
        if index == parent and index not in skipped and not program.regions.all[index].is_stub
    ]
    work = partial(instrument_batch, program, find_fork_targets(program))
    for batch in workers.map("Instrumenting", work, wanted, [*map(program.size_of, wanted)]):
        for fragment in batch.fragments:
            fragment.first_counter += 8 * whole.counters
        whole.fragments += batch.fragments
        whole.patch_sites |= batch.patch_sites
        whole.counters += batch.counters
        whole.indirect_calls += batch.indirect_calls
        whole.doubts |= batch.doubts
        graphs.append(batch.graphs)
    if not any(whole.patch_sites.values()):
        reason = next(iter(whole.doubts.values()), "no entry has room for a jump")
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
    sections = {
        ".bolt.description": description,
        ".bolt.strings": runtime.pack_strings(strings),
        ".bolt.locks": locks.astype("<u4").tobytes(),
    }
    patches = Patches.join([patch_entries(program, placement, functions.patch_sites)])
    output = Output.start(program, placement, patches, sections, 3)
    writable = SegmentBuilder(c.PF_R | c.PF_W, align_up(output.read_only.end, c.PAGE_SIZE))
    writable.reserve(".bolt.counters", runtime.STATE_SIZE + shape.bank_size)

    spaces = {RUNTIME: start, COUNTER: writable.address + runtime.STATE_SIZE}
    code = link(program, placement, Translation(ints([]), ints([])), spaces)
    first, second, third, *_ = (section.address - start for section in output.read_only.sections)
    places = runtime.Places(
        placement.end - start, first, second, third, len(locks), writable.address - start
    )
    final = runtime.runtime_fragment(runtime.assemble_runtime(options, strings, shape, places))
    assert final.fixups == placement.fragments[0].fixups
    code[: len(final.code)] = final.code
    return output.finish(code, room[1], writable), output.warnings


def _return_addresses(placement: Placement, calls: list[int]) -> Ints:
    """For each indirect call, where it returns to in the new code, and its old address."""
    rows = ints(calls).reshape(-1, 2)
    addresses, sizes = rows[np.argsort(rows[:, 0])].T
    index, copies = placement.copies_within(np.ascontiguousarray(addresses))
    return np.column_stack([copies + sizes[index] - placement.start, addresses[index]])
