import tempfile
from pathlib import Path

import pytest

from bolt_py.application import namespace, sampler
from bolt_py.optimizer import budget


@pytest.fixture
def cold_blocks_stay(monkeypatch):
    """Treat a small program's functions like those of a large one: copy only what ran."""
    monkeypatch.setattr(budget, "WHOLE_BYTES", 0)
    monkeypatch.setattr(budget, "NEGLIGIBLE_SHARE", 0)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """An awkward place to work in. No temporary file may be left."""
    place, scratch = tmp_path / 'it\'s a "$place"', tmp_path / "scratch"
    place.mkdir()
    scratch.mkdir()
    monkeypatch.chdir(place)
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield place
    assert not [*scratch.glob("bolt-*"), *place.rglob(".bolt-*")]


@pytest.fixture
def mount():
    if not namespace.can_cover([(Path(__file__), Path(__file__))]):
        pytest.skip("needs mount namespaces")


@pytest.fixture
def fallback(monkeypatch):
    monkeypatch.setattr(namespace, "CLONE_NEWNS", 1)  # The kernel refuses this flag.


@pytest.fixture
def no_samples(monkeypatch):
    monkeypatch.setattr(sampler, "SYS_PERF_EVENT_OPEN", 1000)  # There is no such system call.


@pytest.fixture
def container(fallback, no_samples):
    """Docker's defaults allow neither."""


@pytest.fixture(params=["mount", "container"])
def system(request):
    request.getfixturevalue(request.param)
    return request.param
