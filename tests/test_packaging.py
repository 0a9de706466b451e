"""The package, installed outside the checkout. Its dependencies come from this environment."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from commands import PROGRAM
from toolchain import ROOT, build, run, symbols, tool

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def wheel(directory):
    """Built from a copy, since building leaves files behind."""
    source = directory / "source"
    shutil.copytree(ROOT / "bolt_py", source / "bolt_py")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", directory, source)
    shutil.rmtree(source)
    return next(directory.glob("*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    tool("git")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_commands_run(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("env", symlinks=True)
    commands = tmp_path / "env" / "bin"
    run(*PIP, "--python", commands / "python", "install", "--no-deps", source(tmp_path))
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = run(commands / "python", "-c", "import bolt_py; print(bolt_py.__file__)").stdout
    assert found.startswith(str(packages)) and (packages / "bolt_py" / "py.typed").exists()

    app = build(PROGRAM, tmp_path / "app")
    run(commands / "bolt", app, "-o=out", "-report=page.html", "-save-profile=saved", "--", "{}")
    assert run("./out").stdout == run(app).stdout and "<svg" in Path("page.html").read_text()
    assert run(commands / "merge-fdata", "saved").stdout == Path("saved").read_text()
    Path("text").write_text(f"S {symbols(app)['step']:x} 9\n")
    run(commands / "perf2bolt", app, "-pa", "-p=text", "-o=sampled")
    assert "1 step 0 9" in Path("sampled").read_text()
