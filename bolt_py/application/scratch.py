"""Temporary directories, and counter files that a command can reach after it changes its user."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import gettempdir, mkdtemp

from bolt_py.errors import OutputError

PASS_THROUGH = 0o711  # Others can open a file whose name they know, and can list none.


@contextmanager
def scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Only we can enter it. In a `parent` of the user's, its name is hidden."""
    try:
        directory = Path(mkdtemp(prefix=".bolt-" if parent else "bolt-", dir=parent))
    except OSError as error:
        place = parent or "TMPDIR"
        raise OutputError(f"{place}: cannot make a directory there: {error.strerror}") from error
    try:
        yield directory.resolve()
    finally:
        _remove(directory)


@contextmanager
def reachable_directory() -> Iterator[Path]:
    """Root can become another user, who must then be able to pass all directories above it."""
    usual = Path(gettempdir()).resolve()
    is_hidden = any(not path.stat().st_mode & stat.S_IXOTH for path in [usual, *usual.parents])
    must_move = is_hidden and not os.geteuid() and os.access("/tmp", os.W_OK)
    with scratch_directory(Path("/tmp") if must_move else None) as directory:
        yield directory


def secret_directory(parent: Path) -> Path:
    """A new directory in `parent`. If we are root, any user who learns its name can enter."""
    directory = parent / secrets.token_hex(12)
    directory.mkdir()
    for each in (directory, parent) if not os.geteuid() else ():
        each.chmod(PASS_THROUGH)
    return directory


class Counters:
    """Counter files that any user can write who reaches them, in a directory that none can enter.

    A command gets in through a view of that directory, mounted in its own namespace alone.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._files: list[Path] = []

    def create(self) -> Path:
        path = self.directory / secrets.token_hex(12)
        path.touch()
        path.chmod(0o600 if os.geteuid() else 0o666)
        self._files.append(path)
        return path

    def make_view(self) -> Path:
        """What is to cover the directory."""
        return self._link_into(self.directory / "view")

    def link_below(self, root: Path) -> None:
        """Let a process find the files after a chroot. It must be on the same file system."""
        inside = root / self.directory.relative_to("/")
        if inside.resolve().is_relative_to(root):  # No link of the tree may lead us out of it.
            self._link_into(inside)

    def open_to_those_who_know(self) -> None:
        """Without mounts, the names are the secret. They stand only in the instrumented files."""
        if not os.geteuid():
            self.directory.chmod(PASS_THROUGH)

    def _link_into(self, directory: Path) -> Path:
        directory.mkdir(parents=True)
        directory.chmod(PASS_THROUGH)
        for path in self._files:
            os.link(path, directory / path.name)
        return directory


def _remove(directory: Path) -> None:
    """A copied tree may have read-only directories."""
    pending, found = [directory] if directory.exists() else [], []
    while pending:
        found.append(pending.pop())
        found[-1].chmod(stat.S_IRWXU)
        for entry in list(os.scandir(found[-1])):
            if entry.is_dir(follow_symlinks=False):
                pending.append(Path(entry))
            else:
                os.unlink(entry)
    for emptied in reversed(found):
        emptied.rmdir()
