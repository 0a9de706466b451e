"""Order functions by call-chain clustering (C3).

Ottoni and Maher, "Optimizing Function Placement for Large-Scale Data-Center Applications"
(CGO 2017). Each function starts as a cluster of its own. From the densest function down, its
cluster is appended to the cluster of its most frequent caller, so that calls go a short way
forward. The clusters are then sorted by density, which packs the hottest code into few pages.

If A calls B 100 times and C 30 times, and D calls C 5 times, then B follows A, C follows B, and D
stays apart: ABC, D.
"""

from collections.abc import Sequence

MAX_CLUSTER_SIZE = 1 << 20
MAX_DENSITY_FALL = 8  # A merge may thin the denser of its two clusters by this factor.
MIN_CALLER_SHARE = 0.1  # A caller that makes fewer of a function's calls has no claim to it.


def order_by_c3(
    sizes: Sequence[int], counts: Sequence[int], calls: Sequence[tuple[int, int, int, int]]
) -> list[int]:
    """Return the functions in their new order, densest cluster first.

    A call is (caller, callee, count, offset within the caller); C3 ignores the offset. `counts`
    holds each function's heat, in any unit. Ties keep the original order.
    """
    callers = _find_main_callers(len(sizes), calls)
    # A cluster is named after its first function, and these lists describe it at that index.
    size = [size or 1 for size in sizes]
    heat = list(counts)
    functions = range(len(sizes))
    leader, last = list(functions), list(functions)
    following = [-1] * len(sizes)

    def rank(cluster: int) -> float:
        return -heat[cluster] / size[cluster]

    for callee in sorted(functions, key=rank):
        host = callers[callee]
        while leader[host] != host:
            leader[host] = leader[leader[host]]
            host = leader[host]
        merged_size, merged_heat = size[host] + size[callee], heat[host] + heat[callee]
        if host == callee or merged_size > MAX_CLUSTER_SIZE:
            continue
        if merged_heat / merged_size * MAX_DENSITY_FALL < -min(rank(host), rank(callee)):
            continue
        leader[callee] = host
        following[last[host]], last[host] = callee, last[callee]
        size[host], heat[host] = merged_size, merged_heat

    order = []
    for function in sorted((first for first in functions if leader[first] == first), key=rank):
        while function >= 0:
            order.append(function)
            function = following[function]
    return order


def _find_main_callers(num_functions: int, calls: Sequence[tuple[int, int, int, int]]) -> list[int]:
    """Each function's most frequent caller, or the function itself if none stands out."""
    incoming: list[dict[int, int]] = [{} for _ in range(num_functions)]
    for caller, callee, count, _ in calls:
        if caller != callee and count > 0:
            incoming[callee][caller] = incoming[callee].get(caller, 0) + count
    callers = list(range(num_functions))
    for callee, by_caller in enumerate(incoming):
        if by_caller:
            caller = max(sorted(by_caller), key=by_caller.__getitem__)
            if by_caller[caller] >= MIN_CALLER_SHARE * sum(by_caller.values()):
                callers[callee] = caller
    return callers
