"""What the profiled run would execute in a body, read from the representation."""

from collections import Counter, defaultdict

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, ints
from bolt_py.ir.body import Body, CallGuard, CaseTest, Copy, Dispatch, Enter, GotCall, Instance
from bolt_py.results import BlockGraph


def count_before(body: Body) -> Counter[str]:
    """In the old code that it stands for. `instructions` leaves out direct jumps."""
    shares: dict[int, float] = defaultdict(float)
    for instance in body.instances:
        shares[instance.function.index] += instance.share
    total: Counter[str] = Counter()
    for index, instance in {each.function.index: each for each in body.instances}.items():
        total.update({name: round(shares[index] * n) for name, n in _count_old(instance).items()})
    return total


def _count_old(instance: Instance) -> dict[str, int]:
    blocks, counts = instance.function.blocks, instance.counts
    instructions = conditional = taken = unconditional = indirect = 0
    for block, count in zip(blocks, counts.blocks):
        if count:
            is_jump = block.exit in (x86.JCC, x86.JMP)
            instructions += count * (block.end_index - block.first_index - is_jump)
    for (number, address), count in counts.edges.items():
        block = blocks[number]
        if block.exit == x86.JCC:
            conditional += count
            taken += count * (address != block.end)
        elif block.exit == x86.JMP:
            unconditional += count
        elif block.exit != x86.PLAIN:
            indirect += count
    return {
        "instructions": instructions,
        "conditional": conditional,
        "taken_conditional": taken,
        "unconditional": unconditional,
        "indirect": indirect,
        "calls": sum(count for _, _, count in counts.calls),
    }


def count_after(body: Body, before: Counter[str]) -> Counter[str]:
    taken = jumps = guards = inlined = added = indirect = 0.0
    for node in body.hot:
        taken += node.taken.count if node.taken else 0
        jumps += node.onward.count if node.needs_jump and node.onward else 0
        for step in node.steps:
            if type(step) is Copy:
                continue
            if type(step) is Enter and node.onward:
                inlined += node.onward.count
                added += node.onward.count * (1 + (step.register is not None))
            elif type(step) is CallGuard or type(step) is Dispatch:
                guards += node.count
                taken += step.otherwise.count
            elif type(step) is CaseTest:
                guards += node.count
                indirect -= sum(e.count for e in node.edges if e.address != step.site)
            elif type(step) is GotCall and step.is_tail:
                indirect += node.count
    return Counter(
        instructions=before["instructions"] + round(added + guards),
        conditional=before["conditional"] + round(guards),
        taken_conditional=round(taken),
        unconditional=round(jumps),
        indirect=max(0, before["indirect"] + round(indirect)),
        calls=max(0, before["calls"] - round(inlined)),
    )


def list_calls(body: Body, offsets: list[int]) -> list[tuple[int, int, int]]:
    """The offset, the target and the count of each call or jump that leaves the hot fragment."""
    found, placed = [], dict[tuple[int, int], int]()
    for node, offset in zip(body.hot, offsets):
        placed.setdefault((node.context, node.number), offset)
        found += [(offset, e.address, round(e.count)) for e in node.edges if not e.node and e.count]
    inlined = {(each.caller, each.site, each.function.start) for each in body.instances[1:]}
    for context, (function, counts, share, *_) in enumerate(body.instances):
        numbers, positions = function.block_numbers if counts.calls else [], function.positions
        for site, target, count in counts.calls:
            if (context, site, target) not in inlined and (
                key := (context, numbers[positions[site]])
            ) in placed:
                found.append((placed[key], target, round(share * count)))
    return found


def list_executed(body: Body, offsets: list[int], size: int) -> Ints:
    """Flat rows of old address, new offset, size and count."""
    rows: list[int] = []
    for node, offset, end in zip(body.hot, offsets, [*offsets[1:], size]):
        if node.count >= 1 and end > offset:
            rows += (node.address, offset, min(end - offset, node.size + 2), round(node.count))
    return ints(rows)


def describe_graph(body: Body) -> BlockGraph:
    function, counts, blocks = body.function, body.counts, body.function.blocks
    hot, cold = (
        tuple(node.number for node in nodes if node.label) for nodes in (body.hot, body.cold)
    )
    return BlockGraph(
        blocks=tuple((b.start, b.end - b.start, n) for b, n in zip(blocks, counts.blocks)),
        edges=tuple(
            (source, target, counts.edges.get((source, blocks[target].start), 0))
            for source, target in sorted(function.graph().edges)
        ),
        hot_order=hot,
        cold_order=cold,
    )
