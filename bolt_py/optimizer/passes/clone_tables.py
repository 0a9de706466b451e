"""Give the copy a table of its own where the old one may not be edited."""

from dataclasses import replace

from bolt_py.ir.body import Body, Clone, Copy, Dispatch, cut_out
from bolt_py.lift.liveness import FlagLiveness
from bolt_py.optimizer.setting import Setting
from bolt_py.safety.tables import find_clonable, find_editable


def clone_tables(body: Body, setting: Setting) -> None:
    function, permits = body.function, setting.permits
    if not function.tables:
        return
    flags = FlagLiveness(permits.program, function)
    last_nodes = {node.number: node for node in body.hot if not node.context and not node.onward}
    ran = {node.label for node in body.hot}
    for table in function.tables:
        used = max((n for n, target in enumerate(table.targets, 1) if target in ran), default=0)
        if used <= find_editable(permits, function, table).length:
            continue
        clone = Clone(table, used)
        for row in sorted(table.loads):
            node = last_nodes.get(function.block_numbers[row])
            if not node or not (permit := find_clonable(permits, function, table, row, flags)):
                continue
            site, end = function.addresses[row], function.blocks[node.number].end
            before, after = cut_out(node, site, site + function.sizes[row])
            otherwise = replace(
                node, address=site, steps=[Copy(site, end)], count=0, label=0, resumes=0
            )
            node.steps = [
                *before,
                Dispatch(site, permit.memory, clone, permit.checks_base, otherwise),
                *after,
            ]
            body.cold.append(otherwise)
            del last_nodes[node.number]
            if not body.clones or body.clones[-1] is not clone:
                body.clones.append(clone)
