"""Give every call site a landing pad that lies above it.

Compilers write LSDAs with no base for their pads, and small runtimes read no others. A pad is then
a positive distance from the start of the FDE. One that lies lower, or stays in the old body, is
reached through a stub at the end of the function's code.
"""

from bisect import bisect_right

from bolt_py.ir.body import Body
from bolt_py.optimizer.setting import Setting

UNWOUND_HEAT = 100  # A landing costs as much as running this many blocks, at least.


def place_landing_pads(body: Body, setting: Setting) -> None:
    if not any(each.function.unwind and each.function.unwind.sites for each in body.instances):
        return
    passed = set()
    node_at = {node.label: node for node in body.nodes}
    for node in body.nodes:
        passed.add(node)
        if not (unwind := node.function.unwind):
            continue
        block = node.function.blocks[node.number]
        index = bisect_right(unwind.site_ends, block.start)
        while index < len(unwind.sites) and unwind.sites[index].start <= block.end:
            if pad := unwind.sites[index].landing_pad:
                own = node_at.get(pad)
                is_above = own is not None and own not in passed
                body.landings[pad] = own if is_above and body.landings.get(pad, own) else None
            index += 1
    counts, function = body.counts, body.function
    landings = sum(counts.blocks[function.block_at[pad]] for pad in function.landing_pads)
    body.is_often_unwound = UNWOUND_HEAT * landings >= setting.policy.hot_count
