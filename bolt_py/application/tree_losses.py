"""What works in a tree, but not in a faithful copy of it somewhere else."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from bolt_py.elf import constants as c
from bolt_py.elf.binary import read_binary
from bolt_py.errors import BoltError
from bolt_py.files import CAPABILITIES

LIBRARY_PATH_TAGS = (c.DT_NEEDED, c.DT_RPATH, c.DT_RUNPATH)
MOVE = "; put the output in the input's place to use it"
Entries = Mapping[str, os.stat_result]


def describe_paths(root: Path, entries: Entries, used: Iterable[str], output: Path) -> list[str]:
    """Links, and the library paths of the `used` files, that will not lead to the copy's own."""
    back, broken = [], []
    for name, status in entries.items():
        if stat.S_ISLNK(status.st_mode) and os.path.exists(root / name):
            meant = Path(os.path.normpath((output / name).parent / os.readlink(root / name)))
            if _lies_in(meant, root):
                back.append(f"the link {name}")
            elif not meant.is_relative_to(output) and not os.path.exists(meant):
                broken.append(f"the link {name}")
    for name in sorted(used):
        with suppress(BoltError):
            if any(_lies_in(path, root) for path in _library_paths(root / name)):
                back.append(f"the library path of {name}")
    return _warn(back, f"leads to the input{MOVE}") + _warn(broken, f"leads nowhere{MOVE}")


def describe_privileges(root: Path, entries: Entries, copy: Path) -> list[str]:
    programs = [name for name, status in entries.items() if _is_program(status)]
    lost = [name for name in programs if _privileges(root / name) != _privileges(copy / name)]
    return _warn(lost, "only root can copy its set-user-ID bit, set-group-ID bit or capabilities")


def _warn(names: list[str], problem: str) -> list[str]:
    more = f" and {len(names) - 1:,} more" * (len(names) > 1)
    return [f"{names[0]}{more}: {problem}"] if names else []


def _lies_in(path: Path, root: Path) -> bool:
    return path.is_absolute() and Path(os.path.realpath(path)).is_relative_to(root)


def _library_paths(path: Path) -> Iterator[Path]:
    binary = read_binary(path)
    for tag, offset, _ in binary.dynamic_entries:
        if tag in LIBRARY_PATH_TAGS:
            reader = binary.reader(binary.dynamic.get(c.DT_STRTAB, 0) + offset, "a library path")
            yield from map(Path, os.fsdecode(reader.string("a library path")).split(":"))


def _is_program(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and bool(status.st_mode & 0o111)


def _privileges(path: Path) -> tuple[int, bool]:
    has_capabilities = False
    with suppress(OSError):  # The file system has no extended attributes.
        has_capabilities = CAPABILITIES in os.listxattr(path)
    return path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID), has_capabilities
