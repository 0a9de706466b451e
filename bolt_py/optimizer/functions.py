"""The work on each profiled function. It needs no other function's graph, so workers share it."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, ints
from bolt_py.emit.fragment import Fragment
from bolt_py.emit.patches import entry_patch_site
from bolt_py.lift.cfg import lift_functions
from bolt_py.lift.function import Doubt, Function, Slot
from bolt_py.lift.program import Program
from bolt_py.lift.selection import SKIPPED, select_functions
from bolt_py.optimizer.blocks import Arrangement, arrange_blocks
from bolt_py.optimizer.budget import NEGLIGIBLE, find_excess, rank_functions
from bolt_py.optimizer.rewrite import Rewriter, tally_original
from bolt_py.options import OptimizeOptions
from bolt_py.profile.counts import Counts, Records
from bolt_py.profile.inference.samples import count_function
from bolt_py.results import BlockGraph
from bolt_py.workers import Workers

HOT_SHARE = 1e-5  # Of all counts: from here on a block may grow for speed.
SAMPLED_HOT_SHARE = 2e-3  # The same for counts that are inferred, and scaled, from samples.
UNCHANGED = ("instructions", "conditional", "indirect", "calls")


@dataclass
class Outcome:
    index: int  # Of the function's first region.
    reason: str = ""  # Why it stays; the fields below are then empty.
    fragments: list[Fragment] = field(default_factory=list)  # The hot one, then any cold one.
    patch_site: int = 0
    is_self_contained: bool = False  # Nothing suggests arithmetic on its address.
    slots: list[Slot] = field(default_factory=list)
    calls: list[tuple[int, int, int]] = field(default_factory=list)  # Site, target, count.
    executed: Ints = field(default_factory=lambda: ints([]))  # Flat rows of address, size, count.
    heat: int = 0  # Bytes executed.
    entries: int = 0
    forward_taken: list[bool] = field(default_factory=list)  # As in Counts.
    before: Counter[str] = field(default_factory=Counter)
    after: Counter[str] = field(default_factory=Counter)
    graph: BlockGraph | None = None


@dataclass(frozen=True)
class _Job:
    program: Program
    records: Records
    options: OptimizeOptions
    sampled: bool
    hot_enough: int
    whole: set[int]
    described: set[int]

    def run(self, batch: list[int]) -> list[Outcome]:
        program, outcomes = self.program, []
        for index, function in lift_functions(program, batch, self.records.jump_targets):
            try:
                if isinstance(function, Doubt):
                    raise function
                outcomes.append(self._optimize(function))
            except Doubt as doubt:
                outcomes.append(Outcome(index, str(doubt)))
        return outcomes

    def _optimize(self, function: Function) -> Outcome:
        program, records = self.program, self.records.of(function.index)
        counts = count_function(program, function, records, self.sampled)
        patch_site = entry_patch_site(program, function)
        is_whole = function.index in self.whole
        plan = arrange_blocks(function, counts, self.options, self.sampled, is_whole, patch_site)
        outcome = Outcome(function.index, before=tally_original(function, counts))
        outcome.after.update({name: outcome.before[name] for name in UNCHANGED})
        for order in filter(None, (plan.hot, plan.cold)):
            fragment = Rewriter(program, function, plan, outcome.after).write(
                order, self.hot_enough
            )
            fragment.is_cold = order is plan.cold
            outcome.fragments.append(fragment)
        outcome.patch_site = patch_site
        outcome.is_self_contained = _is_self_contained(function)
        outcome.slots = _editable_slots(function, counts)
        blocks = function.blocks
        outcome.calls = counts.calls + [
            (blocks[number].last, address, count)
            for (number, address), count in counts.edges.items()
            if address not in function.block_at
        ]
        rows = [(b.start, b.end - b.start, n) for b, n in zip(blocks, counts.blocks) if n]
        outcome.executed = np.array(rows, np.int64).ravel()
        outcome.heat = sum(size * count for _, size, count in rows)
        outcome.entries, outcome.forward_taken = counts.entries, counts.forward_taken
        if function.index in self.described:
            outcome.graph = _describe(function, counts, plan)
        return outcome


def optimize_functions(
    program: Program, records: Records, options: OptimizeOptions, sampled: bool, workers: Workers
) -> list[Outcome]:
    skipped = select_functions(program, options.skip_functions)
    described = select_functions(program, options.describe_functions)
    total = sum(records.weights.values())
    hot_enough = max(1, int(total * (SAMPLED_HOT_SHARE if sampled else HOT_SHARE)))
    ranking = rank_functions(program, records, sampled)
    job = _Job(program, records, options, sampled, hot_enough, ranking.whole, described)
    reasons = dict.fromkeys(ranking.negligible, NEGLIGIBLE)
    reasons |= dict.fromkeys(skipped & records.spans.keys(), SKIPPED)
    outcomes = {index: Outcome(index, reason) for index, reason in reasons.items()}
    wanted = [index for index in records.spans if index not in reasons]
    for batch in workers.map("Optimizing", job.run, wanted, [*map(program.size_of, wanted)]):
        outcomes.update((outcome.index, outcome) for outcome in batch)
    copies = {index: each.fragments for index, each in outcomes.items() if not each.reason}
    for index in [] if sampled else find_excess(program, records, ranking, copies):
        outcomes[index] = Outcome(index, NEGLIGIBLE)
    return [outcomes[index] for index in sorted(outcomes)]


def _editable_slots(function: Function, counts: Counts) -> list[Slot]:
    """A table with no bounds check is known to reach as far as the entries that were used."""
    used = {a for n, a in counts.edges if function.blocks[n].exit == x86.INDIRECT_JMP}
    slots = []
    for table in function.tables:
        first_use: dict[int, int] = {}
        for index, slot in enumerate(table.slots):
            if slot.target in used:
                first_use.setdefault(slot.target, index + 1)
        known = table.slots[: max([table.proven, *first_use.values()])]
        slots += [slot for slot in known if slot.target in function.block_at]
    return slots


def _is_self_contained(function: Function) -> bool:
    """Code that is entered at a distance from its address has blocks that nothing leads to."""
    if any(jump.unresolved for jump in function.jumps.values()):
        return False
    reached = {0, *(target for _, target in function.edges())}
    return all(
        number in reached or block.body_end == block.start or block.start in function.landing_pads
        for number, block in enumerate(function.blocks)
    )


def _describe(function: Function, counts: Counts, plan: Arrangement) -> BlockGraph:
    blocks = function.blocks
    return BlockGraph(
        blocks=tuple((b.start, b.end - b.start, n) for b, n in zip(blocks, counts.blocks)),
        edges=tuple(
            (source, target, counts.edges.get((source, blocks[target].start), 0))
            for source, target in sorted(function.graph().edges)
        ),
        hot_order=tuple(plan.hot),
        cold_order=tuple(plan.cold),
    )
