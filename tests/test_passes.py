"""Each pass: a small function and its counts in, the planned graph out."""

import pytest
from assembly import PIE, Assembled

from bolt_py.arch.x86.operands import R11, RAX, RDX
from bolt_py.ir.body import CaseTest, Copy, Counts, Enter
from bolt_py.ir.fixups import Fixup, Space
from bolt_py.optimizer import call_graph, functions
from bolt_py.optimizer.budget import Allotment
from bolt_py.optimizer.call_graph import Call, Callee, InliningPlan, plan_inlining
from bolt_py.optimizer.pass_list import PASSES
from bolt_py.optimizer.passes import inline_hot_calls
from bolt_py.optimizer.passes.align_hot_code import LOOP_ALIGNMENT
from bolt_py.optimizer.passes.place_landing_pads import place_landing_pads
from bolt_py.optimizer.passes.promote_cases import promote_cases
from bolt_py.optimizer.passes.settle_branches import settle_branches
from bolt_py.optimizer.policy import Policy
from bolt_py.optimizer.setting import Setting
from bolt_py.options import OptimizeOptions

TEST = "cmp $1000, %edi"  # It is as long as an entry jump.
TABLE = "distances 1f, 2f, 3f; 1: inc %eax; ret; 2: dec %eax; ret; 3: neg %eax; ret"
FUNCTIONS = {
    "diamond": f"{TEST}; je 1f; inc %eax; jmp 2f; 1: dec %eax; 2: neg %eax; ret",
    "long_join": f"{TEST}; je 1f; inc %eax; jmp 2f; 1: dec %eax; 2: .rept 40; neg %eax; .endr; ret",
    "short_head": "test %edi, %edi; jne 1f; inc %eax; ret; 1: dec %eax; ret",
    "looping": f"{TEST}; je 1f; inc %eax; 1: dec %edi; jne 1b; ret",
    "chained": f"{TEST}; je 1f; ret; 1: jmp 2f; 2: jmp 3f; 3: inc %eax; ret",
    "unchecked": f"dispatch; {TABLE}",
    "checked": f"cmp $2, %rdi; ja 3f; dispatch; {TABLE}",
    "imports": "push %rax; call getpid@PLT; call main; pop %rax; jmp getuid@PLT",
    "pad_after": f"0: {TEST}; call main; 1: ret; 2: ud2; lsda 0, 1b-0b, 2b-0b, 0",
    "pad_before": f"0: {TEST}; 1: dec %edi; jmp 2f; 2: call main; 3: ret; lsda 2b-0b, 5, 1b-0b, 0",
    "leaf": "mov $1, %eax; test %edi, %edi; je 1f; ret; 1: neg %eax; ret",
    "calls": "push %rbx; call leaf; pop %rbx; ret",
    "calls_pointer": "push %rbx; call *%rsi; pop %rbx; ret",
    "calls_with_pad": "0: push %rbx; call leaf; pop %rbx; ret; 1: ud2; lsda 0, 1b-0b, 1b-0b, 0",
    "calls_other": "push %rbx; call main; pop %rbx; ret",
}
TAKEN = {(0, 2): 100, (2, 3): 100}
MOSTLY_TAKEN = {(0, 1): 20, (1, 3): 20, (0, 2): 80, (2, 3): 80}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return Assembled(tmp_path_factory.mktemp("passes"), FUNCTIONS, *PIE)


def counted(app, name, edges):
    """The function is entered 100 times. `edges` has counts by pairs of blocks."""
    function = app.lift(name)
    blocks = [100] + [0] * (len(function.blocks) - 1)
    for (_, target), count in edges.items():
        blocks[target] += count
    by_address = {(a, function.blocks[b].start): count for (a, b), count in edges.items()}
    return function, Counts(blocks, by_address, entries=100)


@pytest.fixture
def plan(app, monkeypatch):
    def plan(name, edges, last, whole=False, hot_count=10, inlining=None, **options):
        """The body after the pass that is named `last`."""
        end = [each.__name__ for each in PASSES].index(last) + 1
        monkeypatch.setattr(functions, "PASSES", PASSES[:end])
        index = app.index(name)
        lifted = {app.index("leaf"): counted(app, "leaf", {(0, 1): 100})}
        setting = Setting(
            app.permits,
            Policy(OptimizeOptions(**options), False, hot_count),
            inlining or InliningPlan(),
            Allotment(1 << 20, 1 << 20, False, 1 << 20, [index], {index} if whole else set()),
            lifted | {index: counted(app, name, edges)},
        )
        return functions.plan_body(index, setting)

    return plan


def name_of(node):
    """Its block. A callee's has a star, and any node but the block's first has a prime."""
    is_first = node.label or (node.context and not node.resumes)
    return f"{'*' * node.context}{node.number}" + ("" if is_first else "'")


def describe(nodes):
    """Each node, its steps other than copies, and where it branches to and goes on."""
    lines = []
    for node in nodes:
        words = [name_of(node), *(type(s).__name__ for s in node.steps if type(s) is not Copy)]
        ways = [name_of(edge.node) if edge.node else "old" for edge in node.edges]
        lines.append(" ".join(words + [">"] * bool(ways) + ways + ["jump"] * node.needs_jump))
    return lines


@pytest.mark.parametrize(
    ("options", "hot", "cold"),
    [
        ({}, ["0 > 2 old", "2 > 3", "3"], []),
        ({"whole": True}, ["0 > 2 1", "2 > 3", "3"], ["1 > 3"]),
        ({"split_functions": False}, ["0 > 2 1", "1 > 3", "2 > 3", "3"], []),
        ({"split_all_cold": False}, ["0 > 2 1", "1 > 3", "2 > 3", "3"], []),
    ],
)
def test_where_a_block_that_did_not_run_goes(plan, options, hot, cold):
    body = plan("diamond", TAKEN, "add_unrun_blocks", **options)
    assert (describe(body.hot), describe(body.cold)) == (hot, cold)


def test_a_block_under_the_entry_jump_is_added(plan):
    assert describe(plan("short_head", {(0, 2): 100}, "add_unrun_blocks").cold) == ["1"]


@pytest.mark.parametrize(("trips", "cold"), [(100, []), (100_000, ["1 > 2"])])
def test_a_block_before_a_long_loop_is_added(plan, trips, cold):
    body = plan("looping", {(0, 2): 100, (2, 2): trips, (2, 3): 100}, "add_unrun_blocks")
    assert describe(body.cold) == cold


def inlining_leaf(app, caller, is_guarded, register=RAX):
    call = Call(app.symbols[caller] + 1, app.index("leaf"), 100, is_guarded)
    callee = Callee([0, 1], 10, 100, register, register is None)
    return plan_inlining({app.index(caller): [call]}, {call.callee: callee}, 0)


def registers(body):
    return [step.register for node in body.hot for step in node.steps if type(step) is Enter]


def test_a_call_is_inlined_without_the_callees_rare_blocks(app, plan):
    body = plan("calls", {}, "inline_hot_calls", inlining=inlining_leaf(app, "calls", False))
    assert describe(body.hot) == ["0 Enter > *0", "*0 > old *1", "*1 Return > 0'", "0'"]
    assert registers(body) == [RAX]


def test_an_indirect_call_is_inlined_behind_a_guard(app, plan):
    inlining = inlining_leaf(app, "calls_pointer", True, None)
    body = plan("calls_pointer", {}, "order_blocks", inlining=inlining)
    assert describe(body.hot) == ["0 CallGuard Enter > *0", "*0 > old *1", "*1 Return > 0'", "0'"]
    assert (describe(body.cold), registers(body)) == (["0' > 0'"], [R11])


@pytest.mark.parametrize(
    ("name", "is_guarded"), [("calls_other", False), ("calls_pointer", False), ("calls", True)]
)
def test_a_profile_that_is_wrong_about_a_call_inlines_nothing(app, plan, name, is_guarded):
    body = plan(name, {}, "inline_hot_calls", inlining=inlining_leaf(app, name, is_guarded))
    assert describe(body.hot) == ["0"]


def test_an_unchecked_table_is_cloned_up_to_its_last_hot_case(plan):
    body = plan("unchecked", {(0, 1): 50, (0, 2): 50}, "clone_tables")
    assert (describe(body.hot), describe(body.cold)) == (["0 Dispatch", "1", "2"], ["0'"])
    assert [clone.length for clone in body.clones] == [2]


def test_a_checked_table_needs_no_clone(plan):
    body = plan("checked", {(0, 1): 100, (1, 2): 50, (1, 3): 50}, "clone_tables")
    assert (describe(body.nodes), body.clones) == (["0 > old 1", "1", "2", "3"], [])


@pytest.mark.parametrize(
    ("runs", "nodes"),
    [
        ((50, 50), ["1", "2", "3"]),
        ((100, 0), ["1 CaseTest > 2 1'", "1'", "2"]),
        ((10, 90), ["1 CaseTest > 3 1'", "1' CaseTest > 2 1'", "1'", "2", "3"]),
    ],
)
def test_only_cases_that_dominate_are_tested_for(plan, runs, nodes):
    body = plan("checked", {(0, 1): 100, (1, 2): runs[0], (1, 3): runs[1]}, "promote_cases")
    assert describe(body.hot)[1:] == nodes


@pytest.mark.parametrize(("name", "case"), [("checked", (1, 2)), ("unchecked", (0, 1))])
def test_a_case_is_compared_as_its_table_or_the_clone_will_have_it(plan, name, case):
    body = plan(name, {(0, 1): 100, case: 100}, "promote_cases")
    (test,) = (step for node in body.hot for step in node.steps if type(step) is CaseTest)
    assert test.label == Fixup(Space.CODE, body.function.blocks[case[1]].start)
    assert test.borrowed == (RDX, body.function.tables[0].address)


@pytest.mark.parametrize(("has_data", "pushes"), [(False, [None]), (True, [])])
def test_a_push_spills_only_where_no_data_lies(app, plan, monkeypatch, has_data, pushes):
    monkeypatch.setattr(inline_hot_calls, "has_data_below_stack", lambda *_: has_data)
    inlining = inlining_leaf(app, "calls", False, None)
    assert registers(plan("calls", {}, "inline_hot_calls", inlining=inlining)) == pushes


def test_a_chain_of_jumps_is_shortened(plan):
    body = plan("chained", {(0, 2): 100, (2, 3): 100, (3, 4): 100}, "shorten_jump_chains")
    assert describe(body.nodes) == ["0 > 4 old", "4"]


@pytest.mark.parametrize(("how", "order"), [("ext-tsp", [0, 2, 3, 1]), ("none", [0, 1, 2, 3])])
def test_the_hot_path_comes_first(plan, how, order):
    body = plan("diamond", MOSTLY_TAKEN, "order_blocks", reorder_blocks=how)
    assert [node.number for node in body.hot] == order


def test_a_short_tail_is_duplicated_with_its_share_of_the_counts(plan):
    body = plan("diamond", MOSTLY_TAKEN, "duplicate_tails")
    assert describe(body.hot) == ["0 > 2 1", "2 > 3", "3", "1 > 3'", "3'"]
    assert [node.count for node in body.hot] == [100, 80, 80, 20, 20]


@pytest.mark.parametrize(("name", "hot_count"), [("diamond", 21), ("long_join", 10)])
def test_a_cool_jump_or_a_long_tail_is_not(plan, name, hot_count):
    body = plan(name, MOSTLY_TAKEN, "duplicate_tails", hot_count=hot_count)
    assert describe(body.hot) == ["0 > 2 1", "2 > 3", "3", "1 > 3"]


def test_a_condition_is_turned_and_the_remaining_jump_is_marked(plan):
    body = plan("long_join", MOSTLY_TAKEN, "settle_branches")
    assert describe(body.hot) == ["0 > 1 2", "2 > 3", "3", "1 > 3 jump"]
    assert body.hot[0].condition == body.function.blocks[0].condition ^ 1


def test_calls_and_tail_calls_of_stubs_use_their_slots(app, plan):
    body, regions = plan("imports", {}, "bypass_plt"), app.program.regions
    assert describe(body.nodes) == ["0 GotCall GotCall"]
    slots = [regions.got_slots[regions.address_of(f"{name}@PLT")] for name in ("getpid", "getuid")]
    found = [(step.slot, step.is_tail) for step in body.hot[0].steps if type(step) is not Copy]
    assert found == list(zip(slots, [False, True]))


@pytest.mark.parametrize(
    ("trips", "hot_count", "entry", "top"),
    [(1000, 10, 64, LOOP_ALIGNMENT), (1000, 500, 16, LOOP_ALIGNMENT), (100, 10, 64, None)],
)
def test_hot_entries_and_long_loops_are_aligned(plan, trips, hot_count, entry, top):
    edges = {(0, 2): 100, (2, 2): trips, (2, 3): 100}
    body = plan("looping", edges, "align_hot_code", hot_count=hot_count)
    assert (body.alignment, [node.alignment for node in body.hot]) == (entry, [None, top, None])


@pytest.mark.parametrize(
    ("name", "edges", "whole", "landing"),
    [
        ("pad_after", {}, True, "1"),
        ("pad_after", {}, False, None),
        ("pad_before", {(0, 1): 100, (1, 2): 100}, True, None),
    ],
)
def test_a_pad_needs_a_stub_unless_its_copy_follows_the_call(plan, name, edges, whole, landing):
    body = plan(name, edges, "place_landing_pads", whole)
    (pad,) = body.function.landing_pads
    assert {at: node and name_of(node) for at, node in body.landings.items()} == {pad: landing}


def test_a_pad_needs_a_stub_if_an_inlined_return_follows_it(app, plan):
    inlining = inlining_leaf(app, "calls_with_pad", False)
    body = plan("calls_with_pad", {}, "inline_hot_calls", whole=True, inlining=inlining)
    (returning,) = (node for node in body.hot if node.context and node.onward.node.resumes)
    body.hot.remove(returning)
    body.cold.append(returning)
    setting = Setting(app.permits, Policy(OptimizeOptions(), False, 10), inlining, None)
    for change in (settle_branches, place_landing_pads):
        change(body, setting)
    assert list(body.landings.values()) == [None]


def test_a_case_is_tested_for_though_a_hotter_one_has_no_copy(app, plan):
    body = plan("checked", {(0, 1): 100, (1, 2): 90, (1, 3): 10}, "clone_tables")
    del body.hot[2]
    promote_cases(body, Setting(app.permits, Policy(OptimizeOptions(), False, 10), None, None))
    assert describe(body.hot)[1:] == ["1 CaseTest > 3 1'", "1'", "3"]


SMALL = Callee([0], 10, 1000, RAX, False)


def choose(calls, callees, least_gain=1):
    """`calls` has callees and counts by caller. Returns the plan, and its sites as nested dicts."""

    def tree(sites):
        return {each.call.callee: tree(each.inner) for each in sites}

    listed = {
        caller: [Call(site, callee, count, False) for site, (callee, count) in enumerate(own)]
        for caller, own in calls.items()
    }
    found = plan_inlining(listed, callees, least_gain)
    return found, {caller: tree(sites) for caller, sites in found.sites.items() if sites}


def test_only_a_site_that_pays_for_its_bytes_is_chosen():
    found, sites = choose({0: [(1, 500), (2, 5), (3, 500)]}, {1: SMALL, 2: SMALL})
    assert sites == {0: {1: {}}}
    assert (found.shares[1], found.added) == (0.5, {0: 10 + call_graph.SITE_BYTES})


def test_a_large_callee_is_inlined_only_where_its_own_copy_turns_cold():
    large = SMALL._replace(size=2000)
    assert choose({0: [(1, 950), (2, 850)]}, {1: large, 2: large})[1] == {0: {1: {}}}


def test_callers_take_their_callees_sites_with_them():
    found, sites = choose({1: [(2, 1000)], 0: [(1, 1000)]}, {1: SMALL, 2: SMALL})
    assert (sites, found.needed_by(0)) == ({0: {1: {2: {}}}}, {1, 2})
    assert found.shares[1] == found.shares[2] == 0


def test_a_cycle_is_not_unrolled():
    assert choose({0: [(0, 1000), (1, 1000)], 1: [(0, 1000)]}, {0: SMALL, 1: SMALL})[1] == {
        0: {1: {}}
    }


def test_depth_is_bounded():
    found, _ = choose({n: [(n + 1, 1000)] for n in range(20)}, dict.fromkeys(range(21), SMALL))
    assert found.needed_by(0) == set(range(1, call_graph.MAX_DEPTH + 1))


def test_short_room_goes_to_the_best_site():
    half = SMALL._replace(size=call_graph.MAX_ADDED_BYTES // 2)
    assert choose({0: [(1, 300), (2, 600)]}, {1: half, 2: half}, 0)[1] == {0: {2: {}}}


def test_a_push_that_must_spill_needs_a_hotter_site():
    callees = {1: SMALL, 2: SMALL._replace(register=None, must_spill=True)}
    assert choose({0: [(1, 40), (2, 40)]}, callees)[1] == {0: {1: {}}}
    found, sites = choose({0: [(2, 100)]}, callees)
    assert (sites, found.added[0]) == (
        {0: {2: {}}},
        10 + call_graph.SITE_BYTES + call_graph.SPILL_BYTES,
    )
