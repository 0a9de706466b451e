"""The work on each function that is to move. It needs only its callees, so workers share it."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from bolt_py.arrays import Ints, ints
from bolt_py.elf import address_map as maps
from bolt_py.emit.bodies import write_body
from bolt_py.emit.fragment import Fragment
from bolt_py.ir.body import Body, Instance, make_nodes
from bolt_py.ir.reasons import Pin
from bolt_py.lift.selection import Selection, select_functions
from bolt_py.optimizer import tally
from bolt_py.optimizer.counted import lift_counted
from bolt_py.optimizer.pass_list import PASSES
from bolt_py.optimizer.setting import Setting
from bolt_py.profile.counts import Records
from bolt_py.results import BlockGraph
from bolt_py.safety.entries import find_entry_site
from bolt_py.safety.permits import Permits
from bolt_py.safety.tables import find_editable
from bolt_py.workers import Workers


@dataclass
class Outcome:
    """What the rest of the work needs of a body, in a form that is cheap to pickle."""

    index: int  # Of the function's first region.
    pin: Pin | None = None  # Why it stays; the fields below are then empty.
    fragments: list[Fragment] = field(default_factory=list)  # The hot one, then any cold one.
    entry_site: int = 0
    with_tables: list[int] = field(default_factory=list)  # It, and those that are inlined in it.
    words: Ints = field(default_factory=lambda: ints([]))  # Flat rows, as `patch_words` takes them.
    calls: list[tuple[int, int, int]] = field(default_factory=list)  # Offset, target, count.
    executed: Ints = field(default_factory=lambda: ints([]))  # As `list_executed` gives it.
    entries: int = 0
    forward_taken: list[bool] = field(default_factory=list)  # As in Counts.
    before: Counter[str] = field(default_factory=Counter)
    after: Counter[str] = field(default_factory=Counter)
    graph: BlockGraph | None = None


@dataclass(frozen=True)
class _Job:
    setting: Setting
    records: Records
    described: set[int]

    def run(self, batch: list[int]) -> list[Outcome]:
        needed = set(batch).union(*map(self.setting.inlining.needed_by, batch))
        functions, pins = lift_counted(self.setting.permits, self.records, sorted(needed))
        setting = replace(self.setting, functions=functions)
        return [
            Outcome(i, pins[i]) if i in pins else self._emit(plan_body(i, setting)) for i in batch
        ]

    def _emit(self, body: Body) -> Outcome:
        permits, function = self.setting.permits, body.function
        fragments, offsets = write_body(
            permits.program.binary, body, self.setting.policy.has_low_addresses
        )
        return Outcome(
            function.index,
            fragments=fragments,
            entry_site=body.entry_site,
            with_tables=[each.function.index for each in body.instances if each.function.tables],
            words=_editable_words(permits, body),
            calls=tally.list_calls(body, offsets),
            executed=tally.list_executed(body, offsets, len(fragments[0].code)),
            entries=round(body.counts.entries * body.instances[0].share),
            forward_taken=body.counts.forward_taken,
            before=(before := tally.count_before(body)),
            after=tally.count_after(body, before),
            graph=tally.describe_graph(body) if function.index in self.described else None,
        )


def plan_body(index: int, setting: Setting) -> Body:
    """It starts as the blocks that ran, in their old order."""
    function, counts = setting.functions[index]
    instance = Instance(function, counts, setting.inlining.shares.get(index, 1.0))
    least = 0 if index in setting.allotment.whole else setting.allotment.least_count
    ran = [
        n
        for n, count in enumerate(counts.blocks)
        if not n or (count and count * instance.share >= least)
    ]
    body = Body(
        [instance], make_nodes(instance, 0, ran), find_entry_site(setting.permits, function)
    )
    for change in PASSES:
        change(body, setting)
    return body


def optimize_functions(
    setting: Setting, records: Records, selection: Selection, workers: Workers
) -> list[Outcome]:
    program, chosen = setting.permits.program, set(setting.allotment.order)
    described = select_functions(program, setting.policy.options.describe_functions)[0]
    outcomes, wanted = {}, []
    for index in records.spans:
        if index in chosen:
            wanted.append(index)
        else:
            pin = selection.pin_of(index) or program.regions.all[index].pin
            outcomes[index] = Outcome(index, pin or setting.pin_uncopied(index))
    job = _Job(setting, records, described)
    for batch in workers.map("Optimizing", job.run, wanted, [*map(program.size_of, wanted)]):
        outcomes.update((outcome.index, outcome) for outcome in batch)
    return [outcomes[index] for index in sorted(outcomes)]


def _editable_words(permits: Permits, body: Body) -> Ints:
    function, program, rows = body.function, permits.program, list[int]()
    copied = {node.number for node in body.nodes if node.label} if function.tables else set()
    labels = {function.blocks[number].start for number in copied - {0}}
    for table in function.tables:
        if copied.isdisjoint(function.block_numbers[row] for row in table.jumps):
            continue
        length, evidence = find_editable(permits, function, table)
        if table.entry_size == 4:
            first = program.binary.offset_of(table.address) or 0
            kind, offsets = maps.TABLE_ENTRY, list(range(first, first + 4 * length, 4))
        else:
            first = int(np.searchsorted(program.words_by_place.place, table.address))
            kind = maps.POINTER
            offsets = program.words_by_place.offset[first : first + length].tolist()
        for offset, target in zip(offsets, table.targets):
            if target in labels and offset >= 0:
                rows += (kind, offset, target, evidence, table.address)
    return ints(rows)
