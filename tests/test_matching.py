"""A profile of one release, carried over to the next, against a fresh one."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import perf_builder as pb
import pytest
from toolchain import HAZARDS, PROGRAMS, build, optimize, run, symbols, tool, train

import bolt_py
from bolt_py.elf.binary import read_binary
from bolt_py.elf.constants import PF_X
from bolt_py.errors import BadInputError
from bolt_py.lift.program import read_program
from bolt_py.profile.addresses import AddressProfile
from bolt_py.profile.formats.counter_file import read_counter_file
from bolt_py.profile.matching.carry import carry_profile, match_profile
from bolt_py.profile.matching.code import Build
from bolt_py.profile.matching.names import stem, without_serials
from bolt_py.profile.matching.tables import best_pairs
from bolt_py.profile.model import sum_rows
from bolt_py.workers import Workers


@dataclass
class Release:
    path: Path
    counters: Path

    @property
    def stripped(self):
        run("strip", "-o", twin := self.path.with_suffix(".stripped"), self.path)
        return twin

    @property
    def branches(self):
        return read_counter_file(self.counters).solve()[0].branches


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    @cache
    def release(*flags):
        path = tmp_path_factory.mktemp("release") / "app"
        return Release(path, train(build(PROGRAMS / "released.c", path, *flags)))

    return release


def carry(new, old, profile, ignore_build_id=False):
    program = read_program(read_binary(new), Workers(1))
    return carry_profile(program, old, profile, ignore_build_id, Workers(1))


def entries(branches, path):
    counts = {name: branches[branches[:, 1] == at, 2].sum() for name, at in symbols(path).items()}
    return {name: count for name, count in counts.items() if count > 10}


def overlap(one, other):
    """Of the counts on the edges that stay inside the program."""
    one, other = (
        {(a, b): n for a, b, n, _ in rows.tolist() if min(a, b) > 0} for rows in (one, other)
    )
    common = sum(min(count, other.get(edge, 0)) for edge, count in one.items())
    return common / max(sum(one.values()), sum(other.values()))


@pytest.mark.parametrize("form", ["path", "stripped"])
def test_the_same_build_gets_its_own_profile(release, form):
    old = release()
    carried = carry(getattr(old, form), getattr(old, form), old.counters)
    assert (carried.exact, carried.loose, carried.lost, carried.warnings) == (1, 0, 0, [])
    assert overlap(carried.profile.branches, old.branches) > 0.9999


@pytest.mark.parametrize("flags", [(), ("-fno-pie", "-no-pie")])
@pytest.mark.parametrize("form", ["path", "stripped"])
def test_a_later_build_gets_nearly_a_fresh_profile(release, flags, form):
    old, new = release(*flags), release(*flags, "-DLATER")
    carried = carry(getattr(new, form), getattr(old, form), old.counters)
    expected = entries(new.branches, new.path)
    assert {"called_hot", "listed_hot", "inserted"} < set(expected)
    assert entries(carried.profile.branches, new.path) == pytest.approx(expected, rel=0.05)
    assert overlap(carried.profile.branches, new.branches) > 0.75
    assert carried.exact > 0.5 and carried.loose > 0 and carried.lost < 0.1


def test_the_command_optimizes_with_the_earlier_profile(release, tmp_path):
    old, new, output = release(), release("-DLATER"), tmp_path / "out"
    command = [tool("bolt"), new.stripped, "-data", old.counters, "-o", output]
    assert "-profiled-binary" in run(*command, check=False).stderr
    done = run(*command, "-profiled-binary", old.stripped, "-stats-json", tmp_path / "stats")
    assert re.search(r"matched +[\d.]+% of the profile exactly", done.stdout) and not done.stderr
    stats = json.loads((tmp_path / "stats").read_text())
    moved = {function["address"] for function in stats["functions"] if function["new_address"]}
    assert symbols(new.path)["main"] in moved and stats["stale_share"] == 0
    assert stats["after"]["taken"] < stats["before"]["taken"]
    assert run(output).stdout == run(new.path).stdout


def test_every_form_of_the_old_build_and_its_profile_agrees(release, tmp_path):
    old, new = release(), release("-DLATER")
    bolt_py.merge([old.counters], fdata := tmp_path / "fdata")
    shipped = optimize(old.path, old.counters).path
    run("strip", "-o", tmp_path / "stripped", shipped)
    expected = carry(new.path, old.path, old.counters).profile.branches
    for binary, profile in (
        (old.path, fdata),
        (shipped, fdata),
        (tmp_path / "stripped", old.counters),
    ):
        assert overlap(carry(new.path, binary, profile).profile.branches, expected) > 0.95


def test_samples_keep_their_instructions(release, tmp_path):
    old, new = release(), release("-DLATER")
    (tmp_path / "fdata").write_text("no_lbr cpu-clock\n1 unchanged/1 0 7\n1 changed/1 0 5\n")
    samples = carry(new.stripped, old.path, tmp_path / "fdata").profile.samples
    at = symbols(new.path)
    assert sorted(samples.tolist()) == sorted([[at["unchanged"], 7], [at["changed"], 5]])


def test_a_recording_of_the_shipped_file_is_carried_over(release, tmp_path):
    old, new = release("-fno-pie", "-no-pie"), release("-fno-pie", "-no-pie", "-DLATER")
    shipped, event = optimize(old.path, old.counters), pb.Event()
    binary = read_binary(shipped.path)
    code = [load for load in binary.loads if load.flags & PF_X]
    records = [event.mmap2(str(shipped.path), s.address, s.file_size, s.offset) for s in code]
    records += [event.sample(ip=shipped.function("main").new_address)] * 3
    (tmp_path / "perf.data").write_bytes(pb.file_format([event], records))
    samples = carry(new.path, shipped.path, tmp_path / "perf.data").profile.samples
    assert samples.tolist() == [[symbols(new.path)["main"], 3]]


@pytest.mark.parametrize("form", ["path", "stripped"])
def test_any_part_of_a_profile_gives_records_inside_the_new_code(release, form):
    old, random = release(), np.random.default_rng(7)
    before, *laters = (
        read_program(read_binary(getattr(each, form)), Workers(1))
        for each in (old, old, release("-DLATER"), release("-O0"))
    )
    for turn in range(45):
        rows, later = old.branches, laters[turn % 3]
        rows = rows[random.choice(len(rows), random.choice([1, 2, 5, 40]), replace=False)]
        rows[:, :2] += (rows[:, :2] > 0) * random.integers(0, 2 + turn % 2, (len(rows), 2)) // 2
        profile = AddressProfile(sum_rows([rows], 2))
        if turn % 5 == 0:
            profile = AddressProfile(samples=sum_rows([rows[:, 1:3]], 1))
        build = Build(before.binary, before.regions)
        moved, exact, loose = match_profile(build, later, profile, Workers(1))
        places = np.append(moved.branches[:, 0], moved.samples[:, 0])
        assert (later.regions.locate(places[places >= 0]) >= 0).all()
        assert (moved.branches[:, 2] > 0).all() and 0 <= exact + loose <= 1 + 1e-9


def test_the_wrong_files_are_refused(release, tmp_path):
    old, new = release(), release("-DLATER")
    bolt_py.merge([old.counters], fdata := tmp_path / "fdata")
    other = build(HAZARDS / "tiny_functions.c", tmp_path / "other")
    for arguments, message in [
        ((new.path, new.path, old.counters), "not a profile of"),
        ((new.path, new.path, fdata), "not a profile of"),
        ((new.path, Path(f"{old.path}.inst"), fdata), "instrumented by bolt"),
        ((other, old.path, fdata), "another program"),
    ]:
        with pytest.raises(BadInputError, match=message):
            carry(*arguments)


def test_a_fresh_profile_is_due_after_another_compiler(release):
    old, new = release("-O0"), release("-DLATER")
    (warning,) = carry(new.path, old.path, old.counters, ignore_build_id=True).warnings
    assert "a fresh profile is due" in warning


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("parse.llvm.123456789/1", "parse/2"),
        ("parse.lto_priv.0", "parse"),
        ("parse.part.0.cold/1", "parse.part.3.cold/1"),
        ("parse.__uniq.2345.llvm.77", "parse.__uniq.999"),
        ("parse.constprop.0.isra.0/1", "parse/1"),
        ("_ZN4core3fmt5write17h0123456789abcdefE", "_ZN4core3fmt5write17hfedcba9876543210E.llvm.4"),
        ("_RNvCs15kBYyAo9fc_7mycrate7example", "_RNvCsa1b2C3d4E5_7mycrate7example"),
    ],
)
def test_names_lose_what_changes(one, other):
    assert stem(one) == stem(other) != stem(one.replace("r", "x", 1))
    assert without_serials("parse.part.0/1") != without_serials("parse/1")


def test_pairs_must_be_best_for_both():
    old, new = np.array([0, 0, 1, 2]), np.array([5, 6, 5, 7])
    scores = np.array([0.9, 0.8, 0.7, 0.1])
    assert best_pairs(old, new, scores).tolist() == [True, False, False, True]
    assert best_pairs(old, new, scores, 0.15).tolist() == [False, False, False, True]


def test_the_old_builds_debug_file_gives_the_profiles_names(release, tmp_path):
    old, split, debug = release(), tmp_path / "old", tmp_path / "old.debug"
    bolt_py.merge([old.counters], tmp_path / "fdata")
    run("objcopy", "--only-keep-debug", old.path, debug)
    run("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", old.path, split)
    assert carry(old.path, split, tmp_path / "fdata").exact == 1
