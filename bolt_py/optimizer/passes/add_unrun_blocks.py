"""Copy those blocks that did not run which must not, or should not, stay in the old body."""

import networkx as nx

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.encode import JUMP_SIZE
from bolt_py.ir.body import Body, connect, make_nodes
from bolt_py.ir.function import Function
from bolt_py.optimizer.setting import Setting

LONG_RUNNING = 64  # Runs of a block for each call, from which its loop must not be left behind.
SMALL_COLD_SIZE = 16
ANYWHERE = -1  # A node of the graph that stands for many.


def add_unrun_blocks(body: Body, setting: Setting) -> None:
    function, options, blocks = body.function, setting.policy.options, body.function.blocks
    present = {node.number for node in body.hot}
    is_uncounted = has_only_calls_counted(body, setting)
    keeps_all = is_uncounted or not options.split_functions
    is_whole = function.index in setting.allotment.whole
    wanted: set[int] = set()
    near: set[int] = set()
    if len(present) < len(blocks):
        if is_whole or keeps_all or not options.split_eh or not options.split_all_cold:
            reached = _reached(body.function)
            near = {
                number
                for number in reached
                if keeps_all
                or (not options.split_eh and blocks[number].start in function.landing_pads)
                or (
                    not options.split_all_cold
                    and blocks[number].end - blocks[number].start <= SMALL_COLD_SIZE
                )
            }
            wanted = reached if is_whole else near.copy()
        if not is_whole:
            wanted |= _before_long_loops(body, present)
        overwritten = range(body.entry_site, body.entry_site + JUMP_SIZE)  # There is no going back.
        wanted.update(
            n for n, block in enumerate(blocks[: JUMP_SIZE + 1]) if block.start in overwritten
        )
    for node in make_nodes(body.instances[0], 0, sorted(wanted - present)):
        (body.hot if node.number in near else body.cold).append(node)
    if near:
        body.hot.sort(key=lambda node: node.number)
    connect(body.nodes)


def has_only_calls_counted(body: Body, setting: Setting) -> bool:
    """As for a function that LLVM could not instrument."""
    return (
        setting.policy.trusts_zero
        and not body.counts.edges
        and body.function.blocks[0].exit == x86.JCC
    )


def _reached(function: Function) -> set[int]:
    """All but the padding that nothing runs into or jumps to."""
    blocks = function.blocks
    entered = {block.target for block in blocks} | {b.end for b in blocks if b.falls_through}
    entered.update(*(jump.targets for jump in function.jumps.values()), function.landing_pads)
    return {n for n, block in enumerate(blocks) if not block.is_padding or block.start in entered}


def _before_long_loops(body: Body, present: set[int]) -> set[int]:
    """Execution that enters the old body stays there, so blocks that lead to a long loop move."""
    threshold = LONG_RUNNING * max(1, body.counts.entries)
    if not (heavy := [n for n in present if body.counts.blocks[n] >= threshold]):
        return set()
    graph = body.function.graph()
    graph.add_edges_from((number, ANYWHERE) for number in heavy)
    leading = nx.ancestors(graph, ANYWHERE)
    return {
        n
        for n in leading
        if n in present or not body.function.blocks[n].is_padding or graph.in_degree(n)
    }
