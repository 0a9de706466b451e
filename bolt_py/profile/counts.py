"""A profile's records, sorted by function and laid on each function's blocks."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Bytes, Ints, joined, windows
from bolt_py.elf.binary import Binary
from bolt_py.ir.body import Counts
from bolt_py.ir.function import Function
from bolt_py.ir.reasons import Doubt, Reason
from bolt_py.lift.program import Program
from bolt_py.profile.addresses import AddressProfile
from bolt_py.profile.model import EXTERNAL

CALL_EXTENSION, JUMP_EXTENSION = 2, 4  # Of the opcode 0xff.
MAX_MISMATCHING_SHARE = 0.1  # Hardware records a few impossible branches.


@dataclass(frozen=True)
class Records:
    """Rows of from, to and count that leave or enter each function. Samples have no to."""

    rows: Ints
    spans: dict[int, tuple[int, int]]  # By the function's first region.
    weights: dict[int, int]  # Each count belongs to one function: its source's, if it has one.
    traffic: dict[int, int]  # Counts that enter it too: a leaf may have no others.
    jump_targets: dict[int, list[int]]  # Where each function's indirect jumps are known to go.
    calls: Ints  # The rows whose source looks like a call, once each.
    are_samples: bool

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
    totals = np.zeros(len(program.parents) + 1, np.int64)
    np.add.at(totals, np.where(sources >= 0, sources, targets), rows[:, 2])
    weights = dict(zip(spans, totals[list(spans)].tolist()))
    entering = crossing & (sources >= 0)
    np.add.at(totals, targets[entering], rows[entering, 2])
    traffic = dict(zip(spans, totals[list(spans)].tolist()))
    jump_targets = defaultdict(list)
    inner = np.flatnonzero(~crossing & (sources >= 0))
    inner = inner[_may_be_indirect(program.binary, rows[inner, 0], JUMP_EXTENSION)]
    for owner, target in zip(sources[inner].tolist(), rows[inner, 1].tolist()):
        jump_targets[owner].append(target)
    calls = rows[(sources >= 0) & (not profile.is_sampled)]
    calls = calls[
        _may_be_call(program.binary, calls[:, 0]) & ((calls[:, 1] - calls[:, 0]) // 8 != 0)
    ]
    return Records(listed[order], spans, weights, traffic, jump_targets, calls, profile.is_sampled)


def _heads(binary: Binary, addresses: Ints) -> Bytes:
    offsets = np.clip(binary.offsets_of(addresses), 0, len(binary.data) - 4)
    return windows(binary.data, "<u4")[offsets].view(np.uint8).reshape(-1, 4)


def _may_be_indirect(binary: Binary, addresses: Ints, extension: int) -> Bools:
    head = _heads(binary, addresses)
    matches = ((head[:, :3] == 0xFF) & (head[:, 1:] >> 3 & 7 == extension)).any(axis=1)
    return np.asarray(matches & np.isin(head[:, 0], (0xFF, 0x3E, 0xF2, *range(0x40, 0x50))))


def _may_be_call(binary: Binary, addresses: Ints) -> Bools:
    head = _heads(binary, addresses)
    is_direct = (head[:, 0] == 0xE8) | ((head[:, 0] == 0x67) & (head[:, 1] == 0xE8))
    return np.asarray(is_direct | _may_be_indirect(binary, addresses, CALL_EXTENSION))


def count_branches(program: Program, function: Function, records: list[list[int]]) -> Counts:
    """Raises Doubt if too many of the records are impossible."""
    blocks, positions, block_at = function.blocks, function.positions, function.block_at
    kinds, numbers = function.kinds, function.block_numbers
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
            skips_lock = function.opcodes[row] & 0xF0 == 0x70
            mismatching += count * (target != EXTERNAL and not skips_lock)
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
        raise Doubt(Reason.STALE)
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
        own = kinds[block.first_index : block.end_index]
        has_call = x86.CALL in own or x86.INDIRECT_CALL in own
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
