"""Randomly damaged inputs raise only our own errors. `scripts/fuzz` does the same at length."""

import random
import struct

import pytest
from damage import FORMATS, Samples
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bolt_py.errors import BoltError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
DT_DEBUG = 21
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return Samples(tmp_path_factory.mktemp("samples"))


def assert_survives(samples, consume, form, seed):
    rng = random.Random(seed)
    try:
        consume(form.damage(rng.choice(form.seeds), rng))
    except BoltError as error:
        assert str(error) and "\n" not in str(error)
    assert not list(samples.directory.glob(".*"))


@pytest.mark.parametrize("name", FORMATS)
def test_the_seeds_are_sound(samples, name):
    """Otherwise the damage would never be reached."""
    form = samples.formats[name]
    assert form.seeds
    for seed in form.seeds:
        form.use(seed)


@pytest.mark.parametrize("name", ["perf-script", "counters", "probes", "eh_frame", "lsda", "map"])
@settings(SEEDED, max_examples=300)
@given(seed=st.integers())
def test_parsers(samples, name, seed):
    assert_survives(samples, samples.formats[name].parse, samples.formats[name], seed)


@pytest.mark.parametrize("name", FORMATS)
@settings(SEEDED, max_examples=25)
@given(seed=st.integers())
def test_whole_operations(samples, name, seed):
    assert_survives(samples, samples.formats[name].use, samples.formats[name], seed)


def test_a_dynamic_tag_that_lief_does_not_know(samples, recwarn):
    data = bytearray(samples.binary.data)
    offset = next(at for tag, _, at in samples.binary.dynamic_entries if tag == DT_DEBUG)
    struct.pack_into("<Q", data, offset - 8, 0x6000_1234)
    samples.formats["elf"].use(bytes(data))
    assert not recwarn
