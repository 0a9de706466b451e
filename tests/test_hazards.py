"""Every hazard in one way of building it, with every kind of profile. scripts/hazards has all."""

import signal
import zlib

import pytest
from toolchain import run
from trial import HAZARDS, HazardTrial, Treatment, runner

from bolt_py.elf.binary import read_binary

CASES = {case.name: case for case in runner.load_cases(HAZARDS)}
DYNAMIC = [variant for variant in runner.FULL if not variant.link.startswith("static")]
TREATMENTS = (
    Treatment("counted"),
    Treatment("counted", inline_all=True, cold_blocks_stay=True),
    Treatment("sampled"),
    Treatment("random", cold_blocks_stay=True),
    Treatment("random", inline_all=True),
)
# Cases in which all that the function named in `moves` ran in training runs in its copy.
STAY_IN_THE_COPY = (
    "cond_tail_call",
    "eh_cleanup",
    "eh_cold_catch",
    "eh_frame_rules",
    "eh_specs",
    "jt_absolute",
    "jt_cold_target",
    "jt_hoisted",
    "jt_past_end",
    "jt_shared",
    "jt_switch",
    "jt_unbounded",
)
ENTRY_BYTES = 9  # An endbr64 and a jump.


def start_trial(name, variants, directory):
    """The variant depends on the name alone, so that a new case changes no other's."""
    usable = [variant for variant in variants if CASES[name].applies_to(variant)]
    variant = usable[zlib.crc32(name.encode()) % len(usable)]
    return HazardTrial(CASES[name], variant, directory, directory)


@pytest.fixture(scope="module", params=CASES)
def trial(request, tmp_path_factory):
    return start_trial(request.param, DYNAMIC, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("treatment", TREATMENTS, ids=lambda treatment: treatment.name)
def test_behaves_the_same_and_moves(trial, treatment):
    trial.check(treatment)


def with_traps(path, ranges, copy):
    binary = read_binary(path)
    data = bytearray(binary.data)
    for start, end in ranges:
        offset = binary.offset_of(start)
        data[offset : offset + max(0, end - start)] = b"\xcc" * (end - start)
    copy.write_bytes(data)
    copy.chmod(0o755)
    return copy


@pytest.mark.parametrize("name", STAY_IN_THE_COPY)
def test_runs_from_the_new_segment(name, tmp_path):
    trial = start_trial(name, runner.QUICK, tmp_path)
    treatment = Treatment("counted", cold_blocks_stay=True, options={"inline": False})
    result = trial.optimize(treatment, describe_functions=(".*",))[runner.PROGRAM]
    optimized = trial.stage(treatment) / runner.PROGRAM
    address = trial.addresses[CASES[name].words("moves")[0]]
    function = next(f for f in result.functions if f.address == address)
    assert function.reason == ""

    new = [(function.new_address + offset, function.new_address + offset + 1) for offset in (0, 4)]
    trapped = with_traps(optimized, new, tmp_path / "new-trapped")
    assert run(trapped, check=False).returncode == -signal.SIGTRAP
    old = [
        (max(start, address + ENTRY_BYTES) if start >= address else start, start + size)
        for start, size, _ in function.graph.blocks
    ]
    trapped = with_traps(optimized, old, tmp_path / "old-trapped")
    assert run(trapped).stdout == trial.expected["training"].stdout
