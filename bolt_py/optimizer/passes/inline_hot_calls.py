"""Put a callee's hot blocks into its caller, without changing any frame.

The call becomes a push of the true return address, and each `ret` drops that word and jumps there.
So every unwinder sees the original's frames, and a rare path can leave for the callee's own code
and return from it. An indirect call first compares its target, and is made as before if it differs.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.operands import R11
from bolt_py.elf.pointers import ULEB128
from bolt_py.ir.body import (
    Body,
    CallGuard,
    Copy,
    Edge,
    Enter,
    Instance,
    Node,
    Return,
    connect,
    cut_out,
    make_nodes,
)
from bolt_py.ir.function import Function, Unwind
from bolt_py.optimizer.call_graph import Inlining
from bolt_py.safety.inlining import has_data_below_stack, may_guard_call

if TYPE_CHECKING:
    from bolt_py.optimizer.setting import Setting

MIN_GAIN = 1e-6  # Of all calls, for each byte added. 0 inlines wherever that is permitted.


def inline_hot_calls(body: Body, setting: "Setting") -> None:
    if body.function.unwind and (sites := setting.inlining.sites.get(body.function.index)):
        body.hot = _inline_into(body, 0, body.hot, sites, setting)


def _inline_into(
    body: Body, context: int, nodes: list[Node], sites: list[Inlining], setting: "Setting"
) -> list[Node]:
    """The nodes of one context, with those of its callees among them."""
    function = body.instances[context].function
    added: dict[Node, list[Node]] = {}
    node_of = {node.number: node for node in nodes}
    for inlining in sorted(sites, key=lambda each: -each.call.site):  # The head of a node stays.
        row = function.positions.get(inlining.call.site)
        if row is None or not (node := node_of.get(function.block_numbers[row])):
            continue
        callee, counts = setting.functions[inlining.call.callee]
        if _fits(body, function, row, inlining, setting):
            body.instances.append(
                Instance(callee, counts, inlining.share, context, inlining.call.site)
            )
            added[node] = _inline(body, node, row, inlining, setting) + added.get(node, [])
    return [each for node in nodes for each in (node, *added.get(node, ()))]


def _fits(body: Body, caller: Function, row: int, inlining: Inlining, setting: "Setting") -> bool:
    """The profile may be wrong about the call, and one FDE has one personality routine."""
    callee, permits = setting.functions[inlining.call.callee][0], setting.permits
    if inlining.call.is_guarded:
        is_call = caller.kinds[row] == x86.INDIRECT_CALL and may_guard_call(permits, caller, row)
    else:
        is_call = caller.kinds[row] == x86.CALL and caller.targets[row] == callee.start
        must_spill = setting.inlining.callees[callee.index].must_spill
        is_call = is_call and not (must_spill and has_data_below_stack(permits, callee))
    returns = caller.addresses[row] + caller.sizes[row] in caller.positions
    unwinds = (each.function.unwind for each in body.instances)
    return is_call and returns and _can_share_fde(*unwinds, callee.unwind)


def _can_share_fde(*unwinds: Unwind | None) -> bool:
    """Only an LSDA of the usual form is merged, and it lets exceptions through code without one."""
    known = [each for each in unwinds if each]
    if len(known) < len(unwinds) or len({each.personality for each in known} - {None}) > 1:
        return False
    return all(each.types.site_encoding == ULEB128 for each in known if each.sites) and (
        all(each.personality for each in known)
        or all(each.sites for each in known if each.personality)
    )


def _inline(body: Body, node: Node, row: int, inlining: Inlining, setting: "Setting") -> list[Node]:
    """Cut the node at the call. Returns what follows it: the callee, and the rest of the node."""
    context, site = len(body.instances) - 1, inlining.call.site
    plan = setting.inlining.callees[inlining.call.callee]
    instance, end = body.instances[context], site + node.function.sizes[row]
    before, after = cut_out(node, site, end)
    rest = replace(node, address=end, steps=after, label=0, resumes=site)
    nodes = make_nodes(instance, context, plan.blocks)
    connect(nodes)
    for each in nodes:
        block = instance.function.blocks[each.number]
        if block.exit == x86.RET and not instance.function.operation(block.end_index - 1).operands:
            each.steps = [*cut_out(each, block.last, block.end)[0], Return(block.last)]
            each.onward = Edge(end, rest, each.count)
    calls, register = instance.share * plan.entries, plan.register
    following = [*_inline_into(body, context, nodes, inlining.inner, setting), rest]
    if inlining.call.is_guarded:
        others = max(0.0, node.count - calls)
        call = Node(node.function, node.context, node.number, site, [Copy(site, end)], others)
        call.onward = Edge(end, rest, others)
        before.append(CallGuard(site, instance.function.start, call))
        following.append(call)
        register = R11 if plan.must_spill else register
    node.steps, node.taken = [*before, Enter(site, rest, register)], None
    node.onward = Edge(instance.function.start, nodes[0], calls)
    return following
