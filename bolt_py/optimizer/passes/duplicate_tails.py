"""Copy a short path in place of a hot jump to it. A dispatch gains a history of its own."""

from dataclasses import replace

from bolt_py.ir.body import Body, Copy, Edge, Node, Return
from bolt_py.optimizer.setting import Setting

SHORT_TAIL, LONG_TAIL = 24, 64  # Bytes that may be duplicated to save a hot jump.
LONG_TAIL_HEAT = 4  # How much hotter than "hot" a jump must be for a long tail.


def duplicate_tails(body: Body, setting: Setting) -> None:
    hot_count = setting.policy.hot_count
    following: dict[Node, Node | None] = dict(zip(body.hot, [*body.hot[1:], None]))
    order = []
    for node, after in following.items():
        order.append(node)
        if node.count < hot_count:
            continue
        jump = node.exits(after)[1]
        if jump and jump.node is not after and jump.count >= hot_count:
            room = LONG_TAIL if jump.count >= LONG_TAIL_HEAT * hot_count else SHORT_TAIL
            order += _duplicate(jump, _find_tail(jump, after, following, room))
    body.hot = order


def _find_tail(
    jump: Edge, after: Node | None, following: dict[Node, Node | None], room: int
) -> list[Node]:
    """The likely path from the jump up to where it would be left by a jump anyway."""
    tail: list[Node] = []
    node = jump.node
    while node is not None and node in following:
        room -= node.size
        is_plain = not node.onward or all(type(step) in (Copy, Return) for step in node.steps)
        if room < 0 or node in tail or not is_plain or node.count <= jump.count / 2:
            break
        tail.append(node)
        likely, other, _ = node.exits(None)
        if other is None:
            return tail
        target = (likely or other).node
        if (after and target is after) or target is not following[node]:
            return tail if likely or (after and target is after) else []
        node = target
    return []


def _duplicate(jump: Edge, tail: list[Node]) -> list[Node]:
    """The duplicates take the runs that came by the jump."""
    twins, way_in = [], jump
    for node in tail:
        share = min(1.0, way_in.count / node.count) if node.count else 0.0
        likely = node.exits(None)[0] or node.onward
        twin = replace(node, steps=node.steps.copy(), count=share * node.count, label=0, resumes=0)
        twin.taken, twin.onward = (
            e and Edge(e.address, e.node, share * e.count) for e in (node.taken, node.onward)
        )
        next_way = twin.taken if likely is node.taken else twin.onward
        way_in.node = twin
        node.count -= twin.count
        for edge in node.edges:
            edge.count *= 1 - share
        twins.append(twin)
        way_in = next_way or way_in
    return twins
