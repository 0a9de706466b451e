"""Order a function's blocks by the Ext-TSP score.

Newell and Pupyrev, "Improved Basic Block Reordering" (arXiv 1809.04676), score a layout edge by
edge: a fall-through earns its whole count, and a jump earns a tenth of it, fading to nothing with
distance. The search grows chains of blocks. It always merges the two chains that gain most, and
may cut one of them in two to make room for the other.

Take the edges A->C (60), A->B (40) and B->C (40). The heaviest makes the chain AC. Appending B
would add two short jumps, worth about 8. Cutting the chain gives ABC, which trades a fall-through
of 60 for two of 40, and wins.

The paper rescores every neighbour of a chain, at every cut, after every merge. This search does
far less for nearly the same score:

- Edges become fall-throughs greedily, heaviest first, without scoring. A later cut can undo that.
- A pair of chains waits in the heap under an estimate, and is scored when it reaches the top.
- Only cuts that make a new fall-through are tried, and only if a rough score says they may win.
- Negligible edges stay out of the search. They join whichever ends are free afterwards.
"""

from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush
from operator import itemgetter

CONDITIONAL_FALL_THROUGH_WEIGHT = 1.0
UNCONDITIONAL_FALL_THROUGH_WEIGHT = 1.05  # It also saves an instruction.
JUMP_WEIGHT = 0.1
FORWARD_REACH = 1024  # Bytes at which a jump's score has faded to nothing.
BACKWARD_REACH = 640

MAX_CHAIN_BLOCKS = 512  # Bounds the cost of one merge, so that time is linear in the blocks.
MAX_DENSITY_RATIO = 100  # Keeps lukewarm code out of a hot loop's cache lines.
NEGLIGIBLE_SHARE = 1e-4  # The lightest edges, up to this share of all counts, are not searched.
MAX_FAN = 4  # An edge is searched if it is among this many heaviest at one of its two ends.
JUMP_ALLOWANCE = 1.5  # The most that a cut's jumps are taken to gain, in jumps between the chains.
STALE_TOLERANCE = 0.8  # A merge goes ahead if it gains this share of the next estimate.
_EPSILON = 1e-9  # Scores that differ by less than this share are tied.

# Source, target, score as a fall-through, score as a jump over no distance.
_Edge = tuple[int, int, float, float]


def score(
    order: Sequence[int], sizes: Sequence[int], edges: Sequence[tuple[int, int, int]]
) -> float:
    """The Ext-TSP score of laying out all blocks in `order`. An empty block counts as one byte."""
    return _score(order, [size or 1 for size in sizes], _weigh_edges(len(sizes), edges))


def order_blocks(
    sizes: Sequence[int],
    counts: Sequence[int],
    edges: Sequence[tuple[int, int, int]],
    *,
    keep_first: bool = True,
) -> list[int]:
    """Return the blocks in their new order, which is the old one unless another scores higher.

    An edge is (source, target, count). It is conditional if `edges` gives its source another
    target, even with a count of zero. With `keep_first`, block 0 stays first.
    """
    original = list(range(len(sizes)))
    if len(sizes) <= (2 if keep_first else 1):
        return original
    sizes = [size or 1 for size in sizes]
    weighed = [edge for edge in _weigh_edges(len(sizes), edges) if edge[0] != edge[1]]
    if all(edge[1] == edge[0] + 1 for edge in weighed):
        return original
    # Heaviest first. Among equals, the fall-throughs of the original order come first.
    weighed.sort(key=lambda edge: edge[1] != edge[0] + 1)
    weighed.sort(key=itemgetter(2), reverse=True)

    pinned = 0 if keep_first else -1
    searched = _select_edges(len(sizes), weighed)
    layout = _Layout(sizes, counts, _link_greedily(len(sizes), searched, pinned), pinned)
    layout.merge_by_gain(searched)
    order = layout.concatenate(weighed)
    is_better = _score(order, sizes, weighed) > _score(original, sizes, weighed) * (1 + _EPSILON)
    return order if is_better else original


def _weigh_edges(num_blocks: int, edges: Iterable[tuple[int, int, int]]) -> list[_Edge]:
    """Add up duplicate edges, and drop those that never ran."""
    totals: dict[tuple[int, int], int] = {}
    num_successors = [0] * num_blocks
    for source, target, count in edges:
        key = source, target
        if key in totals:
            totals[key] += count
        else:
            totals[key] = count
            num_successors[source] += 1
    weights = UNCONDITIONAL_FALL_THROUGH_WEIGHT, CONDITIONAL_FALL_THROUGH_WEIGHT
    return [
        (source, target, count * weights[num_successors[source] > 1], count * JUMP_WEIGHT)
        for (source, target), count in totals.items()
        if count > 0
    ]


def _score(order: Iterable[int], sizes: Sequence[int], edges: Iterable[_Edge]) -> float:
    start = [0] * len(sizes)
    address = 0
    for block in order:
        start[block] = address
        address += sizes[block]
    total = 0.0
    for source, target, fall, jump in edges:
        distance = start[target] - start[source] - sizes[source]
        total += _score_edge(distance, fall, jump) if distance else fall
    return total


def _score_edge(distance: int, fall: float, jump: float) -> float:
    """Score an edge whose target starts `distance` bytes after the end of its source."""
    if distance > 0:
        return jump - jump * distance / FORWARD_REACH if distance < FORWARD_REACH else 0.0
    if distance < 0:
        return jump + jump * distance / BACKWARD_REACH if distance > -BACKWARD_REACH else 0.0
    return fall


def _select_edges(num_blocks: int, edges: list[_Edge]) -> list[_Edge]:
    """Keep the edges that are worth a search. `edges` and the result are heaviest first."""
    allowance = NEGLIGIBLE_SHARE * sum([edge[2] for edge in edges])
    kept = len(edges)
    while (allowance := allowance - edges[kept - 1][2]) > 0:
        kept -= 1
    if kept <= MAX_FAN * num_blocks // 2:
        return edges[:kept]
    num_out, num_in = [0] * num_blocks, [0] * num_blocks
    selected = []
    for edge in edges[:kept]:
        num_out[edge[0]] += 1
        num_in[edge[1]] += 1
        if num_out[edge[0]] <= MAX_FAN or num_in[edge[1]] <= MAX_FAN:
            selected.append(edge)
    return selected


def _link_greedily(num_blocks: int, edges: list[_Edge], pinned: int) -> list[list[int]]:
    """Form the first chains: each edge in turn becomes a fall-through if its ends are free."""
    paths = _Paths(num_blocks)
    is_out_free, is_in_free = [True] * num_blocks, [True] * num_blocks
    for source, target, _, _ in edges:
        if is_out_free[source] and is_in_free[target] and target != pinned:
            # An edge that closes a loop cannot be linked, but it keeps lighter edges off the
            # loop's ends, so that the search can still rotate the loop.
            is_out_free[source] = is_in_free[target] = False
            paths.link(source, target)
    return [
        path[first : first + MAX_CHAIN_BLOCKS]
        for path in paths.collect()
        for first in range(0, len(path), MAX_CHAIN_BLOCKS)
    ]


class _Paths:
    """Disjoint paths over the numbers below `size`, joined end to end in constant time."""

    __slots__ = ("following", "is_head", "other_end")

    def __init__(self, size: int) -> None:
        self.following = [-1] * size
        self.is_head = [True] * size
        self.other_end = list(range(size))

    def link(self, tail: int, head: int) -> None:
        """Put `head` after `tail`, unless either is taken or that would close a cycle."""
        other_end = self.other_end
        if self.following[tail] < 0 and self.is_head[head] and other_end[tail] != head:
            self.following[tail] = head
            self.is_head[head] = False
            first, last = other_end[tail], other_end[head]
            other_end[first], other_end[last] = last, first

    def collect(self) -> list[list[int]]:
        following = self.following
        paths = []
        for member, is_head in enumerate(self.is_head):
            if is_head:
                path = [member]
                while (member := following[member]) >= 0:
                    path.append(member)
                paths.append(path)
        return paths


class _Chain:
    """Blocks that stay together. They span the addresses from `low` to `high`."""

    __slots__ = ("blocks", "count", "edges", "high", "low", "pairs")

    def __init__(self, blocks: list[int], size: int, count: int) -> None:
        self.blocks = blocks
        self.low = 0
        self.high = size
        self.count = count
        self.edges: list[_Edge] = []  # Those with both ends in this chain.
        self.pairs: dict[_Chain, _Pair] = {}


class _Pair:
    """The edges between two chains. Only the heap entry that holds `ticket` is current."""

    __slots__ = ("edges", "ticket", "weight")

    def __init__(self, edge: _Edge, ticket: int) -> None:
        self.edges = [edge]
        self.weight = edge[2]
        self.ticket = ticket


# The ways to merge chain Y with chain X, which is cut into X1 and X2. Either part may be empty.
_X1_Y_X2, _X2_X1_Y, _Y_X2_X1 = range(3)

# The gain, X, Y, the number of blocks in X1, and the way.
_Merge = tuple[float, _Chain, _Chain, int, int]


class _Layout:
    """The chains of one function. Each chain has addresses of its own."""

    __slots__ = ("chain_of", "chains", "end", "falls", "pinned", "sizes", "start")

    def __init__(
        self, sizes: Sequence[int], counts: Sequence[int], paths: list[list[int]], pinned: int
    ) -> None:
        self.sizes = sizes
        self.pinned = pinned
        self.start = start = [0] * len(sizes)
        self.end = end = [0] * len(sizes)
        self.falls: dict[tuple[int, int], float] = {}
        self.chains = [_Chain(path, 0, 0) for path in paths]
        self.chain_of = chain_of = self.chains[:1] * len(sizes)
        for chain in self.chains:
            address = count = 0
            for block in chain.blocks:
                chain_of[block] = chain
                start[block] = address
                end[block] = address = address + sizes[block]
                count += counts[block]
            chain.high, chain.count = address, count

    def merge_by_gain(self, edges: list[_Edge]) -> None:
        """Merge chains, the best gain first, until no merge gains anything."""
        chain_of = self.chain_of
        pairs: list[_Pair] = []
        for edge in edges:
            one, other = chain_of[edge[0]], chain_of[edge[1]]
            if one is other:
                one.edges.append(edge)
            elif pair := one.pairs.get(other):
                pair.edges.append(edge)
                pair.weight += edge[2]
            else:
                pair = one.pairs[other] = other.pairs[one] = _Pair(edge, len(pairs))
                pairs.append(pair)
        if not pairs:
            return
        self.falls = {edge[:2]: edge[2] for edge in edges}
        heap = [(-pair.weight, pair.ticket, pair) for pair in pairs]
        heapify(heap)
        last_ticket = len(heap)
        while heap:
            _, ticket, pair = heappop(heap)
            if ticket != pair.ticket or not (merge := self._find_merge(pair)):
                continue
            if heap and merge[0] < -heap[0][0] * STALE_TOLERANCE:
                heappush(heap, (-merge[0], ticket, pair))
                continue
            for grown in self._apply(merge):
                grown.ticket = last_ticket = last_ticket + 1
                heappush(heap, (-grown.weight, last_ticket, grown))
        for chain in self.chains:
            chain.pairs.clear()  # Frees the chains without the cycle collector.

    def _find_merge(self, pair: _Pair) -> _Merge | None:
        """The best way to merge a pair of chains, if any gains something."""
        start, end, chain_of, pinned = self.start, self.end, self.chain_of, self.pinned
        edges = pair.edges
        one, other = chain_of[edges[0][0]], chain_of[edges[0][1]]
        if len(one.blocks) + len(other.blocks) > MAX_CHAIN_BLOCKS or _is_density_gap(one, other):
            return None
        if other.blocks[0] < one.blocks[0]:
            one, other = other, one

        # How far `other` moves to come after `one`, or before it.
        after, before = one.high - other.low, one.low - other.high
        gain_after = gain_before = all_jumps = 0.0
        cuts = []
        for source, target, fall, jump in edges:
            distance = start[target] - end[source]
            all_jumps += jump
            if chain_of[source] is one:
                gain_after += _score_edge(distance + after, fall, jump)
                gain_before += _score_edge(distance + before, fall, jump)
                leaving, entered = one, other
            else:
                gain_after += _score_edge(distance - after, fall, jump)
                gain_before += _score_edge(distance - before, fall, jump)
                leaving, entered = other, one
            if start[target] == entered.low:
                if end[source] != leaving.high and target != pinned:
                    cuts.append((leaving, entered, leaving.blocks.index(source) + 1, _X2_X1_Y))
            elif end[source] == leaving.high:
                cuts.append((entered, leaving, entered.blocks.index(target), _Y_X2_X1))

        best: _Merge | None = None
        to_beat = margin = all_jumps * _EPSILON
        if gain_after > to_beat and other.blocks[0] != pinned:
            best, to_beat = (gain_after, one, other, len(one.blocks), _X1_Y_X2), gain_after + margin
        if gain_before > to_beat and one.blocks[0] != pinned:
            best, to_beat = (gain_before, one, other, 0, _X1_Y_X2), gain_before + margin

        fall_of = self.falls.get
        for x, y, cut, rotation in cuts:
            x_head, y_head = x.blocks[0], y.blocks[0]
            last, first = x.blocks[cut - 1], x.blocks[cut]
            lost = fall_of((last, first), 0.0)
            into_y, out_of_y = fall_of((last, y_head), 0.0), fall_of((y.blocks[-1], first), 0.0)
            ways = [] if y_head == pinned else [(_X1_Y_X2, into_y + out_of_y)]
            if x_head != pinned:
                closing = fall_of((x.blocks[-1], x_head), 0.0)
                ways.append((rotation, closing + (into_y if rotation == _X2_X1_Y else out_of_y)))
            for way, won in ways:
                # Skip the exact score if the fall-throughs lose more than jumps could make up.
                if (won - lost) * (1 - JUMP_WEIGHT) + all_jumps * JUMP_ALLOWANCE > to_beat:
                    gain = self._score_cut(x, y, cut, way, edges)
                    if gain > to_beat:
                        best, to_beat = (gain, x, y, cut, way), gain + margin
        return best

    def _score_cut(self, x: _Chain, y: _Chain, cut: int, way: int, between: list[_Edge]) -> float:
        """The exact gain of a merge that cuts `x`."""
        start, end, chain_of = self.start, self.end, self.chain_of
        at = start[x.blocks[cut]]
        # X1 stays where it is, and the other two parts move.
        if way == _X1_Y_X2:
            move_x2, move_y = y.high - y.low, at - y.low
        else:
            move_x2 = x.low - x.high
            move_y = at - y.low if way == _X2_X1_Y else at + move_x2 - y.high
        gain = 0.0
        for source, target, fall, jump in between:
            if chain_of[source] is y:
                change = (move_x2 if start[target] >= at else 0) - move_y
            else:
                change = move_y - (move_x2 if start[source] >= at else 0)
            gain += _score_edge(start[target] - end[source] + change, fall, jump)
        for source, target, fall, jump in x.edges:
            if (start[source] < at) is not (start[target] < at):
                distance = start[target] - end[source]
                moved = distance + move_x2 if distance >= 0 else distance - move_x2
                gain += _score_edge(moved, fall, jump) - _score_edge(distance, fall, jump)
        return gain

    def _apply(self, merge: _Merge) -> list[_Pair]:
        """Merge two chains, and return the pairs whose gain may have grown."""
        _, x, y, cut, way = merge
        start, end, chain_of, sizes = self.start, self.end, self.chain_of, self.sizes
        x1, x2 = x.blocks[:cut], x.blocks[cut:]
        if way == _X1_Y_X2:
            blocks = x1 + y.blocks + x2
        else:
            blocks = x2 + x1 + y.blocks if way == _X2_X1_Y else y.blocks + x2 + x1

        kept, absorbed = (x, y) if len(x.blocks) >= len(y.blocks) else (y, x)
        size = absorbed.high - absorbed.low
        if x1 and x2:
            moved, address = blocks, kept.low
            kept.high += size
        elif blocks[0] == kept.blocks[0]:
            moved, address = absorbed.blocks, kept.high
            kept.high += size
        else:
            kept.low -= size
            moved, address = absorbed.blocks, kept.low
        for block in moved:
            chain_of[block] = kept
            start[block] = address
            end[block] = address = address + sizes[block]
        kept.blocks, absorbed.blocks = blocks, []
        kept.count += absorbed.count

        joined = kept.pairs.pop(absorbed)
        del absorbed.pairs[kept]
        kept.edges += absorbed.edges
        kept.edges += joined.edges
        grown = []
        for neighbour, pair in absorbed.pairs.items():
            del neighbour.pairs[absorbed]
            if existing := kept.pairs.get(neighbour):
                existing.edges += pair.edges
                existing.weight += pair.weight
                pair.ticket = -1
                grown.append(existing)
            else:
                kept.pairs[neighbour] = neighbour.pairs[kept] = pair
        return grown

    def concatenate(self, edges: list[_Edge]) -> list[int]:
        """Join the ends that edges still can, then put the densest chains first."""
        chains = [chain for chain in self.chains if chain.blocks]
        if len(chains) == 1:
            return chains[0].blocks
        heads = {chain.blocks[0]: index for index, chain in enumerate(chains)}
        tails = {chain.blocks[-1]: index for index, chain in enumerate(chains)}
        heads.pop(self.pinned, None)
        paths = _Paths(len(chains))
        ends = [edge[:2] for edge in edges if edge[0] in tails and edge[1] in heads]
        # Where no edge has a say, neighbours in the original order stay together.
        ends += [(tail, tail + 1) for tail in tails if tail + 1 in heads]
        for source, target in ends:
            tail, head = tails[source], heads[target]
            if not _is_density_gap(chains[tail], chains[head]):
                paths.link(tail, head)

        ranked = []
        for path in paths.collect():
            blocks: list[int] = []
            count = size = 0
            for index in path:
                chain = chains[index]
                blocks += chain.blocks
                count += chain.count
                size += chain.high - chain.low
            ranked.append((blocks[0] != self.pinned, -count / size, blocks))
        return [block for _, _, blocks in sorted(ranked) for block in blocks]


def _is_density_gap(one: _Chain, other: _Chain) -> bool:
    """Whether one chain runs far more often per byte than the other."""
    left, right = one.count * (other.high - other.low), other.count * (one.high - one.low)
    return left > right * MAX_DENSITY_RATIO or right > left * MAX_DENSITY_RATIO
