"""The names in `bolt_py`."""

import dataclasses
import re
import sys
from pathlib import Path

import pytest
from commands import PROGRAM, entries
from toolchain import ROOT, build, run, symbols

import bolt_py

DOCS = ROOT / "docs" / "python-api.md"


def test_importing_loads_no_dependency():
    loaded = run(sys.executable, "-c", "import sys, bolt_py; print(*sys.modules)").stdout.split()
    assert "bolt_py" in loaded and not {"numpy", "lief", "capstone", "rich"} & set(loaded)


def test_every_name_exists_and_is_documented():
    for name in bolt_py.__all__:
        assert getattr(bolt_py, name).__name__ == name and f"`{name}" in DOCS.read_text()
    assert not hasattr(bolt_py, "missing")


def test_options_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        bolt_py.OptimizeOptions().split_eh = False


def test_the_operations_print_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    app, phases = build(PROGRAM, Path("app")), []
    bolt_py.instrument(app, "inst", bolt_py.InstrumentOptions(counter_file=Path("counts")))
    run("./inst")
    assert bolt_py.merge(["counts"], "fdata").files == 1
    assert entries(Path("fdata").read_text(), "step") == 5000
    result = bolt_py.optimize("app", "fdata", "out", progress=lambda *told: phases.append(told))
    assert result.after.taken < result.before.taken and phases[-1][1] == phases[-1][2]
    assert bolt_py.check(app, "out") == result.checked
    Path("text").write_text(f"S {symbols(app)['step']:x} 9\n")
    options = bolt_py.AggregateOptions(pre_aggregated=True)
    assert not bolt_py.aggregate(app, ["text"], "sampled", options).has_branches
    with pytest.raises(bolt_py.BoltError, match="missing: cannot read"):
        bolt_py.optimize(app, "missing", "out")
    with pytest.raises(bolt_py.TrainingError, match="list of words"):
        bolt_py.train_and_optimize(app, "{} 5", "out")
    assert capfd.readouterr() == ("", "")


def test_paths_may_be_strings_or_objects_everywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = build(PROGRAM, Path("app"))
    counted = bolt_py.instrument(app, "inst", bolt_py.InstrumentOptions(counter_file="counts"))
    assert counted.counter_file == str(tmp_path / "counts")
    options = bolt_py.OptimizeOptions(report="page", profiled_binary="unused")
    bolt_py.train_and_optimize(app, [app.absolute(), "5"], "out", options)
    assert Path("page").exists()
    with pytest.raises(bolt_py.TrainingError, match="list of words"):
        bolt_py.find_hot_files([app, 5])


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build(PROGRAM, Path("app"))
    exec("\n".join(re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)), {})
    assert run("./app.bolt").stdout == run("./app").stdout
