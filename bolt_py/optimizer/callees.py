"""Finding the hot calls, and what it would take to inline each of their callees."""

from collections import Counter, defaultdict
from functools import partial

import networkx as nx
import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, find
from bolt_py.ir.body import Counts
from bolt_py.ir.function import Function
from bolt_py.lift.program import Program
from bolt_py.lift.selection import Selection
from bolt_py.optimizer.call_graph import (
    GUARD_BYTES,
    SITE_BYTES,
    Call,
    Callee,
    InliningPlan,
    gain_of,
    plan_inlining,
)
from bolt_py.optimizer.counted import lift_counted
from bolt_py.optimizer.passes import inline_hot_calls
from bolt_py.optimizer.passes.promote_cases import choose_cases
from bolt_py.optimizer.policy import Policy
from bolt_py.profile.counts import Records
from bolt_py.safety import inlining
from bolt_py.safety.permits import Permits
from bolt_py.workers import Workers

MIN_TARGET_SHARE = 0.6  # Of an indirect call's counts, for a guard to pay.
RARE_SHARE = 1 / 500  # Of a callee's entries: blocks below it stay out of the caller.
MAX_ESCAPE_SHARE = 0.01  # Runs that leave inlined code end in a return that is mispredicted.
EXPLAINED = 0.75  # Of a block's runs: the edges of branch stacks add up only roughly.
HOT_SHARE = 0.9  # Of all counts. The records that hold so many are the hot ones.
LARGE_HOT_RECORDS, MAX_RAISE = 50_000, 36  # With fewer, the least gain rises in proportion.
MIN_BYTES_PER_EDGE = 7
MAX_CALLEE_BYTES = 20_000  # Larger functions are not even lifted.


def choose_inlining(
    permits: Permits, records: Records, selection: Selection, policy: Policy, workers: Workers
) -> InliningPlan:
    program = permits.program
    if not policy.inlines or permits.has_shadow_stack:
        return InliningPlan()
    calls, total = _find_calls(program, records.calls)
    least_gain = inline_hot_calls.MIN_GAIN * _raise_for_small_code(records) * total
    hot: dict[int, list[Call]] = defaultdict(list)
    for caller, call in calls:
        if call.calls >= least_gain * (SITE_BYTES + GUARD_BYTES * call.is_guarded) and not (
            selection.pin_of(caller) or selection.pin_of(call.callee)
        ):
            hot[caller].append(call)
    most: dict[int, int] = defaultdict(int)  # Of one site's calls, by callee.
    for call in (call for own in hot.values() for call in own):
        most[call.callee] = max(most[call.callee], call.calls)
    wanted = [
        index
        for index in sorted(most)
        if _may_pay(program, records, index, most[index], least_gain)
    ]
    work = partial(_describe_batch, permits, records, policy, least_gain, most)
    found = workers.map("Weighing calls", work, wanted, [*map(program.size_of, wanted)])
    return plan_inlining(hot, {index: each for batch in found for index, each in batch}, least_gain)


def _raise_for_small_code(records: Records) -> float:
    """A byte costs more where there are few hot ones: it may crowd a cache that held them all."""
    counts = np.cumsum(np.sort(records.rows[:, 2])[::-1])
    hot = 1 + int(np.searchsorted(counts, HOT_SHARE * counts[-1])) if len(counts) else 1
    return min(max(1, LARGE_HOT_RECORDS / hot), MAX_RAISE)


def _may_pay(program: Program, records: Records, index: int, calls: int, least_gain: float) -> bool:
    """Judged from its records alone, since lifting is slow. It errs towards yes."""
    rows = records.rows[slice(*records.spans[index])]
    entries = max(1, int(rows[rows[:, 1] == program.regions.all[index].start, 2].sum()))
    is_own = np.abs(rows[:, 1] - rows[:, 0]) < program.size_of(index)
    size = MIN_BYTES_PER_EDGE * int((rows[is_own, 2] >= RARE_SHARE * entries).sum())
    is_small = program.size_of(index) <= MAX_CALLEE_BYTES
    return is_small and gain_of(calls, calls / entries, size) >= least_gain


def _find_calls(program: Program, calls: Ints) -> tuple[list[tuple[int, Call]], int]:
    """Each call with its caller, and the number of all calls. An indirect one has one target."""
    sites, targets, counts = calls.T
    offsets = program.binary.offsets_of(sites, 4)
    byte = np.frombuffer(program.binary.data, np.uint8)
    is_direct = (byte[offsets] == 0xE8) | ((byte[offsets] == 0x67) & (byte[offsets + 1] == 0xE8))
    _, site_numbers = np.unique(sites, return_inverse=True)
    callees, callers = find(program.regions.starts, targets), program.owners_of(sites)
    usual = counts >= MIN_TARGET_SHARE * np.bincount(site_numbers, counts)[site_numbers]
    rows = np.flatnonzero(
        usual & (callees >= 0) & (callers >= 0) & (program.parents[callees] == callees)
    )
    columns = (column[rows].tolist() for column in (callers, sites, callees, counts, ~is_direct))
    return [(caller, Call(*row)) for caller, *row in zip(*columns)], int(counts.sum())


def _describe_batch(
    permits: Permits,
    records: Records,
    policy: Policy,
    least_gain: float,
    most: dict[int, int],
    batch: list[int],
) -> list[tuple[int, Callee]]:
    found = []
    for index, (function, counts) in lift_counted(permits, records, batch)[0].items():
        if not counts.entries or not inlining.may_be_inlined(permits, function):
            continue
        blocks, escapes = _choose_blocks(permits, function, counts, policy)
        size = sum(function.blocks[n].end - function.blocks[n].start for n in blocks)
        if least_gain and escapes > MAX_ESCAPE_SHARE * counts.entries:
            continue
        if gain_of(most[index], most[index] / counts.entries, size) >= least_gain:
            needs_register = not policy.has_low_addresses
            register = inlining.find_free_register(permits, function) if needs_register else None
            must_spill = needs_register and register is None
            found.append((index, Callee(blocks, size, counts.entries, register, must_spill)))
    return found


def _choose_blocks(
    permits: Permits, function: Function, counts: Counts, policy: Policy
) -> tuple[list[int], int]:
    """The blocks to inline, and how many runs leave them other than by a return."""
    blocks, end = function.blocks, function.parts[0].end
    least = max(1, RARE_SHARE * counts.entries)
    chosen = {0} | {
        n
        for n, count in enumerate(counts.blocks)
        if count >= least and function.start < blocks[n].start < end
    }
    graph: nx.DiGraph[int] = nx.DiGraph()  # A table or the unwinder leads out of the inlined code.
    graph.add_node(0)
    for number in chosen:
        if blocks[number].exit == x86.INDIRECT_JMP:
            cases = choose_cases(permits, function, counts, policy, number, is_inlined=True)
            addresses = [case.label for case in cases]
        else:
            addresses = function.destinations(blocks[number])
        targets = map(function.block_at.get, addresses)
        graph.add_edges_from((number, target) for target in targets if target in chosen)
    chosen = {0} | nx.descendants(graph, 0)
    return sorted(chosen), _count_escapes(function, counts, graph.subgraph(chosen))


def _count_escapes(function: Function, counts: Counts, inlined: "nx.DiGraph[int]") -> int:
    """Where the profile does not say how a block is left, its runs count as lost.

    LLVM's has no edge for an indirect tail call, and none at all in some functions.
    """
    known, staying = Counter[int](), Counter[int]()
    for (number, address), count in counts.edges.items():
        known[number] += count
        staying[number] += count * inlined.has_edge(number, function.block_at.get(address, -1))
    escapes = 0
    for number in inlined:
        block, runs = function.blocks[number], counts.blocks[number]
        targets = map(function.block_at.get, function.destinations(block))
        if block.exit == x86.INDIRECT_JMP or any(target not in inlined for target in targets):
            is_explained = block.exit != x86.INDIRECT_JMP and known[number] >= EXPLAINED * runs
            escapes += (known[number] if is_explained else runs) - staying[number]
    return escapes
