"""Make calls and tail calls of PLT stubs through the stubs' slots."""

from bisect import bisect_left

from bolt_py.arch.x86 import decode as x86
from bolt_py.ir.body import Body, Copy, GotCall, Step
from bolt_py.optimizer.setting import Setting


def bypass_plt(body: Body, setting: Setting) -> None:
    slots = setting.permits.program.regions.got_slots
    functions = {each.function.index: each.function for each in body.instances}
    sites = {
        index: sorted(
            (function.addresses[row], function.sizes[row], slots[function.targets[row]])
            for row in function.calls
            if function.targets[row] in slots and function.kinds[row] == x86.CALL
        )
        for index, function in functions.items()
    }
    for node in body.nodes:
        if own := sites[node.function.index]:
            node.steps = [new for step in node.steps for new in _split(step, own)]
        if node.needs_jump and node.onward and node.onward.address in slots:
            block = node.function.blocks[node.number]
            if block.exit == x86.JMP and block.target == node.onward.address:
                node.steps.append(GotCall(block.last, slots[block.target], True))
                node.onward, node.needs_jump = None, False


def _split(step: Step, sites: list[tuple[int, int, int]]) -> list[Step]:
    if type(step) is not Copy:
        return [step]
    steps: list[Step] = []
    start = step.start
    if not (own := sites[bisect_left(sites, (start,)) : bisect_left(sites, (step.end,))]):
        return [step]
    for site, size, slot in own:
        steps += [Copy(start, site), GotCall(site, slot, False)]
        start = site + size
    return [*steps, Copy(start, step.end)]
