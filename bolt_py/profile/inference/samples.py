"""Block and edge counts from timer samples.

A block's samples, divided by its length, estimate its count. Minimum-cost flow then makes the
estimates consistent, with the compiler's own layout as the prior: it put the likely successor
next, and what it expects never to run into `.cold` parts.
"""

from collections import Counter
from math import ceil

from bolt_py.arch.x86 import decode as x86
from bolt_py.ir.body import Counts
from bolt_py.ir.function import Block, Function
from bolt_py.ir.reasons import Doubt, Reason
from bolt_py.lift.program import Program
from bolt_py.profile.counts import MAX_MISMATCHING_SHARE, Records, count_branches
from bolt_py.profile.inference.flow import infer_flow

SCALE = 1000  # Counts per sample and instruction.
FORWARD_TAKEN, BACKWARD_TAKEN, INTO_COLD = 0.3, 0.5, 0.01
# An interrupt reports the instruction after the one that was waited for. So a block's first
# instruction gets few samples, and its second gets those of a cold or mispredicted start.
FIRST_EXPOSURE, SECOND_EXPOSURE = 0.2, 2
STALL_DAMPING = 0.3  # A power. Many samples on one instruction mean a slow one, not a hot block.
SURE_EXPOSURE, SURE_HITS = 32, 8
WELL_SAMPLED = 5


def count_function(program: Program, function: Function, all_records: Records) -> Counts:
    """Raises Doubt if the records do not fit the function."""
    records = all_records.of(function.index)
    if all_records.are_samples:
        return infer_counts(function, count_samples(function, records))
    return count_branches(program, function, records)


def count_samples(function: Function, records: list[list[int]]) -> dict[int, int]:
    """The samples of each instruction, by index. Raises Doubt if too many lie inside one."""
    samples: Counter[int] = Counter()
    for address, _, count in records:
        samples[function.positions.get(address, -1)] += count
    if samples[-1] > MAX_MISMATCHING_SHARE * samples.total():
        raise Doubt(Reason.STALE)
    samples.pop(-1, None)
    return samples


def infer_counts(function: Function, samples: dict[int, int]) -> Counts:
    blocks, block_at = function.blocks, function.block_at
    weights, confidence = _weigh_blocks(function, samples)
    edges, exits, hubs = _list_edges(function)
    pads = sorted(block_at[pad] for pad in function.landing_pads if weights[block_at[pad]])
    block_counts, edge_counts = infer_flow(
        [*weights, *[None] * len(hubs)],
        edges,
        [0, *pads],
        exits,
        confidence=confidence + [0] * len(hubs),
    )
    found = [flow or weight for flow, weight in zip(block_counts, weights)]
    executed = sum(n * (block.end_index - block.first_index) for n, block in zip(found, blocks))
    scale = SCALE * sum(samples.values()) / executed  # Makes functions comparable again.
    counts = Counts([ceil(scale * count) for count in found], entries=ceil(scale * block_counts[0]))
    for (source, target, _), flow in zip(edges, edge_counts):
        if flow and target < len(blocks):
            jump = source if source < len(blocks) else hubs[source - len(blocks)]
            key, count = (jump, blocks[target].start), ceil(scale * flow)
            counts.edges[key] = counts.edges.get(key, 0) + count
            counts.entries = max(0, counts.entries - count * (target == 0))
    numbers = function.block_numbers
    for row in function.calls:
        if function.kinds[row] == x86.CALL and (count := counts.blocks[numbers[row]]):
            counts.calls.append((function.addresses[row], function.targets[row], count))
    for number in exits:
        if blocks[number].exit == x86.JMP and counts.blocks[number]:
            counts.edges[number, blocks[number].target] = counts.blocks[number]
    counts.forward_taken = _judge_forward_branches(function, samples, counts)
    return counts


def _judge_forward_branches(
    function: Function, samples: dict[int, int], counts: Counts
) -> list[bool]:
    hits: Counter[int] = Counter()
    for row, count in samples.items():
        hits[function.block_numbers[row]] += count
    return [
        2 * counts.edges.get((number, block.target), 0) > counts.blocks[number]
        for number, block in enumerate(function.blocks)
        if block.exit == x86.JCC and block.target > block.start and hits[number] >= WELL_SAMPLED
    ]


def _weigh_blocks(function: Function, samples: dict[int, int]) -> tuple[list[float], list[float]]:
    """Each block's estimated count, and how far that can be trusted."""
    lengths = [block.end_index - block.first_index for block in function.blocks]
    exposures = [FIRST_EXPOSURE + (SECOND_EXPOSURE + n - 2 if n > 1 else 0) for n in lengths]
    hits = [0.0] * len(lengths)
    for row, count in samples.items():
        hits[function.block_numbers[row]] += count**STALL_DAMPING
    typical = sum(hits) / sum(exposure for exposure, hit in zip(exposures, hits) if hit)
    weights = [SCALE * hit / exposure for hit, exposure in zip(hits, exposures)]
    # No samples mean much only in a block that would have had several if it were typical.
    confidence = [
        min(1, exposure / SURE_EXPOSURE) * (1 if hit else min(1, typical * exposure / SURE_HITS))
        for hit, exposure in zip(hits, exposures)
    ]
    return weights, confidence


def _list_edges(function: Function) -> tuple[list[tuple[int, int, float]], list[int], list[int]]:
    """The edges with their priors, the exits, and for each hub the first jump that uses it.

    Jumps with the same targets, as in a threaded interpreter, share a hub: a node after the blocks.
    """
    blocks, block_at = function.blocks, function.block_at
    edges, exits = [], []
    jumps: list[int] = []
    hubs: dict[tuple[int, ...], int] = {}
    for number, block in enumerate(blocks):
        destinations, source = function.destinations(block), number
        if not destinations or any(address not in block_at for address in destinations):
            exits.append(number)
        if len(destinations) > 2:
            source = hubs.setdefault(tuple(destinations), len(blocks) + len(hubs))
            edges.append((number, source, 1.0))
            if len(jumps) == len(hubs):
                continue
            jumps.append(number)
        for address, prior in zip(destinations, _priors(function, block, destinations)):
            if address in block_at:
                edges.append((source, block_at[address], prior))
    return edges, exits, jumps


def _priors(function: Function, block: Block, destinations: list[int]) -> list[float]:
    if block.exit != x86.JCC:
        return [1.0] * len(destinations)
    main = function.parts[0]
    taken = BACKWARD_TAKEN if block.target <= block.start else FORWARD_TAKEN
    if main.start <= block.start < main.end and not main.start <= block.target < main.end:
        taken = INTO_COLD
    return [taken, 1 - taken]
