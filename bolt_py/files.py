"""Opening inputs and replacing outputs, with errors that name the file."""

import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bolt_py.errors import BadInputError, OutputError

PathLike = str | os.PathLike[str]


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise BadInputError(f"{path}: cannot read: {error.strerror}") from error


@contextmanager
def open_output(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    target = Path(os.path.realpath(path))
    scratch = target.parent / f".bolt-{secrets.token_hex(6)}.tmp"
    try:
        if path.exists() and not stat.S_ISREG(path.stat().st_mode):
            with path.open("wb") as device:  # A pipe or /dev/null must not be replaced.
                yield device
            return
        descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            with open(descriptor, "wb") as file:
                yield file
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"{path}: cannot write: {error.strerror}") from error


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Refuse, before the long work, outputs that cannot be written or would replace an input."""
    taken = {os.path.realpath(path): "an input" for path in inputs}
    for path in outputs:
        real = os.path.realpath(path)
        if os.path.isdir(real):
            raise OutputError(f"{path}: cannot write: it is a directory")
        if not os.path.isdir(os.path.dirname(real)):
            raise OutputError(f"{path}: cannot write: its directory does not exist")
        if real in taken and not real.startswith("/dev/"):
            raise OutputError(f"{path}: this output is also {taken[real]}; choose another name")
        taken[real] = "another output"


def as_paths(paths: Sequence[PathLike]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not listed:
        raise BadInputError("no profile was given")
    return [Path(path) for path in listed]
