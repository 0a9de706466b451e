"""Lead each edge past the nodes that only jump or pad, and drop those that nothing needs then."""

from bolt_py.arch.x86.encode import JUMP_SIZE
from bolt_py.ir.body import Body, Node
from bolt_py.optimizer.setting import Setting

MAX_HOPS = 8


def shorten_jump_chains(body: Body, setting: Setting) -> None:
    nodes = body.nodes
    hops = {n for n in nodes[1:] if not n.steps and not n.taken and n.onward and not n.resumes}
    if not hops:
        return
    entered: set[Node] = set()
    for node in nodes:
        for edge in node.edges:
            for _ in range(MAX_HOPS):
                if (hop := edge.node) is None or hop not in hops or not hop.onward:
                    break
                if not hop.onward.node and hop.context != node.context:
                    break
                hop.count = hop.onward.count = max(0.0, hop.count - edge.count * (node not in hops))
                edge.address, edge.node = hop.onward.address, hop.onward.node
            if edge.node:
                entered.add(edge.node)
    function = body.function
    needed = function.landing_pads.union(*(jump.targets for jump in function.jumps.values()))
    needed.update(range(body.entry_site, body.entry_site + JUMP_SIZE) if body.entry_site else ())
    dropped = {hop for hop in hops - entered if hop.label not in needed}
    body.hot, body.cold = ([n for n in own if n not in dropped] for own in (body.hot, body.cold))
