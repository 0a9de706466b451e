"""Counts from sampled weights: worked cases, an independent optimum, and properties."""

import random
from itertools import product

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bolt_py.profile.inference import flow
from bolt_py.profile.inference.flow import infer_flow

DIAMOND = [(0, 1, 0.75), (0, 2, 0.25), (1, 3, 1.0), (2, 3, 1.0)]
LINE = [(0, 1, 1.0), (1, 2, 1.0), (2, 3, 1.0)]
LOOP = [(0, 1, 1.0), (1, 2, 1.0), (2, 1, 0.9), (2, 3, 0.1)]


def assert_conserved(counts, edge_counts, edges, entries, exits):
    assert len(edge_counts) == len(edges)
    assert all(type(count) is int and count >= 0 for count in counts + edge_counts)
    entering, leaving = list(counts), list(counts)
    for (source, target, _), count in zip(edges, edge_counts):
        leaving[source] -= count
        entering[target] -= count
    for block in range(len(counts)):
        assert entering[block] == 0 or (entering[block] > 0 and block in entries)
        assert leaving[block] == 0 or (leaving[block] > 0 and block in exits)


def get_prices(block, weight):
    if block == 0:
        return flow.LOWER_ENTRY_COST, flow.RAISE_ENTRY_COST
    return flow.LOWER_COST, flow.RAISE_COST if weight else flow.RAISE_ZERO_COST


def price_counts(weights, counts):
    total = 0
    for block, (weight, count) in enumerate(zip(weights, counts)):
        if weight is not None:
            down, up = get_prices(block, weight)
            total += max(down * (weight - count), up * (count - weight))
    return total


def make_acyclic(rng, size, heaviest):
    edges = [(block, block + 1, 0.6) for block in range(size - 1)]
    edges += [(b, rng.randrange(b + 1, size), 0.4) for b in range(size - 1) if rng.random() < 0.6]
    return [rng.choice([None, rng.randint(0, heaviest)]) for _ in range(size)], edges


def test_unknown_arm_takes_the_remainder():
    counts, edge_counts = infer_flow([100, 30, None, 100], DIAMOND, [0], [3])
    assert (counts, edge_counts) == ([100, 30, 70, 100], [30, 70, 30, 70])


@pytest.mark.parametrize("weights", [[100, None, None, None], [None, None, None, 99.8]])
def test_unknown_arms_share_by_their_priors(weights):
    assert infer_flow(weights, DIAMOND, [0], [3])[0] == [100, 75, 25, 100]


def test_ties_between_measured_blocks_follow_the_priors():
    edges = [(0, 1, 0.5), (0, 2, 0.5), (1, 3, 0.8), (1, 4, 0.2), (2, 3, 0.2), (2, 4, 0.8)]
    assert infer_flow([200] + [100] * 4, edges, [0], [3, 4])[1] == [100, 100, 80, 20, 20, 80]


def test_wide_unknown_switch_is_spread_evenly():
    edges = [edge for case in range(2, 52) for edge in [(0, case, 0.02), (case, 1, 1.0)]]
    assert infer_flow([500] + [None] * 51, edges, [0], [1])[0] == [500, 500] + [10] * 50


def test_duplicate_edges_share_by_their_priors():
    assert infer_flow([100, None], [(0, 1, 0.7), (0, 1, 0.3)], [0], [1])[1] == [70, 30]


def test_exit_with_a_successor_gets_the_prior_that_is_left():
    assert infer_flow([100, None], [(0, 1, 0.7)], [0], [0, 1]) == ([100, 70], [70])


def test_outlier_is_outvoted_unless_trusted():
    weights = [None, 100, 10, 100]
    assert infer_flow(weights, LINE, [0], [3])[0] == [100] * 4
    assert infer_flow(weights, LINE, [0], [3], confidence=[1, 0.02, 1, 0.02])[0] == [10] * 4


def test_no_confidence_means_unknown():
    counts, _ = infer_flow([100, 5, None, None], DIAMOND, [0], [3], confidence=[1, 0, 1, 1])
    assert counts == [100, 75, 25, 100]


@pytest.mark.parametrize("weights", [[10, None, None, None], [None, 100, None, None]])
def test_priors_give_the_trip_count_if_nothing_else_does(weights):
    assert infer_flow(weights, LOOP, [0], [3])[0] == [10, 100, 100, 10]


def test_self_loop_takes_the_difference():
    edges = [(0, 1, 1.0), (1, 1, 0.5), (1, 2, 0.5)]
    assert infer_flow([3, 1000, None], edges, [0], [2]) == ([3, 1000, 3], [3, 997, 3])


def test_hot_loop_is_reconnected():
    assert infer_flow([0, 500, 500, 0], LOOP, [0], [3])[1] == [1, 501, 500, 1]


def test_unreachable_blocks_get_nothing():
    edges = [(0, 1, 1.0), (2, 2, 0.5), (2, 1, 0.5)]
    assert infer_flow([5, None, 90], edges, [0], [1]) == ([5, 5, 0], [5, 0, 0])


def test_endless_loop_keeps_its_count():
    edges = [(0, 1, 1.0), (1, 2, 1.0), (2, 1, 1.0)]
    assert infer_flow([None, 70, None], edges, [0], [])[0] == [0, 70, 70]


def test_no_evidence_gives_no_counts():
    assert infer_flow([None] * 4, LOOP, [0], [3]) == ([0] * 4, [0] * 4)
    assert infer_flow([], [], [], []) == ([], [])


def test_cost_matches_brute_force():
    rng = random.Random(1)
    for _ in range(30):
        weights, edges = make_acyclic(rng, 4, 3)
        paths = list(nx.all_simple_paths(nx.DiGraph(edge[:2] for edge in edges), 0, 3))
        best = min(
            price_counts(weights, [sum(n for n, p in zip(runs, paths) if b in p) for b in range(4)])
            for runs in product(range(4), repeat=len(paths))
        )
        assert price_counts(weights, infer_flow(weights, edges, [0], [3])[0]) == best


def test_cost_matches_network_simplex():
    rng = random.Random(2)
    for _ in range(30):
        weights, edges = make_acyclic(rng, 40, 1000)
        network = nx.MultiDiGraph([((edge[0], "out"), (edge[1], "in")) for edge in edges])
        network.add_edge((39, "out"), (0, "in"))
        for block, weight in enumerate(weights):
            down, up = (0, 0) if weight is None else get_prices(block, weight)
            network.add_edge((block, "in"), (block, "out"), weight=up)
            network.add_edge((block, "in"), (block, "out"), weight=-down, capacity=weight or 0)
        best = price_counts(weights, [0] * 40) + nx.network_simplex(network)[0]
        assert price_counts(weights, infer_flow(weights, edges, [0], [39])[0]) == best


@st.composite
def functions(draw):
    weight = st.none() | st.floats(0, 100) | st.integers(0, 2**63)
    weights = draw(st.lists(weight, min_size=1, max_size=10))
    block = st.integers(0, len(weights) - 1)
    edges = draw(st.lists(st.tuples(block, block, st.floats(0, 1, exclude_min=True)), max_size=30))
    return weights, edges, draw(st.lists(block, max_size=2)), draw(st.lists(block, max_size=3))


@pytest.mark.parametrize("budget", [flow.SEARCH_BUDGET, 0, 5])
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(function=functions())
def test_flow_is_conserved_and_connected(budget, function):
    weights, edges, entries, exits = function
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flow, "SEARCH_BUDGET", budget)
        patch.setattr(flow, "SEARCH_BUDGET_PER_NODE", 0)
        counts, edge_counts = infer_flow(*function)
    assert_conserved(counts, edge_counts, edges, entries, exits)

    whole = nx.DiGraph([edge[:2] for edge in edges] + [(block, "exit") for block in exits])
    taken = nx.DiGraph(edge[:2] for edge, count in zip(edges, edge_counts) if count)
    taken.add_edges_from(("entry", block) for block in entries)
    whole.add_node("exit")
    taken.add_node("entry")
    running = {block for block in range(len(weights)) if counts[block]}
    assert running & nx.ancestors(whole, "exit") <= nx.descendants(taken, "entry")
