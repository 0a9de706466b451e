"""Order the hot nodes by Ext-TSP."""

from math import ceil

from bolt_py.ir.body import Body, CallGuard, Node
from bolt_py.layout import ext_tsp
from bolt_py.optimizer.passes.add_unrun_blocks import has_only_calls_counted
from bolt_py.optimizer.policy import Policy
from bolt_py.optimizer.setting import Setting


def order_blocks(body: Body, setting: Setting) -> None:
    policy = setting.policy
    if len(body.instances) > 1:  # Indirect calls that always matched their guard.
        steps = (step for node in body.hot for step in node.steps)
        unused = {s.otherwise for s in steps if type(s) is CallGuard and s.otherwise.count < 1}
        body.cold += [node for node in body.hot if node in unused]
        body.hot = [node for node in body.hot if node not in unused]
    is_wanted = policy.options.reorder_blocks == "ext-tsp" and len(body.hot) > 2
    if is_wanted and not has_only_calls_counted(body, setting):
        body.hot = _ordered(body.hot, policy)
    if not policy.trusts_zero:  # A block without samples may well run, and must not be far then.
        main = range(body.function.start, body.function.parts[0].end)  # Without its cold parts.
        body.hot += [node for node in body.cold if node.label in main]
        body.cold = [node for node in body.cold if node.label not in main]


def _ordered(nodes: list[Node], policy: Policy) -> list[Node]:
    index = {node: position for position, node in enumerate(nodes)}
    edges = []
    for source, node in enumerate(nodes):
        if (edge := node.taken) and edge.node in index:
            edges.append((source, index[edge.node], ceil(edge.count)))
        if (edge := node.onward) and edge.node in index:
            count = edge.count
            if policy.fall_through_bonus and node.function.blocks[node.number].falls_through:
                count = policy.fall_through_factor * count + policy.fall_through_bonus * node.count
            edges.append((source, index[edge.node], ceil(count)))
    sizes, counts = [node.size for node in nodes], [ceil(node.count) for node in nodes]
    return [nodes[position] for position in ext_tsp.order_blocks(sizes, counts, edges)]
