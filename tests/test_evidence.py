"""An edit that the input does not permit fails the check, even if it leads to the right place.

Each is forced by taking a rule of safety/ away. The verifier has to find the reason by itself.
"""

import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from commands import call
from mutants import Mutant, roomy_maps
from toolchain import PROGRAMS, Optimized, build, instrument, optimize, run, symbols, tool, train
from trial import HAZARDS

from bolt_py import pipeline
from bolt_py.arch.x86.operands import RAX
from bolt_py.arrays import ints
from bolt_py.elf import address_map as maps
from bolt_py.errors import UnsupportedError, VerificationError
from bolt_py.lift.liveness import FlagLiveness
from bolt_py.optimizer import arrangement, budget, functions
from bolt_py.optimizer.passes import clone_tables, inline_hot_calls, promote_cases
from bolt_py.results import CheckResult
from bolt_py.safety import calls, conventions, entries, inlining, moves, permits, pointers, tables

LINKS = {"pie": ["-fPIE", "-pie"], "fixed": ["-fno-pie", "-no-pie", "-Wl,--emit-relocs"]}
SOURCE = PROGRAMS / "tempting.c"


@pytest.fixture(scope="module", params=LINKS)
def sound(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tempting") / "app"
    with roomy_maps():
        return optimize(build(SOURCE, path, *LINKS[request.param]))


@pytest.fixture
def mutant(sound, tmp_path):
    return Mutant(sound, tmp_path)


@pytest.fixture
def refused(sound, tmp_path, monkeypatch):
    def refused(problem, *names, rewrite=optimize_unchecked, **options):
        """Rewrite the named functions alone, and check the output with all rules in place."""
        original = Path(shutil.copy(sound.original, tmp_path))
        monkeypatch.setattr(pipeline, "_verify", lambda *_: CheckResult(instructions=0, patches=0))
        output = rewrite(original, sound.profile, only_functions=names, **options)
        monkeypatch.undo()
        with pytest.raises(VerificationError, match=problem):
            pipeline.check(original, output)

    return refused


def optimize_unchecked(original, profile, **options):
    return optimize(original, profile, **options).path


def instrument_unchecked(original, _, **options):
    return instrument(original, **options)[0]


REWRITES = pytest.mark.parametrize("rewrite", [optimize_unchecked, instrument_unchecked])


def test_with_all_rules_the_output_is_sound(sound):
    sound.assert_same()
    staying = {f.name for f in sound.result.functions if f.reason and "@" not in f.name}
    assert staying == {"compares_labels", "label_is_taken", "label_is_listed", "calls_peeker"}


def test_a_call_outside_known_bounds_is_not_retargeted(refused, monkeypatch):
    def find_all(found, skipped):
        return calls.find_retargetable(replace(found, is_plain=found.is_plain | True), skipped)

    monkeypatch.setattr(arrangement, "find_retargetable", find_all)
    refused("bare_caller: .* the patched branch is in no function with known bounds", "callee")


@REWRITES
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("entered", r"the instruction at \w+ lands inside the entry patch"),
        ("case_inside", r"an entry of the table at \w+ lands inside the entry patch"),
        ("is_read", "the entry patch"),
    ],
)
def test_an_entry_jump_covers_nothing_that_is_used(refused, monkeypatch, name, problem, rewrite):
    monkeypatch.setattr(entries, "RULES", ())
    refused(f"{name}: .*{problem}", name, rewrite=rewrite)


@pytest.mark.parametrize(
    ("claim", "problem"),
    [
        (maps.Evidence.BOUNDS_CHECK, r"no bounds check shows that the table at \w+ has 2 entries"),
        (maps.Evidence.RELOCATION, "the map gives no evidence that would permit the patch"),
    ],
)
def test_an_unchecked_table_is_not_edited(refused, monkeypatch, claim, problem):
    for user in (functions, clone_tables):
        monkeypatch.setattr(user, "find_editable", lambda *_: tables.Editable(2, claim))
    refused(problem, "unchecked")


def test_a_label_that_is_compared_keeps_its_value(refused, monkeypatch):
    monkeypatch.setattr(moves, "RULES", ())
    refused(r"compares_labels: .* uses the table at \w+ for more than its", "compares_labels")


@REWRITES
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("label_is_taken", "takes a label of a moved function"),
        ("label_is_listed", "data lists an address inside a moved function"),
        ("calls_peeker", "its callee uses the return address"),
    ],
)
def test_a_function_whose_place_matters_is_not_moved(refused, monkeypatch, name, problem, rewrite):
    monkeypatch.setattr(moves, "RULES", ())
    refused(f"{name}: .*{problem}", name, rewrite=rewrite)


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ("fault_pc_kept", "fetch: .* measures from a moved function"),
        ("return_unlisted_callee", "by_bare: .* its callee uses the return address"),
        ("return_unlisted_callee", "by_inner: .* its callee uses the return address"),
        ("return_unlisted_callee", "by_running_on: .* its callee uses the return address"),
    ],
)
def test_the_function_at_stake_in_a_hazard_is_not_moved(case, problem, tmp_path, monkeypatch):
    program = build(HAZARDS / f"{case}.c", tmp_path / "app")
    monkeypatch.setattr(moves, "RULES", ())
    with pytest.raises(VerificationError, match=problem):
        instrument(program, only_functions=[problem.partition(":")[0]])


def test_a_plain_pointer_is_not_redirected(sound, refused, monkeypatch):
    place = symbols(sound.original)["plain_pointer"]
    monkeypatch.setattr(pointers, "find_vtables", lambda *_: (ints([place]), ints([place + 8])))
    refused("the redirected pointer is no slot of a vtable", "stored")


def test_a_slot_is_not_redirected_if_code_takes_its_value(refused, monkeypatch):
    monkeypatch.setattr(pointers, "other_holders", lambda *_: ints([]))
    refused("taken_method: .* still yields", "taken_method")


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("case", "bound"), [("order", "end"), ("bound_stored", "end"), ("bound_edata", "edata")]
)
def test_a_slot_is_not_redirected_past_a_bound(case, bound, link, tmp_path, monkeypatch):
    sound = optimize(build(HAZARDS / f"fnptr_virtual_{case}.cpp", tmp_path / "app", *LINKS[link]))
    sound.assert_same()
    assert any("Shape4area" in f.name and not f.reason for f in sound.result.functions)
    monkeypatch.setattr(pointers, "compares_with_bounds", lambda _: False)
    with pytest.raises(VerificationError, match=f"redirected, but the program .* `{bound}`"):
        optimize(sound.original, sound.profile)


@pytest.mark.parametrize("case", ["order", "bound_edata"])
def test_a_bound_is_known_when_patchelf_has_added_a_segment(case, tmp_path):
    program = build(HAZARDS / f"fnptr_virtual_{case}.cpp", tmp_path / "app", *LINKS["pie"])
    run(tool("patchelf"), "--set-rpath", "/long" * 200, program)
    sound = optimize(program)
    sound.assert_same()
    assert any("Shape4area" in f.name and not f.reason for f in sound.result.functions)


def test_a_refusal_names_what_keeps_the_largest_function(tmp_path):
    """With a section of its own last, the bound that the handler tests is also `etext`."""
    program = build(HAZARDS / "fault_pc_section.c", tmp_path / "app", "-fuse-ld=mold")
    with pytest.raises(UnsupportedError, match="may compare a program counter"):
        instrument(program)


@pytest.mark.parametrize("is_listed", [True, False])
def test_all_slots_of_a_function_change_together(mutant, is_listed):
    old, new = (struct.pack("<Q", a) for a in (mutant.symbols["method"], mutant.entry("method")))
    victim, _ = (at for at, _ in mutant.patches(maps.POINTER) if mutant.read(at, 8) == new)
    mutant.write(victim, old)
    if not is_listed:
        mutant.drop_patch(victim)
    problem = "two different replacements" if is_listed else "still yields"
    mutant.assert_refused(problem, "method", 0, 1 << 32)


def test_a_callee_that_may_return_elsewhere_is_not_inlined(refused, monkeypatch):
    monkeypatch.setattr(inlining, "CALLEE_RULES", ())
    refused("switcher: .* may return to another address", "switcher", "calls_switcher")


@pytest.mark.parametrize("sound", ["pie"], indirect=True)
def test_an_inlined_call_takes_no_register_that_is_in_use(refused, monkeypatch):
    monkeypatch.setattr(inlining, "find_free_register", lambda *_: RAX)
    refused("calls_sparing: .* overwrites a register that may be in use", ".*sparing")


@pytest.mark.parametrize("sound", ["pie"], indirect=True)
def test_an_inlined_call_spills_over_nothing_that_is_in_use(refused, monkeypatch):
    monkeypatch.setattr(inline_hot_calls, "has_data_below_stack", lambda *_: False)
    refused("calls_over_data: .* overwrites memory that may be in use", "sparing", ".*over_data")


def test_a_case_test_overwrites_no_flags_that_a_case_reads(refused, monkeypatch):
    monkeypatch.setattr(promote_cases, "may_test_target", lambda *_: True)
    refused("passes_flags: .* the test overwrites flags that may be in use", "passes_flags")


@pytest.mark.parametrize("name", ["flags_through_table", "flags_into_split_part"])
def test_flags_pass_through_a_table_of_addresses(tmp_path, monkeypatch, name):
    program = build(HAZARDS / f"{name}.c", tmp_path / "app", "-fno-pie", "-no-pie")
    optimize(program, profile := train(program), inline=False).assert_same("eval")
    monkeypatch.setattr(promote_cases, "may_test_target", lambda *_: True)
    with pytest.raises(VerificationError, match="the test overwrites flags"):
        optimize(program, profile, inline=False)


@pytest.mark.parametrize(
    ("name", "link"), [("case_after_lock", "pie"), ("case_after_sum", "fixed")]
)
def test_a_dispatch_gets_only_what_the_verifier_can_follow(tmp_path, name, link):
    program = build(HAZARDS / f"{name}.c", tmp_path / "app", *LINKS[link])
    optimize(program, inline=False).assert_same("eval")


def test_a_push_spills_over_no_data_of_an_outer_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(inline_hot_calls, "MIN_GAIN", 0)
    program = build(HAZARDS / "data_below_outer_call.c", tmp_path / "app", *LINKS["pie"])
    optimize(program).assert_same("eval")


def test_a_callee_that_is_only_inlined_may_share_a_table_with_its_cold_part(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "WHOLE_BYTES", 0)
    program = build(HAZARDS / "case_in_split_callee.c", tmp_path / "app", *LINKS["pie"])
    output = optimize(program)
    output.assert_same("eval")
    assert output.function("pick").new_address is None
    assert maps.CASE in output.address_map().pieces[:, 0]


@pytest.mark.parametrize("sound", ["pie"], indirect=True)
@pytest.mark.parametrize(
    ("row", "problem"), [(0, "the tested case leads to"), (2, "test.* (restore|of another jump)")]
)
def test_a_case_test_with_another_address(mutant, row, problem):
    _, code = mutant.piece(maps.CASE, "unchecked")
    mutant.add(code[row].next_ip - 4, 4, 5)
    mutant.assert_refused(problem)


def test_a_case_test_with_the_opposite_condition(mutant):
    _, (*_, jump) = mutant.piece(maps.CASE, "unchecked")
    opcode = jump.ip + (jump.len > 2)
    mutant.write(opcode, bytes([mutant.read(opcode, 1)[0] ^ 1]))
    mutant.assert_refused("the test")


def test_a_case_test_that_misses_to_itself(mutant):
    _, (first, *_, jump) = mutant.piece(maps.CASE, "unchecked")
    opcode = jump.ip + (jump.len > 2)
    mutant.write(opcode, bytes([mutant.read(opcode, 1)[0] | 1]))  # A `jne`.
    mutant.aim(jump, first.ip)
    mutant.assert_refused("the test never comes to its jump")


def test_a_guard_overwrites_no_argument(tmp_path, monkeypatch):
    program = build(HAZARDS / "callee_takes_r11.c", tmp_path / "app", "-fPIE", "-pie")
    monkeypatch.setattr(conventions, "passes_r11", lambda _: False)
    with pytest.raises(VerificationError, match="the guard overwrites an argument"):
        optimize(program)


def test_a_file_for_shadow_stacks_moves_without_inlining(tmp_path, monkeypatch):
    program = build(SOURCE, tmp_path / "app", "-Wl,-z,shstk")
    optimized = optimize(program, profile := train(program))
    optimized.assert_same()
    assert "SHSTK" in run("readelf", "-n", optimized.path).stdout
    assert optimized.function("calls_twice").new_address and not optimized.result.calls_inlined
    assert maps.ENTER not in optimized.address_map().pieces[:, 0]
    with monkeypatch.context() as patch:
        patch.setattr(permits, "_has_shadow_stack", lambda _: False)
        patch.setattr(pipeline, "_verify", lambda *_: optimized.result.checked)
        optimize(program, profile)
    said = call("bolt", program, "-check", optimized.path, status=4)
    assert "marked for shadow stacks" in " ".join(said.stderr.split())


def test_a_guard_that_compares_another_register(mutant):
    _, (*_, compare, _) = mutant.piece(maps.GUARD, "calls_pointer")
    mutant.add(compare.ip + 2, 1, 8 if compare.len == 3 else 1)
    mutant.assert_refused("the guard does not compare the target of its call")


def test_a_guard_that_compares_with_another_function(mutant):
    _, (first, *_) = mutant.piece(maps.GUARD, "calls_pointer")
    mutant.add(first.next_ip - 4, 4, mutant.symbols["callee"] - mutant.symbols["stored"])
    mutant.assert_refused("the inlined call leads to")


@pytest.mark.parametrize(
    ("name", "problem"),
    [("calls_pointer", "does not compare the target"), ("unchecked", "no guard keeps the index")],
)
def test_a_guard_with_the_opposite_condition(mutant, name, problem):
    _, (*_, jump) = mutant.piece(maps.GUARD, name)
    opcode = jump.ip + (jump.len > 2)
    mutant.write(opcode, bytes([mutant.read(opcode, 1)[0] ^ 1]))
    mutant.assert_refused(problem)


def test_a_guard_that_lets_an_index_past_the_clone(mutant):
    _, (compare, _) = mutant.piece(maps.GUARD, "unchecked")
    mutant.add(compare.next_ip - 1, 1, 1)
    mutant.assert_refused("clone")


def test_a_wrong_entry_of_a_clone(mutant):
    _, (load,) = mutant.piece(maps.DISPATCH, "unchecked")
    leas = [i for i in mutant.copies("unchecked") if i.is_ip_rel_memory_operand and i.ip < load.ip]
    table = leas[-1].ip_rel_memory_address
    clone = (table + load.memory_displacement) % (1 << 64)
    mutant.write(clone, mutant.read(clone + 4, 4))
    mutant.assert_refused("the cloned table's entry leads to", "unchecked", load.ip)


def test_a_wrong_return_address(mutant):
    row, (first, *_) = mutant.piece(maps.ENTER, "calls_twice")
    kinds, _, olds = mutant.map.pieces.T
    resumes = (kinds == maps.RESUME) & (olds != olds[row])
    other = int(mutant.map.new_addresses[resumes][0]) + 1
    pushed = first.ip_rel_memory_address if first.is_ip_rel_memory_operand else first.immediate32
    mutant.add(first.next_ip - 4, 4, other - pushed)
    mutant.assert_refused("the return address leads to", "calls_twice", first.ip)


def test_a_return_that_drops_two_words(mutant):
    _, (drop,) = mutant.piece(maps.RETURN, "callee")
    mutant.add(drop.next_ip - 1, 1, 8)
    mutant.assert_refused("does not stand for a plain return", "callee", drop.ip)


def test_a_return_outside_its_context(mutant):
    row, (drop,) = mutant.piece(maps.RETURN, "callee")
    mutant.map.contexts[row] = 0
    mutant.assert_refused("a return is inlined outside any call", "callee", drop.ip)


def test_a_context_of_another_call(mutant):
    inlined = mutant.map.inlined.copy()
    inlined[:, 1] = np.roll(inlined[:, 1], 1)
    mutant.map = replace(mutant.map, inlined=inlined)
    mutant.assert_refused("enters another call's context")


def test_an_entry_jump_into_a_context(mutant):
    """The code there is a true copy of the entry, but it returns to one caller only."""
    start, (kinds, _, olds) = mutant.symbols["callee"], mutant.map.pieces.T
    rows = (kinds == maps.COPY) & (olds == start) & (mutant.map.contexts > 0)
    mutant.add(start + 1, 4, int(mutant.map.new_addresses[rows][0]) - mutant.entry("callee"))
    mutant.assert_refused("the entry patch", "callee", start)


@pytest.fixture
def counting(sound, tmp_path):
    original = Path(shutil.copy(sound.original, tmp_path))
    with roomy_maps():
        return Mutant(Optimized(original, None, instrument(original)[0], None), tmp_path)


def test_a_sound_instrumented_file_is_accepted(counting):
    call("bolt", counting.sound.original, "-check", counting.sound.path)
    assert counting.check().patches == len(counting.map.patches) > 0
    counting.sound.assert_same()


@pytest.mark.parametrize("fault", ["decrement", "address"])
def test_a_changed_counter(counting, fault):
    victim = next(
        i for i, kind, _ in counting.code if kind == maps.COUNTER and i.is_ip_rel_memory_operand
    )
    if fault == "decrement":
        counting.add(victim.next_ip - 5, 1, 8)
    else:
        counting.add(victim.next_ip - 4, 4, counting.symbols["digest"] - victim.memory_displacement)
    counting.assert_refused("the instructions are not those of a counter")


def test_a_counter_keeps_flags_that_are_in_use(refused, monkeypatch):
    monkeypatch.setattr(FlagLiveness, "at", lambda *_: False)
    problem = "keeps_flags: .* a counter overwrites flags that are in use"
    refused(problem, "keeps_flags", rewrite=instrument_unchecked)
