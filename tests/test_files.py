"""Outputs: what kind of thing a path is, and what a program keeps besides its bytes."""

import os
import stat
import struct
import sys
from pathlib import Path

import pytest
from toolchain import run

from bolt_py.elf.binary import read_binary
from bolt_py.errors import BadInputError, OutputError
from bolt_py.files import CAPABILITIES, check_outputs, open_output, write_binary

NOBODY = 65534
BIND_SERVICE = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)


@pytest.fixture
def original(tmp_path):
    (tmp_path / "app").write_bytes(b"old")
    return tmp_path / "app"


def test_an_input_is_protected_wherever_it_lies(original, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    shared = type(tmp_path)(f"/dev/shm/bolt-test-{os.getpid()}")
    for output, source in ((shared, shared), (tmp_path / "link" / "app", original)):
        with pytest.raises(OutputError, match="also an input"):
            check_outputs([output], [source])
    with original.open("ab") as file, pytest.raises(OutputError, match="also an input"):
        check_outputs([tmp_path / f"/dev/fd/{file.fileno()}"], [original])


def test_a_hard_link_of_the_input_may_be_replaced(original, tmp_path):
    (tmp_path / "twin").hardlink_to(original)
    check_outputs([tmp_path / "twin", *[tmp_path / os.devnull] * 2], [original])
    write_binary(tmp_path / "twin", b"new", original)
    assert (original.read_bytes(), (tmp_path / "twin").read_bytes()) == (b"old", b"new")


@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_a_descriptor_is_written_through(tmp_path, mode):
    with (tmp_path / "log").open(mode, buffering=0) as log:
        (tmp_path / "link").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write(b"1")
        with open_output(tmp_path / "link") as file:
            file.write(b"2")
        log.write(b"3")
    assert (tmp_path / "log").read_bytes() == b"123"


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("missing/out", "directory does not exist"),
        ("app/out", "directory does not exist"),
        ("x" * 300, "too long"),
        ("loop", "symbolic links"),
        ("/proc/out", "cannot write"),
        ("/dev/fd/999", "not open for writing"),
    ],
)
def test_an_unwritable_output_is_found_early(original, tmp_path, name, problem):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OutputError, match=problem):
        check_outputs([tmp_path / name], [original])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["app", "loop"]


def test_a_read_only_directory_is_found_early(tmp_path):
    tmp_path.chmod(0o555)
    code = "import bolt_py.files as f; f.check_outputs([f.Path('out')], [])"
    plain = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    done = run(*plain, sys.executable, "-c", code, cwd=tmp_path, check=False)
    tmp_path.chmod(0o755)
    assert "out: cannot write: Permission denied" in done.stderr


@pytest.mark.parametrize("mode", [0o555, 0o777, 0o710, 0o4755, 0o2755])
def test_the_mode_is_kept(original, tmp_path, mode):
    original.chmod(mode)
    assert write_binary(tmp_path / "out", b"new", original) == []
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == mode


def test_privileges_are_kept_or_named(original, tmp_path):
    is_root, output = os.geteuid() == 0, tmp_path / "out"
    if is_root:
        os.chown(original, NOBODY, NOBODY)
        os.setxattr(original, CAPABILITIES, BIND_SERVICE)
    original.chmod(0o6755)
    assert write_binary(output, b"new", original) == []
    kept, source = output.stat(), original.stat()
    assert (kept.st_mode, kept.st_uid, kept.st_gid) == (0o106755, source.st_uid, source.st_gid)
    assert (CAPABILITIES in os.listxattr(output)) == is_root

    lost = "set-user-ID bit, set-group-ID bit" + ", capabilities" * is_root
    for path, privileged in ((tmp_path / os.devnull, True), (output, False)):
        (warning,) = write_binary(path, b"new", original, privileged)
        assert warning == f"{path} does not have the input's {lost}"
    assert output.stat().st_mode == 0o100755 and CAPABILITIES not in os.listxattr(output)


def test_a_set_id_bit_never_passes_to_another_user(original, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    original.chmod(0o4755)
    monkeypatch.setattr(os, "fchown", refuse)
    (warning,) = write_binary(tmp_path / "out", b"new", original)
    assert "set-user-ID" in warning and (tmp_path / "out").stat().st_mode == 0o100755


def test_a_pipe_in_place_of_a_program_is_named():
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb") as pipe, open(sys.executable, "rb") as program:
        pipe.write(program.read(4096))
        pipe.flush()
        with pytest.raises(BadInputError, match="it is a pipe"):
            read_binary(Path(f"/dev/fd/{reading}"))
