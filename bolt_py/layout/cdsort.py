"""Order functions by cache-directed sort (CDSort).

The algorithm is Pupyrev's, from LLVM, and carries the chain merging of Newell and Pupyrev,
"Improved Basic Block Reordering" (arXiv 1809.04676), over to functions. Each function starts as a
chain of its own, and the two chains that gain most per byte are concatenated until none gains.
The gain has two terms:

- Distance. A call earns count / distance ** DISTANCE_POWER, so callees move near their call sites.
- Frequency. In a model of a small LRU cache, code misses less the denser its chain is, so hot code
  is not thinned with lukewarm code.

If A calls B from its first bytes and C from its last, and all are equally hot, the order is BAC.

A merge seldom raises the gain per byte of the pairs around it, so they keep their places in the
heap and are scored again only on reaching the top. That makes a callee with thousands of callers
cheap.
"""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from operator import itemgetter

CACHE_ENTRIES = 16
CACHE_ENTRY_SIZE = 2048
MAX_CHAIN_FUNCTIONS = 128
DISTANCE_POWER = 0.25
FREQUENCY_SCALE = 0.25
MAX_FAN = 4  # A call is scored if it is among this many heaviest of its caller or its callee.
MIN_DISTANCE = 0.1  # Stands in for a distance of zero.
STALE_TOLERANCE = 0.8  # A merge goes ahead if it gains this share of the next estimate.


def order_by_cdsort(
    sizes: Sequence[int], counts: Sequence[int], calls: Sequence[tuple[int, int, int, int]]
) -> list[int]:
    """Return the functions in their new order, densest chain first.

    A call is (caller, callee, count, offset within the caller). `counts` holds each function's
    heat, in any unit. Ties keep the original order.
    """
    calls = [call for call in calls if call[0] != call[1] and call[2] > 0]
    layout = _Layout([size or 1 for size in sizes], counts, sum(call[2] for call in calls))
    layout.merge_by_gain(_select_calls(len(sizes), calls))
    chains = [chain for chain in layout.chains if chain.functions]
    chains.sort(key=lambda chain: (-chain.heat / chain.size, chain.functions[0]))
    return [function for chain in chains for function in chain.functions]


def _select_calls(
    num_functions: int, calls: Sequence[tuple[int, int, int, int]]
) -> list[tuple[int, int, int, int]]:
    """Drop the calls that are too minor at both ends to decide where either goes."""
    num_out, num_in = [0] * num_functions, [0] * num_functions
    selected = []
    for call in sorted(calls, key=itemgetter(2), reverse=True):
        num_out[call[0]] += 1
        num_in[call[1]] += 1
        if num_out[call[0]] <= MAX_FAN or num_in[call[1]] <= MAX_FAN:
            selected.append(call)
    return selected


class _Chain:
    """Functions that stay together. They span `size` bytes from the address `low`."""

    __slots__ = ("functions", "heat", "low", "misses", "pairs", "size")

    def __init__(self, function: int, size: int, heat: int, misses: float) -> None:
        self.functions = [function]
        self.low = 0
        self.size = size
        self.heat = heat
        self.misses = misses
        self.pairs: dict[_Chain, _Pair] = {}


class _Pair:
    """The calls between two chains. Only the heap entry that holds `ticket` is current."""

    __slots__ = ("calls", "estimate", "ticket")

    def __init__(self, call: tuple[int, int, int, int], ticket: int) -> None:
        self.calls = [call]
        self.estimate = 0.0
        self.ticket = ticket


class _Layout:
    """The chains of a program. Each chain has addresses of its own."""

    def __init__(self, sizes: list[int], heats: Sequence[int], total_calls: int) -> None:
        self.total_heat = sum(heats) or 1
        self.total_calls = total_calls
        # What a call earns while its ends are in different chains, a whole program apart.
        self.far_score: float = (sum(sizes) or 1) ** -DISTANCE_POWER
        self.start = [0] * len(sizes)
        self.chains = [
            _Chain(function, size, heat, self._estimate_misses(heat, size))
            for function, (size, heat) in enumerate(zip(sizes, heats))
        ]
        self.chain_of = list(self.chains)

    def _estimate_misses(self, heat: int, size: int) -> float:
        """How many calls into a chain find that it has left the cache.

        A chain is taken to get the same share of the calls as of the heat. That puts both terms
        of the gain in one unit, whatever the unit of heat.
        """
        share = heat / self.total_heat
        entry_share = share * CACHE_ENTRY_SIZE / size
        if entry_share >= 1:
            return 0.0
        return share * self.total_calls * (1 - entry_share) ** CACHE_ENTRIES

    def merge_by_gain(self, calls: Sequence[tuple[int, int, int, int]]) -> None:
        pairs: list[_Pair] = []
        for call in calls:
            one, other = self.chains[call[0]], self.chains[call[1]]
            if pair := one.pairs.get(other):
                pair.calls.append(call)
            else:
                pair = one.pairs[other] = other.pairs[one] = _Pair(call, len(pairs))
                pairs.append(pair)
        for pair in pairs:
            pair.estimate = self._find_merge(pair)[0]
        heap = [(-pair.estimate, pair.ticket, pair) for pair in pairs if pair.estimate]
        heapify(heap)
        last_ticket = len(pairs)
        while heap:
            _, ticket, pair = heappop(heap)
            if ticket != pair.ticket:
                continue
            gain, first, second = self._find_merge(pair)
            pair.estimate = gain
            if not gain:
                continue
            if heap and gain < -heap[0][0] * STALE_TOLERANCE:
                heappush(heap, (-gain, ticket, pair))
                continue
            for grown in self._concatenate(first, second):
                if grown.estimate:
                    grown.ticket = last_ticket = last_ticket + 1
                    heappush(heap, (-grown.estimate, last_ticket, grown))

    def _find_merge(self, pair: _Pair) -> tuple[float, _Chain, _Chain]:
        """The gain per byte of merging a pair (zero if none), and its chains in the best order."""
        start, chain_of = self.start, self.chain_of
        call = pair.calls[0]
        one, other = chain_of[call[0]], chain_of[call[1]]
        if len(one.functions) + len(other.functions) > MAX_CHAIN_FUNCTIONS:
            return 0.0, one, other
        if other.functions[0] < one.functions[0]:
            one, other = other, one

        # How far `other` moves to come after `one`, or before it.
        after, before = one.low + one.size - other.low, one.low - other.size - other.low
        score_after = score_before = 0.0
        total = 0
        for caller, callee, count, offset in pair.calls:
            distance = start[callee] - start[caller] - offset
            if chain_of[caller] is other:
                distance = -distance
            score_after += count * (abs(distance + after) or MIN_DISTANCE) ** -DISTANCE_POWER
            score_before += count * (abs(distance + before) or MIN_DISTANCE) ** -DISTANCE_POWER
            total += count
        if score_before > score_after:
            one, other, score_after = other, one, score_before

        misses = self._estimate_misses(one.heat + other.heat, one.size + other.size)
        gain = score_after - total * self.far_score
        gain += FREQUENCY_SCALE * (one.misses + other.misses - misses)
        if gain <= 0:
            return 0.0, one, other
        return gain / (one.size if one.size < other.size else other.size), one, other

    def _concatenate(self, first: _Chain, second: _Chain) -> list[_Pair]:
        """Merge two chains, and return the pairs that got more calls."""
        if len(first.pairs) >= len(second.pairs):
            kept, absorbed, low = first, second, first.low + first.size
        else:
            kept, absorbed, low = second, first, second.low - first.size
            kept.low = low
        for function in absorbed.functions:
            self.chain_of[function] = kept
            self.start[function] += low - absorbed.low
        kept.functions, absorbed.functions = first.functions + second.functions, []
        kept.size += absorbed.size
        kept.heat += absorbed.heat
        kept.misses = self._estimate_misses(kept.heat, kept.size)

        del kept.pairs[absorbed], absorbed.pairs[kept]
        grown = []
        for neighbour, pair in absorbed.pairs.items():
            del neighbour.pairs[absorbed]
            if existing := kept.pairs.get(neighbour):
                existing.calls += pair.calls
                existing.estimate += pair.estimate
                pair.ticket = -1
                grown.append(existing)
            else:
                kept.pairs[neighbour] = neighbour.pairs[kept] = pair
        absorbed.pairs.clear()
        return grown
