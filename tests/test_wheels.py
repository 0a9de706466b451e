"""`bolt pkg.whl -o dist/pkg.whl -- COMMAND`."""

import csv
import hashlib
import os
import sys
import zipfile
from base64 import urlsafe_b64encode
from pathlib import Path

import pytest
from applications import build_library
from commands import call
from toolchain import build, run, symbols, tool

from bolt_py.application import archive, speedup

pytestmark = pytest.mark.usefixtures("workplace")
WHEEL = "pkg-1.0-py3-none-linux_x86_64.whl"
INFO = "pkg-1.0.dist-info"
EXTENSION = """
long work(long);
__attribute__((noipa)) long again(long x) { return x % 5 ? x * 3 : x / 11; }
long run(long n) { long sum = work(n); while (n--) sum += again(n); return sum; }
"""
MODULE = """import ctypes, os, time
print(ctypes.CDLL(os.path.dirname(__file__) + "/ext.so").run(3000000))
time.sleep(0.2)
"""
COMMAND = [sys.executable, "-S", "-c", "import pkg"]


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    place = tmp_path_factory.mktemp("members")
    bundled = build_library("work", place / "libwork-0123abcd.so")
    flags = ["-shared", "-fPIC", f"-L{place}", "-lwork-0123abcd", "-Wl,-rpath,$ORIGIN/../pkg.libs"]
    return {
        "pkg/": b"",
        "pkg/__init__.py": MODULE,
        "pkg/a, b.txt": "data",
        "pkg/ext.so": build(EXTENSION, place / "ext.so", *flags).read_bytes(),
        "pkg.libs/libwork.so": bundled.read_bytes(),
        f"pkg.libs/{bundled.name}": bundled.read_bytes(),
        f"{INFO}/METADATA": "Metadata-Version: 2.1\nName: pkg\nVersion: 1.0\n",
        f"{INFO}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-linux_x86_64\n",
        f"{INFO}/RECORD": "",
    }


def pack(members):
    with zipfile.ZipFile(WHEEL, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in members.items():
            wheel.writestr(name, content)


def headers(path):
    with zipfile.ZipFile(path) as wheel:
        return [(m.filename, m.date_time, m.external_attr, m.compress_type) for m in wheel.filelist]


def test_an_installed_copy_trains_the_wheel(members, system, monkeypatch):
    pack(members)
    with zipfile.ZipFile(WHEEL) as wheel:
        wheel.extractall("site")
    run(tool("strip"), "site/pkg/ext.so")
    monkeypatch.setenv("PYTHONPATH", "site")
    monkeypatch.setattr(speedup, "MIN_PAIRS", 1)
    monkeypatch.setattr(speedup, "MAX_PAIRS", 1)
    said = call("bolt", WHEEL, "-o", "dist/", "-measure", "-save-profile=saved", "--", *COMMAND)
    assert "same exit status and output" in said.stdout
    assert headers(f"dist/{WHEEL}") == headers(WHEEL)
    with zipfile.ZipFile(f"dist/{WHEEL}") as wheel:
        contents = {name: wheel.read(name) for name in wheel.namelist() if name != "pkg/"}
    *rows, last = csv.reader(contents.pop(f"{INFO}/RECORD").decode().splitlines())
    assert last == [f"{INFO}/RECORD", "", ""]
    assert rows == [[name, digest(data), str(len(data))] for name, data in contents.items()]
    changed = {
        name for name in contents if name.endswith(".so") and contents[name] != members[name]
    }
    assert changed == {"pkg/ext.so", "pkg.libs/libwork-0123abcd.so"}
    call("bolt", WHEEL, "-data=saved", "-o", "again.whl")
    assert Path("again.whl").read_bytes() == Path(f"dist/{WHEEL}").read_bytes()
    call("bolt", WHEEL, "-data=saved", "-o", "dist", "-stats-json=dist/stats")
    run(sys.executable, "-m", "pip", "install", "--no-index", "--target=new", f"dist/{WHEEL}")
    assert run(*COMMAND, env={"PYTHONPATH": "new"}).stdout == run(*COMMAND).stdout
    old, new = (symbols(f"{site}/pkg.libs/libwork-0123abcd.so") for site in ("site", "new"))
    assert old["work_step"] != new["work_step"]


def digest(data):
    return "sha256=" + urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def refusal(status=1):
    said = call("bolt", WHEEL, "-o", f"dist/{WHEEL}", "--", "true", status=status)
    assert os.listdir() == [WHEEL]
    return said.stderr


def test_a_wheel_that_is_not_installed(members):
    pack(members)
    assert "must use an installed copy" in refusal(5)


@pytest.mark.parametrize("name", ["../outside.so", "/outside", "pkg/../../x", "..\\x", "C:/x"])
def test_a_member_that_leads_outside_is_refused(members, name):
    pack(members | {name: members["pkg/ext.so"]})
    assert "leads outside" in refusal()


@pytest.mark.parametrize("limit", ["MAX_MEMBERS", "MAX_UNPACKED_BYTES"])
def test_limits(members, limit, monkeypatch):
    pack(members)
    monkeypatch.setattr(archive, limit, 5)
    assert "the limit of" in refusal()


def test_damage_is_found_before_training(members):
    pack(members)
    whole = Path(WHEEL).read_bytes()
    at = whole.index(b"pkg/ext.so") + 200
    Path(WHEEL).write_bytes(whole[:at] + bytes(8) + whole[at + 8 :])
    assert "pkg/ext.so: not a readable member" in refusal()
    Path(WHEEL).write_bytes(whole[:-30])
    assert "not a wheel" in refusal()
    pack({name: members[name] for name in members if "RECORD" not in name})
    assert "RECORD" in refusal()
    pack({name: members[name] for name in members if ".so" not in name})
    assert "no ELF" in refusal()
