"""Align hot entries, the tops of hot loops, and very hot code that only jumps reach."""

from collections import defaultdict
from itertools import pairwise

import networkx as nx

from bolt_py.ir.body import CACHE_LINE, Body, Node
from bolt_py.optimizer.setting import Setting

ENTRY_ALIGNMENT = 16
LOOP_ALIGNMENT = (32, 15)  # With at most so many bytes.
MIN_LOOP_TRIPS = 4
# A fetch ends with its cache line. So very hot code that only jumps reach starts in its first half.
TARGET_ALIGNMENT, TARGET_HEAT = (CACHE_LINE, 31), 4


def align_hot_code(body: Body, setting: Setting) -> None:
    hot_count, nodes = setting.policy.hot_count, body.hot
    is_hot = body.counts.entries * body.instances[0].share >= TARGET_HEAT * hot_count
    body.alignment = CACHE_LINE if is_hot else ENTRY_ALIGNMENT
    if max(node.count for node in nodes) < hot_count:
        return
    tops = _find_loop_tops(nodes, hot_count)
    for before, node in pairwise(nodes):
        if node in tops:
            node.alignment = LOOP_ALIGNMENT
        elif (before.needs_jump or not before.onward) and node.count >= TARGET_HEAT * hot_count:
            node.alignment = TARGET_ALIGNMENT


def _find_loop_tops(nodes: list[Node], hot_count: int) -> set[Node]:
    position = {node: index for index, node in enumerate(nodes)}
    backward: dict[Node, float] = defaultdict(float)
    for node in nodes:
        for edge in node.edges:
            if edge.node in position and 0 < position[edge.node] <= position[node]:
                backward[edge.node] += edge.count
    tops = set()
    for node, count in backward.items():
        way_in = nodes[position[node] - 1].onward
        if count >= max(
            hot_count, MIN_LOOP_TRIPS * way_in.count if way_in and way_in.node is node else 0
        ):
            tops.add(node)
    return tops & _in_cycles(nodes) if tops else tops


def _in_cycles(nodes: list[Node]) -> set[Node]:
    """A jump back in the order may only be a join. A dispatch is taken to lead to any node."""
    if any(jump.targets for jump in nodes[0].function.jumps.values()):
        return set(nodes)
    graph: nx.DiGraph[Node] = nx.DiGraph()
    graph.add_edges_from((node, edge.node) for node in nodes for edge in node.edges if edge.node)
    cycles = (each for each in nx.strongly_connected_components(graph) if len(each) > 1)
    return set(nx.nodes_with_selfloops(graph)).union(*cycles)
