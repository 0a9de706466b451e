"""A profile's records, sorted by function and laid on each function's blocks."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from bolt_py.arrays import Ints, joined
from bolt_py.lift.function import Doubt, Function
from bolt_py.lift.program import Program
from bolt_py.profile.addresses import AddressProfile
from bolt_py.profile.model import EXTERNAL
from bolt_py.x86 import decode as x86

STALE = "its profile does not fit its code"
MAX_MISMATCHING_SHARE = 0.1  # Hardware records a few impossible branches.


@dataclass
class Counts:
    blocks: list[int]
    edges: dict[tuple[int, int], int] = field(default_factory=dict)  # By block and destination.
    calls: list[tuple[int, int, int]] = field(default_factory=list)  # Site, target, count.
    entries: int = 0


@dataclass(frozen=True)
class Records:
    """Rows of from, to, count for each function: those that leave or enter it. Samples have no to."""

    rows: Ints
    spans: dict[int, tuple[int, int]]  # By the function's first region.
    weights: dict[int, int]  # Each count belongs to one function: its source's, if it has one.

    def of(self, owner: int) -> list[list[int]]:
        rows: list[list[int]] = self.rows[slice(*self.spans[owner])].tolist()
        return rows


def group_records(program: Program, profile: AddressProfile) -> Records:
    rows = profile.branches[:, :3]
    if profile.is_sampled:
        addresses, counts = profile.samples.T
        rows = np.column_stack([addresses, np.full_like(addresses, EXTERNAL), counts])
    rows = rows[rows[:, 2] > 0]
    sources, targets = program.owners_of(rows[:, 0]), program.owners_of(rows[:, 1])
    crossing = sources != targets
    owners, listed = joined([sources, targets[crossing]]), np.concatenate([rows, rows[crossing]])
    order = np.argsort(owners, kind="stable")
    keys, firsts = np.unique(owners[order], return_index=True)
    spans = dict(zip(keys.tolist(), zip(firsts.tolist(), [*firsts[1:].tolist(), len(order)])))
    spans.pop(-1, None)
    weights = dict.fromkeys(spans, 0)
    for owner, count in zip(np.where(sources >= 0, sources, targets).tolist(), rows[:, 2].tolist()):
        if owner >= 0:
            weights[owner] += count
    return Records(listed[order], spans, weights)


def seen_jump_targets(program: Program, records: Records, owner: int) -> list[int]:
    """Where the function's indirect jumps are known to have gone."""
    rows, data = records.rows[slice(*records.spans[owner])], program.binary.data
    offsets = np.clip(program.binary.offsets_of(rows[:, 0]), 0, len(data) - 4)
    head = np.frombuffer(data, np.uint8)[offsets[:, None] + np.arange(4)]
    is_jump = ((head[:, :3] == 0xFF) & (head[:, 1:] & 0x38 == 0x20)).any(axis=1)
    targets: list[int] = rows[
        is_jump & (head[:, 0] & 0xF0 != 0x70) & (head[:, 0] != 0x0F), 1
    ].tolist()
    return targets


def count_branches(program: Program, function: Function, records: list[list[int]]) -> Counts:
    """Raises Doubt if too many of the records are impossible."""
    blocks, positions, block_at = function.blocks, function.positions, function.block_at
    kinds, numbers = function.kinds, function.block_numbers()
    counts = Counts([0] * len(blocks), defaultdict(int))
    passes: dict[int, int] = defaultdict(int)  # By instruction: how often it is known to have run.
    inflow, mismatching = [0] * len(blocks), 0
    for source, target, count in records:
        row = positions.get(source)
        if row is None:
            if function.contains(source) or target not in positions:
                mismatching += count
            elif target == function.start:
                counts.entries += count
                inflow[0] += count
            else:  # A return, a landing, or a side entrance.
                number = numbers[positions[target]]
                counts.blocks[number] = max(counts.blocks[number], count)
            continue
        kind, block, direct = kinds[row], blocks[numbers[row]], function.targets[row]
        following = function.addresses[row + 1] if row + 1 < block.end_index else block.end
        is_call = kind in (x86.CALL, x86.INDIRECT_CALL)
        if kind in (x86.CALL, x86.JCC, x86.JMP) and target != following:
            if target not in (direct, EXTERNAL) and not _leads_to(program, target, direct):
                mismatching += count
                continue
            target = direct
        elif kind <= x86.NOP and target != following:
            mismatching += count * (target != EXTERNAL)
            continue
        if is_call and target != following:
            counts.calls.append((source, target, count))
            passes[row] += count
            if target == function.start:
                counts.entries += count
                inflow[0] += count
        elif source == block.last and kind != x86.RET:
            counts.edges[numbers[row], target] += count
        else:
            counts.blocks[numbers[row]] = max(counts.blocks[numbers[row]], count)
    if mismatching > MAX_MISMATCHING_SHARE * sum(record[2] for record in records):
        raise Doubt(STALE)
    outflow = [0] * len(blocks)
    for (number, target), count in counts.edges.items():
        outflow[number] += count
        if target in block_at:
            inflow[block_at[target]] += count
    for row, count in passes.items():
        counts.blocks[numbers[row]] = max(counts.blocks[numbers[row]], count)
    _complete(function, counts, inflow, outflow)
    return counts


def _leads_to(program: Program, recorded: int, direct: int) -> bool:
    """LLVM names a jump into a function's middle by its entry, and a stub by what it calls."""
    region = program.regions.at(direct)
    return region is not None and (region.is_stub or recorded == region.start)


def _complete(function: Function, counts: Counts, inflow: list[int], outflow: list[int]) -> None:
    """Settle each block's count, and add the fall-throughs that the profile's maker left out."""
    blocks, edges, kinds = function.blocks, counts.edges, function.kinds
    for number, block in enumerate(blocks):
        count = counts.blocks[number] = max(counts.blocks[number], inflow[number], outflow[number])
        if count == outflow[number] or (number, block.end) in edges:
            continue
        following = function.block_at.get(block.end)
        has_call = any(
            kind in (x86.CALL, x86.INDIRECT_CALL)
            for kind in kinds[block.first_index : block.end_index]
        )
        if block.exit == x86.JMP and not outflow[number] and not has_call:
            edges[number, block.target] = count
        elif block.falls_through and following is not None:
            missing = count - outflow[number]
            if has_call or block.exit == x86.JCC:  # Only as much as the next block is known to run.
                known = max(outflow[following], counts.blocks[following])
                missing = min(missing, known - inflow[following])
            if missing > 0:
                edges[number, block.end] = missing
                inflow[following] += missing
    counts.edges = dict(edges)
