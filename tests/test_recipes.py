"""The manual's links, and those of its shell commands that need only a compiler."""

import os
import re
from pathlib import Path

import pytest
from commands import PROGRAM
from toolchain import ROOT, build, run, tool

CODE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "samples/workloads/README.md"]


def prose(page):
    return CODE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def replay(page, heading):
    """Run the first block of code below a heading, as it is written."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    script = CODE.search(section)[2].replace("ARGS...", "5000")
    path = os.pathsep.join([str(Path(tool("bolt")).parent), os.environ["PATH"]])
    run("sh", "-ec", script, env=os.environ | {"PATH": path})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


@pytest.mark.parametrize("heading", ["The one command", "Instrumentation"])
def test_the_user_guide_optimizes_a_program(workplace, heading):
    build(PROGRAM, Path("app"))
    replay("user-guide.md", heading)
    assert run("./app.bolt").stdout == run("./app").stdout


def test_cpythons_steps_optimize_a_stand_in(workplace):
    build(PROGRAM, Path("python"), "-g")
    replay("recipes.md", "CPython")
    assert run("./python.bolt").stdout == run("./python").stdout
