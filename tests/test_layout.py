"""Block and function orders: worked cases, brute force on tiny graphs, and properties."""

import random
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bolt_py.layout import c3, cdsort, ext_tsp
from bolt_py.layout.c3 import order_by_c3
from bolt_py.layout.cdsort import order_by_cdsort
from bolt_py.layout.ext_tsp import order_blocks, score

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
function_orders = pytest.mark.parametrize("order_functions", [order_by_cdsort, order_by_c3])


@st.composite
def graphs(draw):
    """Sizes, counts and edges, with empty blocks, self-loops and duplicates."""
    sizes = draw(st.lists(st.integers(0, 700), min_size=1, max_size=12))
    node = st.integers(0, len(sizes) - 1)
    count = st.integers(0, 50) | st.integers(0, 2**63)
    counts = draw(st.lists(count, min_size=len(sizes), max_size=len(sizes)))
    return sizes, counts, draw(st.lists(st.tuples(node, node, count), max_size=40))


@pytest.mark.parametrize(
    ("order", "edges", "expected"),
    [
        ([0, 1, 2], [(0, 1, 100)], 105),
        ([0, 1, 2], [(0, 1, 60), (0, 1, 40)], 105),
        ([0, 1, 2], [(0, 1, 100), (0, 2, 0)], 100),
        ([0, 2, 1], [(0, 1, 100)], 10 * (1 - 512 / 1024)),
        ([1, 0, 2], [(0, 1, 100)], 10 * (1 - 128 / 640)),
        ([0, 1, 2], [(1, 1, 100)], 10 * (1 - 64 / 640)),
        ([1, 2, 0], [(0, 1, 100)], 0),
    ],
)
def test_score(order, edges, expected):
    assert score(order, [64, 64, 512], edges) == pytest.approx(expected)


def test_cold_arm_moves_to_the_end():
    edges = [(0, 1, 1), (0, 2, 99), (1, 3, 1), (2, 3, 99)]
    assert order_blocks([10] * 4, [100, 1, 99, 100], edges) == [0, 2, 3, 1]


def test_chain_is_cut_to_take_in_a_warm_arm():
    edges = [(0, 1, 60), (0, 2, 40), (2, 1, 40)]
    assert order_blocks([10] * 3, [100, 100, 40], edges) == [0, 2, 1]


def test_loop_is_rotated_to_end_in_its_test():
    edges = [(0, 1, 1), (1, 2, 99), (1, 3, 1), (2, 1, 99)]
    assert order_blocks([10] * 4, [1, 100, 99, 1], edges) == [0, 2, 1, 3]


def test_first_block_moves_only_if_allowed():
    graph = [10, 10], [5, 5], [(1, 0, 5)]
    assert order_blocks(*graph) == [0, 1]
    assert order_blocks(*graph, keep_first=False) == [1, 0]


def test_ties_keep_the_original_order():
    diamond = [(0, 2, 50), (0, 1, 50), (2, 3, 50), (1, 3, 50)]
    assert order_blocks([10] * 4, [100, 50, 50, 100], diamond) == [0, 1, 2, 3]
    assert order_blocks([10] * 4, [0] * 4, []) == [0, 1, 2, 3]
    assert order_blocks([], [], []) == []


def test_blocks_that_never_ran_go_last_in_their_old_order():
    edges = [(0, 1, 0), (0, 4, 9), (1, 3, 0), (3, 2, 0)]
    assert order_blocks([9, 1, 30, 5, 9], [9, 0, 0, 0, 9], edges) == [0, 4, 1, 2, 3]


def test_path_longer_than_a_chain_stays_whole():
    rest = list(range(1, 3 * ext_tsp.MAX_CHAIN_BLOCKS))
    random.Random(0).shuffle(rest)
    path = [0, *rest]
    edges = [(source, target, 7) for source, target in zip(path, rest)]
    assert order_blocks([4] * len(path), [7] * len(path), edges) == path


def test_hottest_handlers_surround_the_dispatch_block():
    heats = {handler: handler**2 for handler in range(2, 40)}
    edges = [(0, 1, 1)]
    for handler, heat in heats.items():
        edges += [(1, handler, heat), (handler, 1, heat)]
    order = order_blocks([32] * 40, [1, sum(heats.values()), *heats.values()], edges)
    at = order.index(1)
    assert {order[at - 1], order[at + 1]} == {38, 39}


def test_score_is_close_to_brute_force():
    rng = random.Random(1)
    shares = []
    for _ in range(60):
        size = rng.randint(4, 6)
        sizes = [rng.randint(2, 120) for _ in range(size)]
        edges = [
            (source, target, rng.randint(1, 100))
            for source in range(size)
            for target in rng.sample(range(1, size), rng.randint(1, 2))
        ]
        best = max(score([0, *rest], sizes, edges) for rest in permutations(range(1, size)))
        shares.append(score(order_blocks(sizes, [100] * size, edges), sizes, edges) / best)
    assert min(shares) > 0.75
    assert sum(shares) / len(shares) > 0.99


@quick
@given(graphs(), st.booleans())
def test_block_order_is_a_permutation_and_never_worse(graph, keep_first):
    sizes, _, edges = graph
    order = order_blocks(*graph, keep_first=keep_first)
    original = list(range(len(sizes)))
    assert sorted(order) == original
    assert order[0] == 0 or not keep_first
    assert score(order, sizes, edges) >= score(original, sizes, edges)


def test_cdsort_puts_callees_next_to_their_call_sites():
    calls = [(0, 1, 100, 5), (0, 2, 100, 995)]
    assert order_by_cdsort([1000, 50, 50], [10_000, 500, 500], calls) == [1, 0, 2]


def test_cdsort_keeps_lukewarm_bulk_out_of_a_hot_chain():
    calls = [(0, 2, 10_000, 50), (0, 1, 1, 5)]
    order = order_by_cdsort([100, 500_000, 100, 100], [10_000, 1, 10_000, 500], calls)
    assert order == [0, 2, 3, 1]


def test_cdsort_bounds_its_chains():
    """A callee takes only so many callers along, and a denser function precedes the others."""
    size = 2 * cdsort.MAX_CHAIN_FUNCTIONS
    calls = [(caller, 0, 10, 0) for caller in range(2, size)]
    order = order_by_cdsort([16] * size, [10 * size, 11] + [10] * (size - 2), calls)
    assert order.index(1) == cdsort.MAX_CHAIN_FUNCTIONS


def test_c3_appends_callees_to_their_main_caller():
    calls = [(3, 2, 100, 0), (3, 1, 30, 0), (0, 1, 5, 0)]
    assert order_by_c3([10] * 4, [5, 35, 100, 130], calls) == [3, 2, 1, 0]


def test_c3_refuses_thin_and_oversized_clusters():
    assert order_by_c3([1000, 10], [10, 1000], [(0, 1, 5, 0)]) == [1, 0]
    assert order_by_c3([c3.MAX_CLUSTER_SIZE] * 2, [10, 11], [(0, 1, 5, 0)]) == [1, 0]


@function_orders
def test_unrelated_functions_go_by_density(order_functions):
    assert order_functions([10, 100, 10, 10, 10], [0, 200, 50, 0, 50], []) == [2, 4, 1, 0, 3]
    assert order_functions([], [], []) == []


@function_orders
@quick
@given(graph=graphs())
def test_function_order_is_a_permutation_whatever_the_unit_of_heat(order_functions, graph):
    sizes, counts, edges = graph
    calls = [(caller, callee, count, sizes[caller] // 2) for caller, callee, count in edges]
    order = order_functions(sizes, counts, calls)
    assert sorted(order) == list(range(len(sizes)))
    assert order_functions(sizes, [count * 64 for count in counts], calls) == order
