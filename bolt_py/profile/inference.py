"""Block and edge counts from timer samples.

A block's samples, divided by its length, estimate its count. Minimum-cost flow then makes the
estimates consistent, with the compiler's own layout as the prior: it put the likely successor
next, and what it expects never to run into `.cold` parts.
"""

from bolt_py.lift.function import Block, Doubt, Function
from bolt_py.lift.program import Program
from bolt_py.profile.counts import MAX_MISMATCHING_SHARE, STALE, Counts, count_branches
from bolt_py.profile.flow import infer_flow
from bolt_py.x86 import decode as x86

SCALE = 1000  # Counts per sample and instruction.
FORWARD_TAKEN, BACKWARD_TAKEN, INTO_COLD = 0.3, 0.6, 0.01


def count_function(
    program: Program, function: Function, records: list[list[int]], sampled: bool
) -> Counts:
    """Raises Doubt if the records do not fit the function."""
    if sampled:
        return infer_counts(function, count_samples(function, records))
    return count_branches(program, function, records)


def count_samples(function: Function, records: list[list[int]]) -> list[int]:
    """The samples of each block. Raises Doubt if too many lie inside instructions."""
    numbers, samples, mismatching = function.block_numbers, [0] * len(function.blocks), 0
    for address, _, count in records:
        if (row := function.positions.get(address)) is None:
            mismatching += count
        else:
            samples[numbers[row]] += count
    if mismatching > MAX_MISMATCHING_SHARE * (mismatching + sum(samples)):
        raise Doubt(STALE)
    return samples


def infer_counts(function: Function, samples: list[int]) -> Counts:
    blocks, block_at = function.blocks, function.block_at
    lengths = [block.end_index - block.first_index for block in blocks]
    weights = [SCALE * count / length for count, length in zip(samples, lengths)]
    typical = sum(samples) / sum(
        n for n, count in zip(lengths, samples) if count or not any(samples)
    )
    # No samples mean much only in a block that would have had several if it were typical.
    confidence = [1.0 if n else min(1.0, typical * size / 8) for n, size in zip(samples, lengths)]
    edges, exits = [], []
    for number, block in enumerate(blocks):
        destinations = function.destinations(block)
        for address, prior in zip(destinations, _priors(function, block, destinations)):
            if address in block_at:
                edges.append((number, block_at[address], prior))
        if not destinations or any(address not in block_at for address in destinations):
            exits.append(number)
    entries = [0, *sorted(block_at[pad] for pad in function.landing_pads if samples[block_at[pad]])]
    block_counts, edge_counts = infer_flow(weights, edges, entries, exits, confidence=confidence)
    counts = Counts([a or round(b) for a, b in zip(block_counts, weights)])
    counts.entries = block_counts[0]
    for (source, target, _), count in zip(edges, edge_counts):
        if count:
            key = source, blocks[target].start
            counts.edges[key] = counts.edges.get(key, 0) + count
            counts.entries -= count * (target == 0)
    numbers = function.block_numbers
    for row in function.calls:
        if function.kinds[row] == x86.CALL and (count := counts.blocks[numbers[row]]):
            counts.calls.append((function.addresses[row], function.targets[row], count))
    for number in exits:
        if blocks[number].exit == x86.JMP and counts.blocks[number]:
            counts.edges[number, blocks[number].target] = counts.blocks[number]
    return counts


def _priors(function: Function, block: Block, destinations: list[int]) -> list[float]:
    if block.exit != x86.JCC:
        return [1.0] * len(destinations)
    main = function.parts[0]
    taken = BACKWARD_TAKEN if block.target <= block.start else FORWARD_TAKEN
    if main.start <= block.start < main.end and not main.start <= block.target < main.end:
        taken = INTO_COLD
    return [taken, 1 - taken]
