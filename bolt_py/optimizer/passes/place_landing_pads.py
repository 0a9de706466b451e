"""Give every call site a landing pad that lies above it.

Compilers write LSDAs with no base for their pads, and small runtimes read no others. A pad is then
a positive distance from the start of the FDE. One that lies lower, or stays in the old body, is
reached through a stub at the end of the function's code.
"""

from bisect import bisect_right

from bolt_py.ir.body import Body
from bolt_py.ir.function import Function
from bolt_py.optimizer.setting import Setting

UNWOUND_HEAT = 100  # A landing costs as much as running this many blocks, at least.


def place_landing_pads(body: Body, setting: Setting) -> None:
    if not any(each.function.unwind and each.function.unwind.sites for each in body.instances):
        return
    passed = set()
    node_at = {node.label: node for node in body.nodes}
    for node in body.nodes:
        passed.add(node)
        block = node.function.blocks[node.number]
        pads = _pads_of(node.function, block.start, block.end)
        if node.needs_jump:
            owner, origin = node.jump_origin
            pads += _pads_of(owner.function, origin, origin)
        for pad in pads:
            own = node_at.get(pad)
            is_above = own is not None and own not in passed
            body.landings[pad] = own if is_above and body.landings.get(pad, own) else None
    counts, function = body.counts, body.function
    landings = sum(counts.blocks[function.block_at[pad]] for pad in function.landing_pads)
    body.is_often_unwound = UNWOUND_HEAT * landings >= setting.policy.hot_count


def _pads_of(function: Function, first: int, last: int) -> list[int]:
    """Those of the call sites that hold any address from `first` to `last`."""
    if not (unwind := function.unwind):
        return []
    pads, index = [], bisect_right(unwind.site_ends, first)
    while index < len(unwind.sites) and unwind.sites[index].start <= last:
        pads.append(unwind.sites[index].landing_pad)
        index += 1
    return [pad for pad in pads if pad]
