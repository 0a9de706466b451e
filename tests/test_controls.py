"""The options that limit what changes, and what a program can still see after the change."""

import re
import shutil
from pathlib import Path

import pytest
from commands import call
from toolchain import PROGRAMS, build, instrument, optimize, run, symbols, tool, train

from bolt_py import pipeline
from bolt_py.elf import address_map as maps
from bolt_py.elf.binary import read_binary
from bolt_py.elf.eh_frame import read_eh_frame
from bolt_py.errors import UnsupportedError
from bolt_py.ir.reasons import Reason
from bolt_py.options import InstrumentOptions

# Each function has a loop of its own, and is less hot than the one before it.
MANY = r"""
#include "hazard.h"
#define ONE(n) KEEP u64 f##n(u64 x) { \
    for (u64 i = 0; i < 400 / n; i++) x = opaque(x) % 3 ? x * n + (x >> 9) : x / n + opaque(i); \
    return x; \
}
#define TEN(each, n) each(n##0) each(n##1) each(n##2) each(n##3) each(n##4) \
    each(n##5) each(n##6) each(n##7) each(n##8) each(n##9)
#define ALL(each) TEN(each, 1) TEN(each, 2) TEN(each, 3) TEN(each, 4) TEN(each, 5) TEN(each, 6)
#define CALL(n) note(f##n(i + eval));
ALL(ONE)
const char ballast[100000] = {1};
static void run(int eval) { for (u64 i = 0; i < 20; i++) { ALL(CALL) } }
"""


def trained(source, directory, *flags, **options):
    program = build(source, directory / "app", *flags, **options)
    return program, train(program)


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    return trained(PROGRAMS / "assorted.cpp", tmp_path_factory.mktemp("assorted"))


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return trained(MANY, tmp_path_factory.mktemp("many"))


def code_of(path, original, name):
    """The bytes that a file has where the original has a function."""
    listing = run(tool("nm"), "-S", original).stdout
    start, size = re.search(rf"^(\w+) (\w+) . {name}$", listing, re.M).groups()
    return read_binary(path).read(int(start, 16), int(size, 16))


def changed(path, original, names):
    return {n for n in names if code_of(path, original, n) != code_of(original, original, n)}


@pytest.mark.parametrize("job", ["optimize", "instrument"])
def test_a_skipped_function_keeps_every_byte(assorted, job):
    """`unused` never runs, so only its calls would change."""
    (program, profile), names = assorted, ("pick", "dispatch", "unused")
    for skipped, expected in (((), names), (names, ())):
        if job == "optimize":
            output = optimize(program, profile, skip_functions=skipped).path
        else:
            twin = Path(shutil.copy(program, f"{program}2"))
            output, _ = instrument(twin, skip_functions=skipped)
        assert changed(output, program, [*names, "leaf"]) == {*expected, "leaf"}
        assert run(output, 1, 2).stdout == run(program, 1, 2).stdout


def test_a_skipped_function_is_not_inlined(assorted):
    optimized = optimize(*assorted, skip_functions=("leaf",))
    olds, start = optimized.address_map().pieces[:, 2], optimized.function("leaf").address
    assert optimized.result.calls_inlined and start not in olds
    assert optimized.function("leaf").reason == Reason.SKIPPED.value


def test_only_the_named_functions_move(assorted):
    optimized = optimize(
        *assorted, only_functions=("pick", "le.f", "twig"), skip_functions=("twig",)
    )
    optimized.assert_same()
    assert {f.name for f in optimized.result.functions if not f.reason} == {"pick", "leaf"}
    assert optimized.function("catcher").reason == Reason.NOT_LISTED.value
    assert optimized.result.warnings == ()


def test_a_pattern_that_matches_nothing_warns(assorted, tmp_path):
    lists = {"skip_functions": ("lea", "twig"), "only_functions": ("pick", "no.*such")}
    expected = ("-skip-funcs: no function matches lea", "-funcs: no function matches no.*such")
    assert optimize(*assorted, **lists).result.warnings == expected
    result = pipeline.instrument(assorted[0], tmp_path / "inst", InstrumentOptions(**lists))
    assert (result.warnings[:2], result.functions) == (expected, 1)


@pytest.mark.parametrize(("flags", "is_inlined"), [([], True), (["-inline=0"], False)])
def test_inlining_can_be_turned_off(assorted, tmp_path, flags, is_inlined):
    (program, profile), output = assorted, tmp_path / "out"
    call("bolt", program, "-data", profile, "-o", output, *flags)
    assert any(".inlined" in name for name in symbols(output)) == is_inlined
    assert run(output).stdout == run(program).stdout


def stripped_growth(optimized):
    sizes = []
    for path in (optimized.original, optimized.path):
        run(tool("strip"), path, "-o", f"{path}.stripped")
        sizes.append(Path(f"{path}.stripped").stat().st_size)
    return 100 * (sizes[1] / sizes[0] - 1)


def test_a_bound_on_growth_is_met_and_spent_on_the_hottest(many):
    free = optimize(*many, inline=False)
    bound = stripped_growth(free) - 5
    bounded = optimize(*many, max_growth=bound, inline=False)
    bounded.assert_same("eval")
    assert stripped_growth(bounded) <= bound
    assert 100 * bounded.result.stripped_growth == pytest.approx(stripped_growth(bounded), abs=0.2)
    assert 0 < bounded.result.bytes_moved < free.result.bytes_moved
    assert bounded.function("f10").new_address and not bounded.function("f69").new_address


def test_an_impossible_bound_gives_the_least_possible(many, tmp_path):
    with pytest.raises(UnsupportedError, match="-max-growth cannot be met") as caught:
        optimize(program := Path(shutil.copy(many[0], tmp_path)), many[1], max_growth=0)
    assert list(tmp_path.iterdir()) == [program]
    least = float(re.search(r"the least possible is ([\d.]+)%", str(caught.value))[1])
    assert stripped_growth(optimize(*many, max_growth=least)) <= least
    with pytest.raises(UnsupportedError, match=f"the least possible is {least:g}%"):
        optimize(*many, max_growth=least - 0.2)


@pytest.fixture(
    scope="module",
    params=[("gcc", "-fPIE", "-pie"), ("clang", "-fno-pie", "-no-pie", "-Wl,--emit-relocs")],
    ids=["gcc-pie", "clang-fixed"],
)
def framed(request, tmp_path_factory):
    compiler, *flags = request.param
    directory = tmp_path_factory.mktemp("framed")
    return optimize(*trained(PROGRAMS / "framed.cpp", directory, *flags, compiler=compiler))


def inlined_callees(optimized):
    found = optimized.address_map()
    olds = set(found.pieces[found.contexts > 0, 2].tolist())
    return {name for name, address in symbols(optimized.original).items() if address in olds}


def test_exceptions_and_backtraces_pass_through_inlined_code(framed):
    assert inlined_callees(framed) >= {"outer", "inner"}
    printed = run(framed.path, "eval").stdout
    assert printed == run(framed.original, "eval").stdout
    assert re.search(r"frames [5-9], caught [1-9]", printed)


def test_a_callee_that_asks_for_its_return_address_gets_the_old_one(framed):
    assert "whence" not in inlined_callees(framed) and framed.function("whence").new_address
    assert framed.function("asks").reason.startswith(Reason.RETURN_ADDRESS_USED.value)
    framed.assert_same()


def test_slots_of_vtables_are_redirected_and_plain_pointers_are_not(framed):
    method, pointed = framed.function("_ZN6Square4areaEm"), framed.function("pointed")
    assert method.new_address and pointed.new_address
    anchor = symbols(framed.original)["anchor"]
    printed = [anchor + int(word) for word in run(framed.path, "pointers").stdout.split()[:2]]
    assert printed == [method.new_address, pointed.address]
    assert maps.Evidence.VTABLE in framed.address_map().evidence


def lsda_encodings(path, is_wanted):
    """Of the landing pads' base, the types and the call sites."""
    binary, found = read_binary(path), set()
    for fde in read_eh_frame(binary).fdes:
        if fde.lsda and is_wanted(fde.start):
            base, types, *rest = binary.read(fde.lsda, 4)
            found.add((base, types, rest[types != 0xFF]))
    return found


def test_new_lsdas_have_the_compilers_encodings(framed):
    start = framed.address_map().code_address
    old = lsda_encodings(framed.original, lambda _: True)
    new = lsda_encodings(framed.path, lambda address: address >= start)
    assert {types for _, types, _ in new} - {0xFF}
    assert new <= old and {base for base, _, _ in new} == {0xFF}
