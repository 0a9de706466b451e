"""Making a command use another file where it would use the binary, which stays untouched."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from bolt_py.application import namespace
from bolt_py.application.launch import Launch
from bolt_py.errors import BadInputError, OutputError

PLACEHOLDER = re.compile(r"([-\w]+=)?\{\}")  # A whole argument, or the value of NAME={}.
SETTING = re.compile(r"([-\w]+=)(.*)", re.DOTALL)
LIBRARY_NAME = re.compile(r"\.so(\.|$)")


@contextmanager
def scratch_directory() -> Iterator[Path]:
    try:
        directory = TemporaryDirectory(prefix="bolt-")
    except OSError as error:
        raise OutputError(f"cannot make a temporary directory: {error.strerror}") from error
    with directory as name:
        yield Path(name)


@contextmanager
def stand_in(binary: Path, substitute: Path, command: Sequence[str]) -> Iterator[Launch]:
    """How to run `command` so that a copy of `substitute` stands in for `binary`."""
    real = binary.resolve()
    words = _fill_in(command, binary.absolute())
    if _is_same(words[0], binary):  # Not one of that name on PATH.
        words[0] = os.path.abspath(words[0])
    with scratch_directory() as scratch:
        copy = _copy(substitute, scratch / "copy", real)
        if namespace.can_cover(real, copy):
            yield Launch(words, prepare=partial(namespace.cover_file, real, copy))
            return
        # Beside the binary, a copy finds the same libraries and data.
        is_beside = os.access(real.parent, os.W_OK)
        sibling = (real.parent if is_beside else scratch) / f".bolt-{secrets.token_hex(6)}"
        try:
            _copy(substitute, sibling, real)
            variable = "LD_LIBRARY_PATH" if LIBRARY_NAME.search(real.name) else "PATH"
            links = _link_names(binary, sibling, scratch / "links", variable != "PATH")
            search_path = os.pathsep.join(filter(None, [str(links), os.environ.get(variable)]))
            executable, *rest = (_redirect(word, binary, sibling) for word in words)
            yield Launch(
                [words[0], *rest],  # The program still sees its own name.
                executable=executable,
                environment=os.environ | {variable: search_path},
                warnings=(_describe_gap(binary, variable, is_beside),),
            )
        finally:
            sibling.unlink(missing_ok=True)


def _fill_in(command: Sequence[str], path: Path) -> list[str]:
    return [
        word.removesuffix("{}") + str(path) if PLACEHOLDER.fullmatch(word) else word
        for word in command
    ]


def _redirect(word: str, binary: Path, copy: Path) -> str:
    """If the word is a path of the binary, one of the copy, as absolute or relative as it was."""
    setting, path = match.groups("") if (match := SETTING.fullmatch(word)) else ("", word)
    if "/" not in path or not _is_same(path, binary):
        return word
    return setting + (str(copy) if os.path.isabs(path) else f"./{os.path.relpath(copy)}")


def _is_same(path: str | Path, binary: Path) -> bool:
    return os.path.realpath(path) == os.path.realpath(binary)


def _copy(source: Path, target: Path, model: Path) -> Path:
    """With the model's times, so that make sees nothing to rebuild."""
    if not source.is_file() or not model.is_file():
        raise BadInputError(f"{model if source.is_file() else source}: not a regular file")
    try:
        shutil.copyfile(source, target)
        status = model.stat()
        target.chmod(status.st_mode & 0o777)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    except OSError as error:
        raise OutputError(f"{target}: cannot write: {error.strerror}") from error
    return target


def _link_names(binary: Path, copy: Path, directory: Path, with_neighbours: bool) -> Path:
    """Each name of the binary leads to the copy. A library's $ORIGIN will be this directory."""
    directory.mkdir()
    entries = {entry.name: entry for entry in [*binary.resolve().parent.iterdir(), binary]}
    for name, entry in entries.items():
        if _is_same(entry, binary):
            (directory / name).symlink_to(copy)
        elif with_neighbours:
            (directory / name).symlink_to(entry)
    return directory


def _describe_gap(binary: Path, variable: str, is_beside: bool) -> str:
    return (
        f"this system allows no private mounts, so a copy stood in for {binary} only as {{}} and "
        f"through {variable}; a script, RPATH or dlopen that has its path still used the original"
        + "; the copy could not be put beside it, where it may look for files"
        * (not is_beside)
    )
