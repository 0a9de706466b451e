"""A few lines of assembly in; the whole graph, the tables or the traits out."""

import pytest
from assembly import FIXED, Assembled

from bolt_py.ir.reasons import Doubt, Reason
from bolt_py.lift.liveness import FlagLiveness
from bolt_py.lift.traits import Trait

CASES = "1: inc %eax; ret; 2: dec %eax; ret; 3: neg %eax; ret"
CASE_BLOCKS = ["inc ret", "dec ret", "neg ret"]
# Each block is its instructions, and then the blocks that it leads to.
GRAPHS = {
    "straight": ("inc %eax; call main; call *%rdi; ret", ["inc call call ret"]),
    "diamond": (
        "test %edi, %edi; je 1f; inc %eax; jmp 2f; 1: dec %eax; 2: ret",
        ["test je > 2 1", "inc jmp > 3", "dec > 3", "ret"],
    ),
    "looping": ("inc %eax; 1: dec %edi; jne 1b; ret", ["inc > 1", "dec jne > 1 2", "ret"]),
    "tail_calls": ("test %edi, %edi; je main; jmp main", ["test je > 1", "jmp"]),
    "padded": ("jmp 1f; nop; nop; 1: ret", ["jmp > 2", "nop nop > 2", "ret"]),
    "entered": ("inc %eax; .Lside: dec %eax; ret", ["inc > 1", "dec ret"]),
    "enters": ("jmp .Lside", ["jmp"]),
    "switch": (
        f"cmp $2, %edi; ja 3f; dispatch; distances 2f, 1f, 2f; {CASES}",
        ["cmp ja > 4 1", "lea movsxd add jmp > 2 3", *CASE_BLOCKS],
    ),
    "absolute": (
        f"jmp *8f(,%rdi,8); addresses .rodata, 1f, 3f; {CASES}",
        ["jmp > 1 3", *CASE_BLOCKS],
    ),
    "through_pointer": ("mov (%rdi), %rax; jmp *%rax; inc %eax; ret", ["mov jmp", "inc ret"]),
    "computed": (f"add %rsi, %rdi; jmp *%rdi; {CASES}", ["add jmp > 1 2 3", *CASE_BLOCKS]),
    "cleans_up": (
        "0: call main; 1: inc %eax; 2: dec %eax; ret; lsda 0, 1b-0b, 2b-0b, 0",
        ["call inc > 1", "dec ret"],
    ),
    "split": (
        "test %edi, %edi; je split.cold; .Lback: ret",
        ["test je > 2 1", "ret", "inc jmp > 1"],
    ),
}
DOUBTS = {
    "holds_data": ("ret; .byte 6, 7", Reason.DATA_IN_CODE, 1),
    "overlaps": ("jmp 1f + 1; 1: mov $0xc3, %eax; ret", Reason.JUMP_INTO_INSTRUCTION, 3),
    "counts_down": ("inc %eax; 1: loop 1b; ret", Reason.RIGID, 2),
    "joins_at_lock": (
        "jc 1f; je 2f; 1: lock; 2: incl (%rdi); ret",
        Reason.JUMP_INTO_INSTRUCTION,
        5,
    ),
}
SEES, CHANGES, BALANCED = (
    Trait.SEES_RETURN | Trait.WALKS_FRAMES,
    Trait.CHANGES_RETURN,
    Trait.BALANCED,
)
TRAITS = {
    "saves": (
        "push %rbx; sub $16, %rsp; mov 8(%rsp), %rax; add $16, %rsp; pop %rbx; ret",
        BALANCED,
    ),
    "has_arguments": ("mov 8(%rsp), %rax; mov %rax, -8(%rsp); ret", BALANCED),
    "allocates": ("push %rbp; mov %rsp, %rbp; sub %rdi, %rsp; call main; leave; ret", BALANCED),
    "peeks": ("mov (%rsp), %rax; ret", SEES | BALANCED),
    "peeks_deeper": ("push %rbx; mov 8(%rsp), %rax; pop %rbx; ret", SEES | BALANCED),
    "peeks_by_frame": ("push %rbp; mov %rsp, %rbp; mov 8(%rbp), %rax; leave; ret", SEES | BALANCED),
    "walks": (
        "push %rbp; mov %rsp, %rbp; mov (%rbp), %rax; leave; ret",
        Trait.WALKS_FRAMES | Trait.HAS_PATHS | BALANCED,
    ),
    "skips": ("addq $4, (%rsp); ret", SEES | CHANGES | BALANCED),
    "jumps_by_return": ("push %rdi; ret", 0),
    "pushes_sometimes": ("je 1f; push %rax; 1: ret", 0),
    "switches_stacks": ("mov %rdi, %rsp; ret", 0),
    "traps": ("ud2", BALANCED | Trait.DEAD_END),
    "reads_context": ("mov 0xa8(%rdx), %rax; ret", BALANCED | Trait.NAMES_PC_FIELD),
    "reads_stack": ("mov 0xa8(%rsp), %rax; ret", BALANCED),
}
OTHERS = {
    "split.cold": "inc %eax; jmp .Lback",
    "locks": "test %esi, %esi; je 1f; lock; 1: incl (%rdi); ret",
    "hands_out": f"lea 8f(%rip), %rcx; mov %rcx, (%rsi); jmp *(%rcx,%rdi,8);"
    f"addresses .rodata, 1f, 2f; {CASES}",
    "compares": "cmp %esi, %edi; je 1f; mov %esi, %eax; jl 2f; 1: add %edi, %eax; 2: ret",
}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    functions = {name: row[0] for name, row in (GRAPHS | DOUBTS | TRAITS).items()} | OTHERS
    return Assembled(tmp_path_factory.mktemp("lift"), functions, *FIXED)


def describe(function):
    graph, lines = function.graph(), []
    for number, block in enumerate(function.blocks):
        words = [function.operation(r).mnemonic for r in range(block.first_index, block.end_index)]
        if successors := list(graph.successors(number)):
            words += [">", *map(str, successors)]
        lines.append(" ".join(words))
    return lines


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(app, name):
    assert describe(app.lift(name)) == GRAPHS[name][1]


def test_a_block_ends_before_its_jump_or_padding(app):
    sizes = [block.body_end - block.start for block in app.lift("diamond").blocks]
    assert sizes == [2, 2, 2, 1]
    assert [block.is_padding for block in app.lift("padded").blocks] == [False, True, False]


def test_calls_and_landing_pads(app):
    assert app.lift("straight").calls == [1, 2]
    function = app.lift("cleans_up")
    assert function.landing_pads == {function.blocks[1].start}


def test_a_profile_can_only_split_blocks_at_instructions(app):
    start = app.symbols["straight"]
    assert describe(app.lift("straight", [start + 1, start + 2])) == ["inc > 1", "call call ret"]


@pytest.mark.parametrize(
    ("name", "size", "blocks", "users", "loads", "jumps"),
    [("switch", 4, [3, 2, 3], [2], [3], {5}), ("absolute", 8, [1, 3], [0], [0], {0})],
)
def test_table(app, name, size, blocks, users, loads, jumps):
    function = app.lift(name)
    (table,) = function.tables
    assert (table.entry_size, [function.block_at[at] for at in table.targets]) == (size, blocks)
    assert (table.users, list(table.loads), table.jumps, table.leak) == (users, loads, jumps, 0)


def test_a_table_whose_address_is_stored_leaks(app):
    function = app.lift("hands_out")
    assert [table.leak for table in function.tables] == [function.addresses[1]]


def test_only_a_computed_jump_is_unresolved(app):
    names = "switch", "through_pointer", "computed"
    found = [jump.unresolved for name in names for jump in app.lift(name).jumps.values()]
    assert found == [False, False, True]


def test_a_jump_over_a_lock_prefix_is_copied_with_its_instruction(app):
    function = app.lift("locks")
    (block,) = function.blocks
    assert (block.start, block.body_end) == (function.start, function.parts[0].end)


@pytest.mark.parametrize("name", DOUBTS)
def test_what_cannot_be_lifted(app, name):
    _, reason, offset = DOUBTS[name]
    with pytest.raises(Doubt) as caught:
        app.lift(name)
    assert caught.value.pin[:2] == (reason, app.symbols[name] + offset)


@pytest.mark.parametrize("name", TRAITS)
def test_traits(app, name):
    assert Trait(int(app.program.survey.traits[app.index(name)])) == TRAITS[name][1]


def test_where_flags_are_live(app):
    function = app.lift("compares")
    flags = FlagLiveness(app.program, function)
    assert [flags.at(block.start) for block in function.blocks] == [False, True, False, False]
