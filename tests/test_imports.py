"""The package's layers, as docs/architecture.md lists them."""

import ast
import re
from functools import cache

from toolchain import ROOT

PACKAGE = ROOT / "bolt_py"
OWNERS = {"capstone": "arch", "keystone": "arch", "elftools": "dwarf", "rich": "cli"}


@cache
def imports():
    return list(find_imports())


def find_imports():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((layer, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{a.name}".split(".")) for a in node.names)


def test_imports_point_down_the_documented_list():
    page = (ROOT / "docs" / "architecture.md").read_text()
    layers = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page, re.M)
    found = {(a, b[1]) for a, b in imports() if b[0] == "bolt_py" and b[1:] and b[1] in layers}
    assert len(found) > len(layers)
    assert [(a, b) for a, b in found if layers.index(a) > layers.index(b)] == []


def test_the_verifier_shares_nothing_with_the_emitter():
    used = {name[1] for layer, name in imports() if (layer, name[0]) == ("verify", "bolt_py")}
    assert used <= {"verify", "arch", "elf", "workers", "arrays", "errors"}


def test_each_library_has_one_user():
    assert {(n[0], layer) for layer, n in imports() if n[0] in OWNERS} == set(OWNERS.items())
