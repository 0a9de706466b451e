import pytest

from bolt_py.optimizer import budget


@pytest.fixture
def cold_blocks_stay(monkeypatch):
    """Treat a small program's functions like those of a large one: copy only what ran."""
    monkeypatch.setattr(budget, "WHOLE_BYTES", 0)
    monkeypatch.setattr(budget, "NEGLIGIBLE_SHARE", 0)
