"""Each rule of safety/: a few lines of assembly in, the verdict out."""

import pytest
from assembly import FIXED, PIE, Assembled

from bolt_py.arch.x86.operands import NAMES
from bolt_py.arrays import ints
from bolt_py.elf.address_map import Evidence
from bolt_py.ir.reasons import Reason
from bolt_py.lift.liveness import FlagLiveness
from bolt_py.safety import calls, entries, inlining, moves, pointers, tables

CASES = "1: inc %eax; ret; 2: dec %eax; ret; 3: neg %eax; ret"
TABLE = f"distances 1f, 2f, 3f; {CASES}"
LABELS = f"addresses .data.rel.ro, 1f, 2f, 3f; {CASES}"
LONG = "mov $1, %eax; ret"
MOVES = {
    "ordinary": (LONG, None),
    "recursive": ("dec %edi; je 1f; call recursive; 1: ret", None),
    "takes_an_entry": ("lea ordinary(%rip), %rax; ret", None),
    "bare_closed": (LONG, None),
    "bare_open": ("mov $1, %eax; inc %eax", Reason.OPEN_END),
    "patchable": (".fill 5, 1, 0x90; ret", Reason.PATCH_ROOM),
    "finds_itself": ("call 1f; 1: pop %rax; ret", Reason.YIELDS_ADDRESS),
    "takes_own_label": ("lea 1f(%rip), %rax; 1: ret", Reason.LABEL_TAKEN),
    "label_is_taken": ("inc %eax; .Ltaken: ret", Reason.LABEL_TAKEN),
    "end_is_taken": ("inc %eax; ret; .Lend:", Reason.LABEL_TAKEN),
    "takes_labels": ("lea .Ltaken(%rip), %rax; lea .Lend(%rip), %rdx; ret", None),
    "exports_label": ("inc %eax; .globl exported; exported: ret", Reason.LABEL_EXPORTED),
    "reads_itself": ("1: mov 1b(%rip), %al; ret", Reason.DATA_IN_CODE),
    "label_is_listed": ("inc %eax; 1: ret; addresses .data.rel.ro, 1b", Reason.LABEL_LISTED),
    "return_is_listed": ("call main; 1: ret; addresses .data.rel.ro, 1b", Reason.LABEL_LISTED),
    "threads": (f"lea 8f(%rip), %rax; jmp *(%rax,%rdi,8); {LABELS}", None),
    "compares_labels": (
        f"lea 8f(%rip), %rax; cmp (%rax,%rdi,8), %rsi; je 1f; jmp *(%rax,%rdi,8); {LABELS}",
        Reason.TABLE_ESCAPES,
    ),
    "shares_table": (
        f"lea 8f(%rip), %rax; jmp *(%rax,%rdi,8); {LABELS}; .Lshared = 8b",
        Reason.TABLE_ESCAPES,
    ),
    "reads_table": ("mov .Lshared + 8(%rip), %rax; ret", None),
    "peeks": ("mov (%rsp), %rax; ret", None),
    "calls_peeker": ("call peeks; mov (%rax), %al; ret", Reason.RETURN_ADDRESS_USED),
    "jumps_to_peeker": ("inc %eax; jmp peeks", None),
    "calls_peeker_by_way": (
        "call jumps_to_peeker; mov (%rax), %al; ret",
        Reason.RETURN_ADDRESS_USED,
    ),
    "is_held_and_peeked": (
        "call peeks; ret; addresses .data.rel.ro, is_held_and_peeked",
        Reason.RETURN_ADDRESS_USED,
    ),
    "records": ("mov (%rsp), %rax; mov %rax, (%rdi); xor %eax, %eax; ret", None),
    "calls_recorder": ("call records; ret", None),
    "passes_on": ("mov (%rsp), %rdi; jmp is_below", None),
    "is_below": ("cmp %rsi, %rdi; setb %al; ret", None),
    "is_held_and_compared": (
        "call passes_on; ret; addresses .data.rel.ro, is_held_and_compared",
        Reason.RETURN_ADDRESS_USED,
    ),
    "records_result": ("call peeks; mov %rax, (%rbx); xor %eax, %eax; ret", None),
    "compares_result": ("call peeks; cmp %rax, %rbx; sete %al; ret", Reason.RETURN_ADDRESS_USED),
    "calls_bare_skipper": ("call .Lskipper; ret", Reason.RETURN_ADDRESS_USED),
    "has_second_entry": ("push %rax; ud2; .Lskipper: addq $2, (%rsp); ret", None),
    "skips_by_copy": ("push %rbx; mov %rsp, %rbx; incq 8(%rbx); pop %rbx; ret", None),
    "calls_copy_skipper": ("call skips_by_copy; ret", Reason.RETURN_ADDRESS_USED),
    "reaches_up": ("incq 16(%rsp); ret", None),
    "passes_argument": ("push %rax; push %rax; call reaches_up; pop %rax; pop %rax; ret", None),
    "calls_passer": ("call passes_argument; ret", None),
    "is_reached": ("push %rax; call reaches_up; pop %rax; ret", None),
    "calls_reached": ("call is_reached; ret", Reason.RETURN_ADDRESS_USED),
    "is_subtracted": (LONG, Reason.ORDERED),
    "is_equated": (LONG, None),
    "lower_bound": (LONG, Reason.ORDERED),
    "is_enclosed": (LONG, Reason.ORDERED),
    "upper_bound": (LONG, Reason.ORDERED),
    "subtracts": ("lea is_subtracted(%rip), %rax; sub %rax, %rdi; ret", None),
    "equates": ("lea is_equated(%rip), %rax; cmp %rax, %rdi; sete %al; ret", None),
    "orders": (
        "lea lower_bound(%rip), %rax; cmp %rax, %rdi; jb 1f;"
        "lea upper_bound(%rip), %rax; cmp %rax, %rdi; setb %al; 1: ret",
        None,
    ),
    "calls_pointer": ("call *%rdi; ret", None),
    "cleans_up": ("0: call main; 1: ret; 2: ud2; lsda 0, 1b-0b, 2b-0b, 0", None),
    "has_own_format": (
        ".cfi_personality 0x1b, other_personality; .cfi_lsda 0x1b, 1f; call main; ret;"
        ".pushsection .rodata; 1: .byte 0xff, 0xff, 1, 0, 5, 0, 0, 0; .popsection",
        Reason.PRIVATE_LSDA,
    ),
    "has_no_lsda": (".cfi_personality 0x1b, other_personality; ret", Reason.PRIVATE_LSDA),
    "has_tags": (
        "0: call main; 1: ret; 2: ud2; lsda 0, 1b-0b, 2b-0b, 1; no_action",
        Reason.PRIVATE_LSDA,
    ),
    "measured": (LONG, Reason.MEASURED),
    "marker": (LONG, None),
    "measures": ("lea marker(%rip), %rax; lea measured(%rip), %rdx; sub %rdx, %rax; ret", None),
    "relocated": ("movabs $main, %rax; ret", Reason.LOADER_WRITES),
    "takes_blob": ("lea blob(%rip), %rax; ret", None),
    "bare_embedded": (f"blob: {LONG}", Reason.EMBEDDED),
    "takes_bounds": ("lea __stop_own(%rip), %rax; ret", None),
}
IN_SECTION = """
.section own, "ax"; .type bounded, @function
bounded: .cfi_startproc; mov $1, %eax; ret; .cfi_endproc; .size bounded, . - bounded
"""
# The offset of the jump, or a rule that forbids it.
ENTRIES = {
    "roomy": (LONG, 0),
    "marked": (f"endbr64; {LONG}", 4),
    "short_before_filler": ("inc %eax; ret", 0),
    "entered_after": ("mov $1, %eax; .Lafter: ret", 0),
    "entered_inside": ("inc %eax; .Linside: inc %eax; ret", entries.something_lands_inside),
    "enters": ("{disp32} je .Linside; jmp .Lafter", 0),
    "case_inside": (
        "jmp 4f; 1: inc %eax; ret; 4: dispatch; distances 2f, 1b; 2: ret",
        entries.something_lands_inside,
    ),
    "is_read": (LONG, entries.something_reads_it),
    "reads": ("movzbl is_read(%rip), %eax; ret", 0),
    "computes": ("add %rsi, %rdi; jmp *%rdi; ret", entries.computed_jump_may_land),
    "tight_short": ("inc %eax; ret", entries.it_overruns_the_function),
    "runs_on": ("inc %eax", entries.it_overruns_the_function),
}
# How many entries may be edited, and whether a clone needs its base checked, if it may be made.
TABLES = {
    "checked": (f"cmp $2, %edi; ja 3f; mov %edi, %edi; dispatch; {TABLE}", 3, False),
    "checked_strictly": (f"cmp $2, %rdi; jae 3f; dispatch; {TABLE}", 2, False),
    "unchecked": (f"dispatch; {TABLE}", 0, False),
    "checks_another": (f"cmp $2, %rsi; ja 3f; dispatch; {TABLE}", 0, False),
    "checks_signed": (f"cmp $2, %rdi; jg 3f; dispatch; {TABLE}", 0, False),
    "checks_too_many": (f"cmp $9, %rdi; ja 3f; dispatch; {TABLE}", 0, False),
    "changes_index": (f"cmp $2, %rdi; ja 3f; shr %rdi; dispatch; {TABLE}", 0, False),
    "changes_flags": (f"cmp $2, %rdi; add $1, %esi; ja 3f; dispatch; {TABLE}", 0, False),
    "hoists_base": (
        "lea 8f(%rip), %rdx; 4: dec %esi; jne 4b;"
        f"movslq (%rdx,%rdi,4), %rax; add %rdx, %rax; jmp *%rax; {TABLE}",
        0,
        True,
    ),
    "keeps_flags": (
        "cmp %esi, %ecx; lea 8f(%rip), %rdx; movslq (%rdx,%rdi,4), %rax; lea (%rax,%rdx), %rax;"
        "jmp *%rax; distances 1f, 2f; 1: sete %al; 2: ret",
        0,
        None,
    ),
    "writable": (
        f"dispatch; .pushsection .data; 8: .long 1f - 8b, 2f - 8b, 1 << 30; .popsection; {CASES}",
        0,
        None,
    ),
}
CALLEES = {
    "inlinable": ("push %rbx; call main; pop %rbx; ret", None),
    "skips": ("addq $4, (%rsp); ret", inlining.may_return_elsewhere),
    "jumps_by_return": ("push %rdi; ret", inlining.may_return_elsewhere),
    "switches_stacks": ("mov %rdi, %rsp; ret", inlining.may_return_elsewhere),
    "may_clone": ("syscall; ret", inlining.may_return_elsewhere),
    "is_walked": ("call walks; ret", inlining.may_return_elsewhere),
    "lost_part": (".cfi_def_cfa_offset 16; pop %rbx; ret", inlining.starts_inside_a_frame),
    "bare_callee": (LONG, inlining.has_no_unwind_rows),
    "catches": (
        ".cfi_personality 0x1b, personality; .cfi_lsda 0x1b, 1f; call main; ret; ud2;"
        ".pushsection .rodata; 1: .byte 0xff, 0x1b, 12, 1, 4, 0, 5, 6, 1, 1, 0; .long 0;"
        ".popsection",
        inlining.catches_by_type,
    ),
    "malloc": (f".globl malloc; {LONG}", inlining.is_watched),
}
FREE_REGISTERS = {
    "sets_result": (LONG, "rax"),
    "resets": ("xor %ecx, %ecx; ret", "rcx"),
    "reads_first": ("add %edi, %eax; mov $1, %eax; mov %eax, %edx; ret", "rdx"),
    "sets_a_byte": ("mov $1, %al; ret", None),
    "sets_sometimes": ("test %edi, %edi; je 1f; mov $1, %eax; 1: ret", None),
    "sets_conditionally": ("test %edi, %edi; cmove %edi, %eax; ret", None),
    "sets_on_both_ways": ("test %edi, %edi; je 1f; mov $1, %esi; ret; 1: mov $2, %esi; ret", "rsi"),
    "sets_a_saved_one": ("mov $1, %ebx; ret", None),
    "lets_callee_set": ("call resets; ret", "rcx"),
    "calls_library": ("call getpid@PLT; ret", "r11"),
    "enters_kernel": ("syscall; mov $1, %edx; ret", None),
}
GUARDS = {
    "guardable": ("mov (%rdi), %rax; call *8(%rax); test %eax, %eax; sete %al; ret", True),
    "calls_through_r11": ("mov %rdi, %r11; call *%r11; ret", False),
    "passes_r11": ("mov $1, %r11d; call *%rax; ret", False),
    "reads_r11_after": ("call *%rax; jmp 1f; ud2; 1: mov %r11, %rax; ret", False),
    "reads_flags_after": ("call *%rax; sete %al; ret", False),
}
CALLERS = {
    "callee": LONG,
    "walks": "push %rbp; mov %rsp, %rbp; mov (%rbp), %rax; leave; ret",
    "calls_plainly": "call callee; {disp32} jmp callee",
    "is_skipped": "call callee; ret",
    "bare_caller": "call callee; ret",
    "has_data": "call callee; ret; .byte 6",
    "is_hashed": "call callee; ret",
    "hashes": "mov is_hashed + 1(%rip), %eax; ret",
    "takes_callee": "lea callee(%rip), %rax; ret",
}
SLOTS = "virtual", "also_stored", "also_taken", "also_tagged", "also_exported", "has_prefix"
VTABLE = f"""
.macro method name; .balign 64, 0xcc; .type \\name, @function
\\name: .cfi_startproc; {LONG}; .cfi_endproc; .size \\name, . - \\name
.endm
.text; .irp name, {", ".join(SLOTS[:-1])}, only_stored; method \\name; .endr
.balign 64, 0xcc; .fill 60, 1, 0xcc; .long 0x12345678; method has_prefix
.globl also_exported
.section .data.rel.ro; .balign 8
_ZTV5Shape: .quad 0, 0, {", ".join(SLOTS)}; .size _ZTV5Shape, . - _ZTV5Shape
.quad only_stored, also_stored, also_tagged + 1
"""
TAKES_METHOD = {"takes_method": "lea also_taken(%rip), %rax; ret"}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    cases = MOVES | ENTRIES | TABLES | CALLEES | FREE_REGISTERS | GUARDS
    functions = {name: row[0] for name, row in cases.items()} | CALLERS
    flags = *PIE, "-rdynamic", "-Wl,-z,notext"
    return Assembled(tmp_path_factory.mktemp("safety"), functions, *flags, rest=IN_SECTION)


def reason(app, name):
    pin = moves.find_pin(app.permits, app.lift(name))
    return pin and pin.reason


@pytest.mark.parametrize("name", MOVES)
def test_what_may_move(app, name):
    assert reason(app, name) == MOVES[name][1]


def test_a_section_whose_bounds_are_used_stays(app):
    assert reason(app, "bounded") == Reason.SECTION_BOUNDS


def test_a_pointer_to_a_skipping_callee_pins_indirect_calls(tmp_path):
    functions = {"skips": "addq $4, (%rsp); ret; addresses .data, skips"}
    functions |= {"calls_pointer": "call *%rdi; ret", "calls_main": "call main; ret"}
    app = Assembled(tmp_path, functions, *PIE)
    assert [reason(app, name) for name in functions] == [None, Reason.RETURN_ADDRESS_USED, None]


def test_an_ordered_function_moves_if_no_program_counter_is_seen(tmp_path):
    functions = {"ordered": LONG, "orders": "lea ordered(%rip), %rax; sub %rax, %rdi; ret"}
    assert reason(Assembled(tmp_path, functions, *PIE), "ordered") is None


@pytest.mark.parametrize("bound", ["etext", "edata", "__bss_start", "end"])
@pytest.mark.parametrize(
    ("link", "load"),
    [
        (PIE, "lea {}(%rip), %rax"),
        (PIE, "mov limit(%rip), %rax"),
        (FIXED, "mov ${}, %eax"),
        (FIXED, "mov limit, %rax"),
    ],
)
def test_nothing_moves_if_a_handler_orders_against_a_last_bound(bound, link, load, tmp_path):
    functions = {
        "installs": "lea handler(%rip), %rax; mov %rax, (%rsi); call sigaction@PLT; ret",
        "handler": f"{load.format(bound)}; cmp 0xa8(%rdx), %rax; seta %al; ret",
        "ordinary": LONG,
    }
    rest = f".data; .balign 8; limit: .quad {bound}" if "limit" in load else ""
    assert reason(Assembled(tmp_path, functions, *link, rest=rest), "ordinary") == Reason.ORDERED


@pytest.mark.parametrize("link", [PIE, FIXED])
def test_what_a_trap_handler_can_see_stays(link, tmp_path):
    functions = {
        "installs": "lea handler(%rip), %rax; mov %rax, (%rsi); call sigaction@PLT; ret",
        "handler": "lea compared(%rip), %rax; cmp 0xa8(%rdx), %rax; lea 8f(%rip), %rax; ret",
        "compared": LONG,
        "listed": "inc %eax; 1: mov (%rdi), %eax; 2: ret; distances 1b, 2b",
        "ordinary": LONG,
    }
    app = Assembled(tmp_path, functions, *link)
    found = [reason(app, name) for name in ("compared", "listed", "ordinary")]
    assert found == [Reason.SEEN_BY_HANDLER, Reason.LABEL_LISTED, None]


@pytest.mark.parametrize("name", ENTRIES)
def test_where_an_entry_jump_may_go(app, name):
    function, expected = app.lift(name), ENTRIES[name][1]
    site = entries.find_entry_site(app.permits, function)
    if isinstance(expected, int):
        assert site == function.start + expected
    else:
        objecting = [rule for rule in entries.RULES if rule(app.permits, function, function.start)]
        assert site == 0 and expected in objecting


def test_which_calls_may_be_retargeted(app):
    rows = calls.find_retargetable(app.permits, ints([app.index("is_skipped")]))
    fields = rows.field[rows.target == app.symbols["callee"]].tolist()
    assert [app.name_at(field) for field in fields] == ["calls_plainly"] * 2


@pytest.mark.parametrize("name", TABLES)
def test_which_tables_may_be_edited_or_cloned(app, name):
    function = app.lift(name)
    (table,) = function.tables
    (load,) = table.loads
    flags = FlagLiveness(app.program, function)
    clonable = tables.find_clonable(app.permits, function, table, load, flags)
    length = tables.find_editable(app.permits, function, table).length
    assert (length, clonable and clonable.checks_base) == TABLES[name][1:]


def test_relocations_show_the_entries_of_a_table_of_labels(app):
    function = app.lift("threads")
    assert tables.find_editable(app.permits, function, *function.tables) == (3, Evidence.RELOCATION)


@pytest.mark.parametrize("name", CALLEES)
def test_which_callees_may_be_inlined(app, name):
    callee, rule = app.lift(name), CALLEES[name][1]
    objecting = [each for each in inlining.CALLEE_RULES if each(app.permits, callee)]
    assert objecting == ([rule] if rule else [])
    assert inlining.may_be_inlined(app.permits, callee) == (rule is None)


def test_no_callee_may_be_inlined_under_a_shadow_stack(tmp_path):
    app = Assembled(tmp_path, {"ordinary": LONG}, "-Wl,-z,shstk")
    assert not inlining.may_be_inlined(app.permits, app.lift("ordinary"))


@pytest.mark.parametrize("name", FREE_REGISTERS)
def test_which_register_is_free_at_an_entry(app, name):
    found = inlining.find_free_register(app.permits, app.lift(name))
    assert (None if found is None else NAMES[found]) == FREE_REGISTERS[name][1]


@pytest.mark.parametrize("name", GUARDS)
def test_which_indirect_calls_may_be_guarded(app, name):
    caller = app.lift(name)
    assert inlining.may_guard_call(app.permits, caller, *caller.calls) == GUARDS[name][1]


@pytest.mark.parametrize(
    ("other", "is_free"),
    [("mov %rdi, %r11; lea 1(%r11), %rax; ret", True), ("lea 1(%r11), %rax; ret", False)],
)
def test_r11_is_not_free_if_any_function_takes_an_argument_in_it(other, is_free, tmp_path):
    app = Assembled(tmp_path, {"forwards": "call *(%rsi); ret", "other": other}, *PIE)
    caller = app.lift("forwards")
    assert inlining.may_guard_call(app.permits, caller, *caller.calls) == is_free
    assert (inlining.find_free_register(app.permits, caller) is not None) == is_free


@pytest.mark.parametrize(
    ("flags", "more", "expected"),
    [
        (PIE, {}, ["virtual"]),
        ((*FIXED, "-Wl,--emit-relocs"), {}, ["virtual"]),
        (FIXED, {}, []),
        (PIE, {"takes_end": "lea end(%rip), %rax; ret"}, []),
        ((*FIXED, "-Wl,--emit-relocs"), {"takes_end": "cmp $end, %rax; ret"}, []),
        (PIE, {"takes_edata": "lea edata(%rip), %rax; cmp %rax, %rdi; sete %al; ret"}, ["virtual"]),
        (PIE, {"orders": "lea edata(%rip), %rax; cmp %rax, %rdi; setb %al; ret"}, []),
        (PIE, {"subtracts": "lea __bss_start(%rip), %rax; sub %rdi, %rax; ret"}, []),
        ((*FIXED, "-Wl,--emit-relocs"), {"orders": "cmp $edata, %rdi; setb %al; ret"}, []),
    ],
)
def test_which_pointers_may_be_redirected(flags, more, expected, tmp_path):
    app = Assembled(tmp_path, TAKES_METHOD | more, *flags, "-rdynamic", rest=VTABLE)
    slots = pointers.find_redirectable(app.permits)
    assert [app.name_at(target) for target in slots.target.tolist()] == expected
    assert set(slots.vtable.tolist()) <= {app.symbols["_ZTV5Shape"] + 16}


def test_a_redirected_pointer_keeps_room_for_tags():
    addresses = 0x1001, 0x1010, 0x1020, 0x2000
    assert [pointers.pointer_alignment(address) for address in addresses] == [1, 16, 32, 64]
