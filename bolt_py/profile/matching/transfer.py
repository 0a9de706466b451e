"""The branch records of an old profile, written anew for the new build.

An unchanged function keeps its records. A changed one gets those of an inferred flow, and so does
a function that has no profile, but that these records call.
"""

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, distinct, find, joined
from bolt_py.profile.matching.code import Build, read_code
from bolt_py.profile.matching.evidence import Witness
from bolt_py.profile.matching.graph import Graph
from bolt_py.profile.matching.pairing import Pairing
from bolt_py.profile.matching.tables import NONE, look_up, total
from bolt_py.profile.model import EXTERNAL, no_rows, sum_rows
from bolt_py.workers import Workers

GUESSED_DEPTH = 4  # How far calls are followed into functions without a profile.
GUESSED_SHARE = 3e-8  # Of all counts: a function that is called less often gets no guess.


def move_branches(pairing: Pairing, branches: Ints, workers: Workers) -> Ints:
    build, witness = pairing.new_build, Witness(pairing, branches)
    runs, edges = witness.of_matched().infer(pairing.changed)
    indirect = _move_indirect_calls(pairing, branches, runs)
    rows = [_move_unchanged(pairing, branches), indirect]
    rows += [_describe(pairing.new, runs, edges, indirect), _entries(pairing, runs, edges)]
    known, calls = distinct(pairing.changed, pairing.unchanged), _count_calls(build, rows)
    for _ in range(GUESSED_DEPTH):
        calls[known] = 0
        wanted = np.flatnonzero(calls > GUESSED_SHARE * int(branches[:, 2].sum()))
        graph = Graph(read_code(build, wanted, workers), pairing.new_ids)
        rows.append(_describe(graph, *witness.of_called(graph, calls).infer(wanted), no_rows(4)))
        known, calls = distinct(known, wanted), calls + _count_calls(build, rows[-1:])
    return _settle_entries(pairing, np.concatenate(rows), known)


def _move_unchanged(pairing: Pairing, branches: Ints) -> Ints:
    """What leaves unchanged functions; and what enters them from others, as if from outside."""
    leaves, enters = (pairing.is_unchanged(branches[:, column]) for column in (0, 1))
    rows, leaves = branches[leaves | enters], leaves[leaves | enters]
    sources = np.where(leaves, pairing.move(rows[:, 0]), EXTERNAL)
    direct = pairing.direct_targets(rows[:, 0], rows[:, 1])
    targets = np.where(leaves & (direct >= 0), direct, pairing.move_targets(rows[:, 1]))
    moved = np.column_stack([sources, targets, rows[:, 2:]])
    return np.asarray(moved[(sources >= 0) | (targets >= 0)])


def _move_indirect_calls(pairing: Pairing, branches: Ints, runs: Ints) -> Ints:
    """In matched blocks, the first such call stands for the first, and so on."""
    old, new = pairing.old, pairing.new
    olds, news = (g.code.steps.address[g.code.steps.kind == x86.INDIRECT_CALL] for g in (old, new))
    rows = branches[find(olds, branches[:, 0]) >= 0]
    rows = rows[find(pairing.old_build.regions.starts, rows[:, 1]) >= 0]
    block = old.locate(rows[:, 0])
    partner = look_up(pairing.block_partners, block)
    rank = find(olds, rows[:, 0]) - np.searchsorted(olds, old.blocks.start[block])
    index = np.searchsorted(news, look_up(new.blocks.start, partner)) + rank
    sites = look_up(news, np.where(index < len(news), index, NONE))
    fits = (partner >= 0) & (new.locate(sites) == partner) & (look_up(runs, partner) > 0)
    return np.column_stack([sites[fits], pairing.move_targets(rows[fits, 1]), rows[fits, 2:]])


def _describe(graph: Graph, runs: Ints, edges: Ints, indirect_calls: Ints) -> Ints:
    """A flow as records: its edges, its jumps to other functions, and its calls."""
    blocks, steps = graph.blocks, graph.code.steps
    leaving = runs - total(edges[:, 0], edges[:, 2], graph.size)
    leaves = ((blocks.exit == x86.JCC) | (blocks.exit == x86.JMP)) & (graph.taken < 0)
    calls = np.flatnonzero((steps.kind == x86.CALL) | (steps.kind == x86.INDIRECT_CALL))
    sites = steps.address[calls]
    told = total(find(sites, indirect_calls[:, 0]), indirect_calls[:, 2], len(sites))
    callees = np.where(steps.kind[calls] == x86.CALL, steps.target[calls], EXTERNAL)
    sources = joined([blocks.last[edges[:, 0]], blocks.last[leaves], sites])
    targets = joined([blocks.start[edges[:, 1]], blocks.target[leaves], callees])
    counts = joined([edges[:, 2], leaving[leaves], runs[graph.locate(sites)] - told])
    return _records(sources, targets, counts)


def _entries(pairing: Pairing, runs: Ints, edges: Ints) -> Ints:
    """How often a flow enters each function, as if from outside."""
    starts = pairing.new.blocks.start
    entered = runs - total(edges[:, 1], edges[:, 2], len(starts))
    is_entry = find(pairing.new_build.regions.starts, starts) >= 0
    return _records(np.full_like(starts, EXTERNAL), starts, entered * is_entry)


def _records(sources: Ints, targets: Ints, counts: Ints) -> Ints:
    return np.asarray(np.column_stack([sources, targets, counts, 0 * counts])[counts > 0])


def _count_calls(build: Build, tables: list[Ints]) -> Ints:
    """For each region, how often others call or jump to its start."""
    rows, regions = np.concatenate(tables), build.regions
    rows = rows[(regions.locate(rows[:, 0]) != regions.locate(rows[:, 1])) & (rows[:, 0] >= 0)]
    return total(build.resolve(rows[:, 1])[0], rows[:, 2], len(regions.all))


def _settle_entries(pairing: Pairing, rows: Ints, known: Ints) -> Ints:
    """Of the entries from outside, keep as many as the new callers leave unexplained."""
    regions = pairing.new_build.regions
    callers, callees = regions.locate(rows[:, 0]), regions.locate(rows[:, 1])
    entered = find(regions.starts, rows[:, 1])
    is_outside = (rows[:, 0] < 0) & (entered >= 0)
    is_kept = (find(pairing.unchanged, callers) >= 0) & (find(pairing.unchanged, callees) >= 0)
    is_new_call = ~is_outside & ~is_kept & (callers != callees)
    rest = total(entered, rows[:, 2] * (1 * is_outside - is_new_call), len(regions.all))
    # A count for its entry alone would have a function split after one block.
    rows[(callees >= 0) & (find(known, callees) < 0) & (rows[:, 0] >= 0), 1] = EXTERNAL
    outside = _records(np.full_like(rest, EXTERNAL), regions.starts, rest)
    return sum_rows([rows[~is_outside], outside], 2)
