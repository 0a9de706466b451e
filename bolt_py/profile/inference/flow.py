"""Infer consistent block and edge counts from noisy, partial block weights.

After He, Mestre, Pupyrev, Wang and Yu, "Profile Inference Revisited" (POPL 2022). True counts are
a circulation through the CFG and one more node, the outside, which leads from the exits back to
the entries. Moving a block off its measured weight has a price per unit, so the best counts are a
minimum-cost flow.

Say A branches to B and C, which both lead to D. If A and D weigh 100, B weighs 30 and C is
unknown, then C gets 70. If B is unknown too, the two share the 100 as their priors say.

1. Unknown blocks are bypassed, as states are eliminated from a Markov chain: each way through one
   becomes an edge with the product of the priors. Little but the measured blocks is left.
2. Each remaining block and edge starts at the count that its weight or prior suggests. Shortest
   paths carry the surpluses to the shortfalls.
3. The bypasses are undone, which spreads their flow in proportion to the priors.
4. A hot loop that receives no flow gets one unit, from an entry and on to an exit.
"""

import math
from collections import deque
from collections.abc import Sequence
from heapq import heappop, heappush

# The prices for moving a block's count by one, fitted to timer samples: a block with some may well
# have run more often, and one with none seldom has.
RAISE_COST = 2
LOWER_COST = 12
RAISE_ZERO_COST = 11
RAISE_ENTRY_COST = 4
LOWER_ENTRY_COST = 10
BLOCK_COST_SCALE = 100_000  # Puts those prices far above the edges', which only settle ties.
EDGE_COST_SCALE = 2  # An edge's price rises by this much each time its prior halves.

MIN_PRIOR = 1e-9
MIN_EXIT_PRIOR = 0.05  # For an exit whose edges' priors leave nothing over.
MAX_LOOP_PRIOR = 0.999  # Bounds the trip count that priors alone can give a loop.
MAX_BYPASS_EDGES = 12  # A block with more ways through it is left to the solver.
# The exact search may visit this many nodes, in all and per node. The rest is settled greedily.
SEARCH_BUDGET = 20_000
SEARCH_BUDGET_PER_NODE = 40
HUB_MOVES = 64


def infer_flow(
    weights: Sequence[float | None],
    edges: Sequence[tuple[int, int, float]],
    entries: Sequence[int],
    exits: Sequence[int],
    *,
    confidence: Sequence[float] | None = None,
) -> tuple[list[int], list[int]]:
    """Return a count for each block and for each edge.

    A weight is rounded to a whole count, and None means unknown. An edge is (source, target,
    prior); each block's priors are scaled to add up to one. `confidence` scales the price of
    moving each block off its weight, where 1 is usual and 0 makes the block unknown.

    A block's count is the sum of its incoming edges (or more, at an entry) and of its outgoing
    edges (or more, at an exit). So a block that no entry reaches gets zero, and where no exit can
    be reached only loops get counts: list calls that never return among `exits`.
    """
    outside = len(weights)
    arcs = _close_graph(outside, edges, entries, exits)
    measured: dict[int, tuple[int, int, int]] = {}
    entry_set = set(entries)
    for block, weight in enumerate(weights):
        trust = 1.0 if confidence is None else confidence[block]
        if weight is not None and trust > 0:
            measured[block] = _price_block(max(round(weight), 0), trust, block in entry_set)
    if not any(weight for weight, _, _ in measured.values()):
        return [0] * outside, [0] * len(edges)

    outgoing: list[list[int]] = [[] for _ in range(outside + 1)]
    for index, arc in enumerate(arcs):
        outgoing[arc[0]].append(index)
    reachable = _flood(outside, arcs, outgoing, [1] * len(arcs), [False] * (outside + 1))

    graph = _MarkovChain(arcs, outgoing, reachable)
    graph.bypass([block for block in reachable[1:] if block not in measured])
    flow = graph.expand(
        _solve(graph, [node for node in reachable if graph.is_left[node]], measured)
    )
    _reconnect_loops(arcs, outgoing, flow)
    counts = [0] * (outside + 1)
    for arc, amount in zip(arcs, flow):
        counts[arc[0]] += amount
    return counts[:outside], flow[: len(edges)]


_Arc = tuple[int, int, float]


def _close_graph(
    outside: int, edges: Sequence[_Arc], entries: Sequence[int], exits: Sequence[int]
) -> list[_Arc]:
    """The edges, then arcs to and from the outside, with priors that add up to one at each node."""
    arcs = list(edges)
    totals = [0.0] * (outside + 1)
    for source, _, prior in edges:
        totals[source] += prior
    arcs += [(block, outside, max(1 - totals[block], MIN_EXIT_PRIOR)) for block in exits]
    arcs += [(outside, block, 1.0) for block in entries]
    for source, _, prior in arcs[len(edges) :]:
        totals[source] += prior
    return [
        (source, target, prior / totals[source] if prior > MIN_PRIOR else MIN_PRIOR)
        for source, target, prior in arcs
    ]


def _price_block(weight: int, confidence: float, is_entry: bool) -> tuple[int, int, int]:
    """A block's weight, with the prices of lowering and of raising it."""
    if is_entry:
        down, up = LOWER_ENTRY_COST, RAISE_ENTRY_COST
    else:
        down, up = LOWER_COST, RAISE_COST if weight else RAISE_ZERO_COST
    unit = math.ceil(confidence * BLOCK_COST_SCALE)
    return weight, down * unit, up * unit


def _price_edge(prior: float) -> int:
    return 1 + round(-EDGE_COST_SCALE * math.log2(min(prior, 1.0)))


def _flood(
    root: int, arcs: list[_Arc], outgoing: list[list[int]], flow: list[int], seen: list[bool]
) -> list[int]:
    """Mark and return `root` and the unseen nodes that it reaches over arcs with flow."""
    seen[root] = True
    found = [root]
    for node in found:
        for index in outgoing[node]:
            target = arcs[index][1]
            if not seen[target] and flow[index]:
                seen[target] = True
                found.append(target)
    return found


class _MarkovChain:
    """A graph from which nodes can be removed, and a flow on what is left mapped back."""

    def __init__(self, arcs: list[_Arc], outgoing: list[list[int]], nodes: list[int]) -> None:
        self.num_original_arcs = len(arcs)
        self.priors = priors = [arc[2] for arc in arcs]
        self.is_left = [True] * len(outgoing)
        # For each node, the arc to or from each neighbour.
        self.successors: list[dict[int, int]] = [{} for _ in outgoing]
        self.predecessors: list[dict[int, int]] = [{} for _ in outgoing]
        # (arc, parallel arc that it absorbed, that arc's share of the flow)
        self.duplicates: list[tuple[int, int, float]] = []
        # (the node's own loop, its trips per visit, [(bypass, arc in, arc out, share of the flow)])
        self.bypasses: list[tuple[int, float, list[tuple[int, int, int, float]]]] = []
        for node in nodes:
            successors = self.successors[node]
            for index in outgoing[node]:
                target = arcs[index][1]
                first = self.predecessors[target][node] = successors.setdefault(target, index)
                if first != index:
                    priors[first] += priors[index]
                    self.duplicates.append((first, index, priors[index] / priors[first]))

    def bypass(self, nodes: list[int]) -> None:
        """Remove as many of `nodes` as can go without making the graph denser."""
        successors, predecessors, is_left = self.successors, self.predecessors, self.is_left
        # The simplest nodes go first, which thins out their neighbours.
        for limit in (1, 2, 4, MAX_BYPASS_EDGES, MAX_BYPASS_EDGES):
            for node in nodes:
                has_loop = node in successors[node]
                num_in = len(predecessors[node]) - has_loop
                num_out = len(successors[node]) - has_loop
                if num_in * num_out <= limit and num_in * num_out <= num_in + num_out + 1:
                    self._remove(node)
            nodes = [node for node in reversed(nodes) if is_left[node]]

    def _remove(self, node: int) -> None:
        successors, predecessors, priors = self.successors, self.predecessors, self.priors
        self.is_left[node] = False
        loop = successors[node].pop(node, -1)
        repeats = 1.0
        if loop >= 0:
            del predecessors[node][node]
            repeats = 1 / (1 - min(priors[loop], MAX_LOOP_PRIOR))
        ways = []
        for source, arc_in in predecessors[node].items():
            from_source = successors[source]
            del from_source[node]
            for target, arc_out in successors[node].items():
                prior = priors[arc_in] * priors[arc_out] * repeats + MIN_PRIOR
                arc = from_source.get(target)
                if arc is None:
                    arc = from_source[target] = predecessors[target][source] = len(priors)
                    priors.append(prior)
                else:
                    priors[arc] += prior
                ways.append((arc, arc_in, arc_out, prior / priors[arc]))
        for target in successors[node]:
            del predecessors[target][node]
        self.bypasses.append((loop, repeats - 1, ways))

    def expand(self, flow: list[int]) -> list[int]:
        """Turn a flow on the remaining arcs into one on the original arcs."""
        for loop, trips, ways in reversed(self.bypasses):
            visits = 0
            for arc, arc_in, arc_out, share in ways:
                if total := flow[arc]:
                    part = total if share == 1 else min(round(total * share), total)
                    flow[arc] -= part
                    flow[arc_in] += part
                    flow[arc_out] += part
                    visits += part
            if loop >= 0:
                flow[loop] = round(visits * trips)
        for arc, duplicate, share in reversed(self.duplicates):
            flow[duplicate] = min(round(flow[arc] * share), flow[arc])
            flow[arc] -= flow[duplicate]
        return flow[: self.num_original_arcs]


def _solve(
    graph: _MarkovChain, nodes: list[int], measured: dict[int, tuple[int, int, int]]
) -> list[int]:
    """The cheapest flow on what is left of `graph`. The first of `nodes` is the outside."""
    priors = graph.priors
    # An unknown node is expected to pass on what the measured ones send it. The second sweep
    # takes in what comes round loops.
    expected = [0] * len(priors)
    for node in nodes * 2:
        if node in measured:
            count = measured[node][0]
        else:
            count = sum([expected[arc] for arc in graph.predecessors[node].values()])
        prior_left = sum([priors[arc] for arc in graph.successors[node].values()])
        for arc in graph.successors[node].values():
            share = priors[arc] / prior_left if prior_left > priors[arc] else 1.0
            expected[arc] = round(count * share)
            count = max(count - expected[arc], 0)
            prior_left -= priors[arc]

    # A measured block is two nodes with an arc between them, which carries its count.
    network = _Network()
    inlet, outlet = {}, {}
    for node in nodes:
        inlet[node] = outlet[node] = network.add_node()
        if node in measured:
            outlet[node] = network.add_node()
            network.add_arc(inlet[node], outlet[node], *measured[node])
    placed = []
    for node in nodes:
        for target, arc in graph.successors[node].items():
            if node == nodes[0]:
                # Nothing says how often the function is entered.
                placed.append((arc, network.add_arc(outlet[node], inlet[target], 0, 0, 0)))
            else:
                prices = expected[arc], 1, _price_edge(priors[arc])
                placed.append((arc, network.add_arc(outlet[node], inlet[target], *prices)))
    network.balance()
    flow = [0] * len(priors)
    for arc, index in placed:
        flow[arc] = network.flow[index]
    return flow


class _Network:
    """A minimum-cost circulation, where an arc's cost is V-shaped around its ideal flow.

    Arc i gives two moves: 2i raises its flow, and 2i + 1 lowers it and so runs backwards.
    """

    def __init__(self) -> None:
        self.surplus: list[int] = []
        self.moves: list[list[tuple[int, int]]] = []  # By node: (move, node that it leads to).
        self.flow: list[int] = []
        self.shapes: list[tuple[int, int, int]] = []  # By arc: (ideal, price down, price up).
        self.origin: list[int] = []  # By move.
        self.price: list[float] = []  # By move: the cost of its next unit.
        # By node: its potential, and the search's distance to it and last move on the way there.
        self.potential: list[float] = []
        self.distances: list[float] = []
        self.via: list[int] = []

    def add_node(self) -> int:
        self.surplus.append(0)
        self.moves.append([])
        return len(self.moves) - 1

    def add_arc(self, source: int, target: int, ideal: int, down: int, up: int) -> int:
        arc = len(self.flow)
        self.flow.append(ideal)
        self.shapes.append((ideal, down, up))
        self.surplus[source] -= ideal
        self.surplus[target] += ideal
        self.moves[source].append((2 * arc, target))
        self.moves[target].append((2 * arc + 1, source))
        self.origin += source, target
        self.price += up, down if ideal else math.inf
        return arc

    def balance(self) -> None:
        """Remove every surplus, by successive shortest paths.

        A shortfall is always within reach, since lowering all arcs to zero is a solution.
        """
        surplus = self.surplus
        size = len(surplus)
        self.potential, self.distances, self.via = [0] * size, [math.inf] * size, [0] * size
        budget = SEARCH_BUDGET + SEARCH_BUDGET_PER_NODE * size
        # Taking turns lets small imbalances cancel nearby before large ones travel far.
        waiting = deque(sorted((n for n in range(size) if surplus[n] > 0), key=surplus.__getitem__))
        while waiting and budget > 0:
            budget -= self._send_cheapest(node := waiting.popleft())
            if surplus[node] > 0:
                waiting.append(node)
        hubs = {node for node in range(size) if len(self.moves[node]) > HUB_MOVES}
        for node in (*(node for node in waiting if node not in hubs), *sorted(hubs)):
            while surplus[node] > 0:
                self._send_nearest(node, set() if node in hubs else hubs)

    def _send_cheapest(self, root: int) -> int:
        """Send surplus by the cheapest path to a shortfall. Return how many nodes were searched.

        This is Dijkstra's search. The potentials keep every move's reduced price from being
        negative, and make many of them zero; those moves go through a plain queue.
        """
        surplus, moves, price, potential = self.surplus, self.moves, self.price, self.potential
        distances, via = self.distances, self.via
        distance: float = 0  # Whole numbers throughout, so that equal distances compare equal.
        distances[root] = distance
        queue = [root]
        heap: list[tuple[float, int]] = []
        for node in queue:
            if surplus[node] < 0:
                break
            base = distance + potential[node]
            for move, neighbour in moves[node]:
                candidate = base + price[move] - potential[neighbour]
                if candidate < distances[neighbour]:
                    distances[neighbour] = candidate
                    via[neighbour] = move
                    if candidate == distance:
                        queue.append(neighbour)
                    else:
                        heappush(heap, (candidate, neighbour))
            while queue[-1] == node:
                distance, nearest = heappop(heap)
                if distance == distances[nearest]:
                    queue.append(nearest)
        infinity = math.inf
        for visited in queue:
            potential[visited] += distances[visited] - distance
            distances[visited] = infinity
        for _, visited in heap:
            distances[visited] = infinity
        self._send(root, node, is_exact=True)
        return len(queue) + sum(len(moves[n]) for n in queue if len(moves[n]) > HUB_MOVES) // 8

    def _send_nearest(self, root: int, hubs: set[int]) -> None:
        """Send surplus to the shortfalls that are fewest moves away, whatever that costs.

        A search through a hub, such as a large switch, is slow. So it collects, and sends once.
        """
        surplus, moves, flow, via = self.surplus, self.moves, self.flow, self.via
        seen = {root}
        queue = [root]
        for node in queue:
            if surplus[node] < 0 or node in hubs:
                self._send(root, node, is_exact=False, takes_all=node in hubs)
                if node in hubs or not surplus[root]:
                    return
            for move, neighbour in moves[node]:
                if neighbour not in seen and (not move & 1 or flow[move >> 1]):
                    seen.add(neighbour)
                    via[neighbour] = move
                    queue.append(neighbour)

    def _send(self, root: int, end: int, *, is_exact: bool, takes_all: bool = False) -> None:
        """Send as much as the path takes. If `is_exact`, stop where its price would change."""
        flow, shapes, price = self.flow, self.shapes, self.price
        amount = self.surplus[root] if takes_all else min(self.surplus[root], -self.surplus[end])
        path = []
        node = end
        while node != root:
            move = self.via[node]
            path.append(move)
            node = self.origin[move]
            current = flow[move >> 1]
            excess = current - shapes[move >> 1][0] if is_exact else 0
            if move & 1:
                amount = min(amount, excess if excess > 0 else current)
            elif excess < 0:
                amount = min(amount, -excess)
        self.surplus[root] -= amount
        self.surplus[end] += amount
        for move in path:
            arc = move >> 1
            flow[arc] = current = flow[arc] + (-amount if move & 1 else amount)
            ideal, down, up = shapes[arc]
            price[2 * arc] = up if current >= ideal else -down
            price[2 * arc + 1] = -up if current > ideal else down if current else math.inf


def _reconnect_loops(arcs: list[_Arc], outgoing: list[list[int]], flow: list[int]) -> None:
    """Route one more unit from the outside through each loop that the flow does not enter."""
    outside = len(outgoing) - 1
    is_reached = [False] * len(outgoing)
    _flood(outside, arcs, outgoing, flow, is_reached)
    if all(is_reached[arc[0]] for arc, amount in zip(arcs, flow) if amount):
        return
    is_hot = [any(flow[index] for index in indices) for indices in outgoing]
    incoming: list[list[int]] = [[] for _ in outgoing]
    for index, arc in enumerate(arcs):
        incoming[arc[1]].append(index)
    prices = [1 if amount else 1 + _price_edge(arc[2]) for arc, amount in zip(arcs, flow)]
    sources, targets = [arc[0] for arc in arcs], [arc[1] for arc in arcs]
    ways_in = _find_cheapest_tree(outside, outgoing, targets, prices)
    ways_out = _find_cheapest_tree(outside, incoming, sources, prices)

    # The farthest loops go first, since the way to one may pass through others.
    units = [0] * len(outgoing)
    for node in reversed(ways_in):
        if is_hot[node] and not is_reached[node] and node in ways_out:
            units[node] = 1
            passed = []
            while not is_reached[node]:
                passed.append(node)
                node = sources[ways_in[node]]
            for member in passed:
                _flood(member, arcs, outgoing, flow, is_reached)
    for tree, parents in (ways_in, sources), (ways_out, targets):
        load = list(units)
        for node, index in reversed(tree.items()):
            flow[index] += load[node]
            load[parents[index]] += load[node]


def _find_cheapest_tree(
    root: int, arcs_at: list[list[int]], far_ends: list[int], prices: list[int]
) -> dict[int, int]:
    """The last arc of the cheapest path from `root` to each other node, nearest node first."""
    tree: dict[int, int] = {}
    heap = [(0, root, -1)]
    while heap:
        distance, node, arc = heappop(heap)
        if node not in tree:
            tree[node] = arc
            for arc in arcs_at[node]:
                if far_ends[arc] not in tree:
                    heappush(heap, (distance + prices[arc], far_ends[arc], arc))
    del tree[root]
    return tree
