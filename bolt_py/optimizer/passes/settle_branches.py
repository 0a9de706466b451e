"""Turn each condition so that the next node is the fall-through, and mark the jumps that remain."""

from bolt_py.ir.body import Body
from bolt_py.optimizer.setting import Setting


def settle_branches(body: Body, setting: Setting) -> None:
    for nodes in (body.hot, body.cold):
        for node, following in zip(nodes, [*nodes[1:], None]):
            if node.taken:
                node.taken, node.onward, node.condition = node.exits(following)
            if edge := node.onward:
                node.needs_jump = following is None or edge.node is not following
