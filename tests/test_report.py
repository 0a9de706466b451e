"""The HTML report, as a browser shows it."""

import html
import json
import os
import re

import pytest
from commands import PROGRAM, call
from toolchain import build, run, tool, train

BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *["--no-sandbox"] * (os.geteuid() == 0),
]
# Appended to the page: uses it as a reader would, and leaves what it saw in the document.
VISIT = """<script>
const rows = id => [...document.querySelectorAll(`#${id} tbody tr`)].map(
    row => [...row.cells].map(cell => cell.textContent));
const click = n => (document.querySelectorAll("#hottest th button")[n].click(), rows("hottest"));
document.body.textContent = JSON.stringify({
    title: document.title, scripts: document.scripts.length, text: document.body.innerText,
    maps: [...document.querySelectorAll("svg.map")].map(map => [
        map.getAttribute("viewBox"), map.querySelectorAll('path[d^="M"]').length]),
    left: rows("left-alone"), first: rows("hottest"),
    largest: click(2), smallest: click(2), named: click(0)});
</script>"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    app = build(PROGRAM, tmp_path_factory.mktemp("report") / "a<b>&c")
    renames = ["--redefine-sym=rare=_ZN5space4rareEm", "--redefine-sym=step=<script>"]
    run(tool("objcopy"), *renames, app)
    page = app.with_name("report.html")
    flags = ["-o", f"{app}.bolt", "-report", page, "-skip-funcs=.*rare.*"]
    call("bolt", app, "-data", train(app), *flags)
    return page


@pytest.fixture(scope="module")
def seen(report):
    visited = report.with_name("visited.html")
    visited.write_text(report.read_text() + VISIT)
    profile = f"--user-data-dir={report.with_name('browser')}"
    dom = run(tool("chromium"), *BROWSER_FLAGS, profile, "--dump-dom", visited.as_uri()).stdout
    return json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom)[1]))


def test_needs_no_other_file(report):
    assert not re.search(r'src=|url\(|@import|href="(?!data:)', report.read_text())


def test_names_stay_text(seen):
    assert seen["title"].startswith("a<b>&c") and seen["scripts"] == 2
    assert "<script>" in [row[0] for row in seen["first"]]


def test_shows_the_figures_and_two_maps_on_one_scale(seen):
    assert all(word in seen["text"] for word in ("Taken branches", "Cache lines", "pages"))
    (old_box, old_colours), (new_box, new_colours) = seen["maps"]
    assert old_box == new_box and old_colours and new_colours


def test_a_function_left_alone_has_its_reason_and_remedy(seen):
    ((name, _, _, reason, remedy),) = seen["left"]
    assert name == "space::rare(unsigned long)"
    assert (reason, remedy) == ("-skip-funcs names it", "Take it out of -skip-funcs.")


def test_sorting(seen):
    shares = [float(row[1].rstrip("%")) for row in seen["first"]]
    assert shares == sorted(shares, reverse=True)
    sizes = sorted(int(row[2]) for row in seen["first"])
    assert [int(row[2]) for row in seen["smallest"]] == sizes
    assert [int(row[2]) for row in seen["largest"]] == sizes[::-1]
    assert [row[0] for row in seen["named"]] == sorted(row[0] for row in seen["first"])[::-1]
