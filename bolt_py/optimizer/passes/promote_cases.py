"""Test for a dispatch's usual cases before its indirect jump, and branch to them directly.

The test compares the jump's own operand with a label, so a wrong guess only misses. A tested case
can be the fall-through, and in an inlined callee it stays in the inlined code.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.snippets import EQUAL
from bolt_py.ir.body import Body, CaseTest, Copy, Counts, Dispatch, Edge, Node, cut_out
from bolt_py.ir.fixups import Fixup, FixupKind, Space
from bolt_py.ir.function import Function
from bolt_py.optimizer.policy import Policy
from bolt_py.safety.cases import find_borrowable, may_test_target
from bolt_py.safety.permits import Permits
from bolt_py.safety.tables import find_editable

if TYPE_CHECKING:
    from bolt_py.optimizer.setting import Setting

MAX_CASES = 4
MIN_SHARE, MIN_INLINED_SHARE = 0.8, 0.4  # Of the runs that the tests before it have left.
RARE_SHARE = 1 / 500  # Of all the jump's runs.
HEAT = 0.1  # Of a hot block's count, from which a jump of the function itself is worth the bytes.


class Case(NamedTuple):
    label: int
    runs: int
    is_edited: bool  # The table's entry will lead to the label's copy.
    borrowed: tuple[int, int] | None


def choose_cases(
    permits: Permits,
    function: Function,
    counts: Counts,
    policy: Policy,
    number: int,
    is_inlined: bool,
) -> list[Case]:
    """For the block's jump, in the order of their tests."""
    block, left = function.blocks[number], counts.blocks[number]
    jump = block.end_index - 1
    tables = [table for table in function.tables if jump in table.jumps]
    if len(tables) != 1 or not policy.trusts_zero:
        return []
    runs = {label: counts.edges.get((number, label), 0) for label in tables[0].labels(function)}
    least_share, chosen = MIN_INLINED_SHARE if is_inlined else MIN_SHARE, []
    for label in sorted(runs, key=lambda label: (-runs[label], label))[:MAX_CASES]:
        if runs[label] <= max(least_share * left, RARE_SHARE * counts.blocks[number]):
            break
        chosen.append(label)
        left -= runs[label]
    if not chosen or not may_test_target(permits.program, function, block):
        return []
    borrowed = None if policy.has_low_addresses else find_borrowable(function, block)
    if not borrowed and not policy.has_low_addresses:
        return []
    edited = tables[0].targets[: find_editable(permits, function, tables[0]).length]
    return [Case(label, runs[label], label in edited, borrowed) for label in chosen]


def promote_cases(body: Body, setting: "Setting") -> None:
    if not any(instance.function.tables for instance in body.instances):
        return
    node_at = {(node.context, node.address): node for node in reversed(body.hot)}
    body.hot = [each for node in body.hot for each in _promote(body, node, node_at, setting)]


def _promote(
    body: Body, node: Node, node_at: dict[tuple[int, int], Node], setting: "Setting"
) -> list[Node]:
    """The node, with those that take over its jump."""
    function, counts, share = body.instances[node.context][:3]
    block, policy = function.blocks[node.number], setting.policy
    last = node.steps[-1] if block.exit == x86.INDIRECT_JMP and node.steps else None
    if type(last) is not Copy or last.end != block.end:
        return [node]
    if not node.context and node.count < HEAT * policy.hot_count:
        return [node]
    clones = [step for step in node.steps if type(step) is Dispatch]
    if any(step.checks_base for step in clones):  # That guard may use the borrowed register.
        return [node]
    kind = FixupKind.ABS32 if policy.has_low_addresses else FixupKind.REL32
    nodes = [node]
    for case in choose_cases(
        setting.permits, function, counts, policy, node.number, node.context > 0
    ):
        if not (target := node_at.get((node.context, case.label))):
            continue
        label = Fixup(Space.CODE if clones or case.is_edited else Space.OLD, case.label, kind)
        runs = min(node.count, share * case.runs)
        jump = [Copy(block.last, block.end)]
        rest = replace(node, address=block.last, steps=[*jump], label=0, resumes=0)
        rest.count -= runs
        before = cut_out(node, block.last, block.end)[0]
        node.steps = [*before, CaseTest(block.last, label, case.borrowed)]
        node.condition, node.taken = EQUAL, Edge(case.label, target, runs)
        node.onward = Edge(block.last, rest, rest.count)
        nodes.append(node := rest)
    return nodes
