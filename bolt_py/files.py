"""Opening inputs and replacing outputs, with errors that name the file."""

import errno
import fcntl
import io
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bolt_py.errors import BadInputError, OutputError

PathLike = str | os.PathLike[str]

MAX_LINKS = 40  # As in Linux.
PRIVILEGE_BITS = {stat.S_ISUID: "set-user-ID bit", stat.S_ISGID: "set-group-ID bit"}
CAPABILITIES = "security.capability"
SELINUX_LABEL = "security.selinux"  # Where it cannot be copied, the policy chooses it.
CONTENT_HASHES = ("security.ima", "security.evm")


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        is_unseekable = isinstance(error, io.UnsupportedOperation) or error.errno == errno.ESPIPE
        cause = "it is a pipe, and must be a regular file" if is_unseekable else error.strerror
        raise BadInputError(f"{path}: cannot read: {cause}") from error


@contextmanager
def open_output(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete.

    A device, a pipe or an open descriptor such as /dev/stdout is written through instead.
    """
    with writing(path):
        if (descriptor := _descriptor_of(path)) is not None:
            with open(os.dup(descriptor), "wb") as stream:
                yield stream
        elif _is_stream(path):
            with path.open("ab") as stream:
                yield stream
        else:
            target = Path(os.path.realpath(path))
            with _scratch_beside(target, mode) as (scratch, file):
                yield file
                file.close()
                _replace(target, scratch)


def write_binary(path: Path, data: bytes, original: Path, privileged: bool = True) -> list[str]:
    """Write a program with the mode and extended attributes of `original`. Returns warnings.

    Unless it is `privileged`, it gets no set-user-ID bit, set-group-ID bit or capabilities.
    """
    with writing(path):
        source, is_stream = original.stat(), _is_stream(path)
    attributes = _read_attributes(original)
    mode = stat.S_IMODE(source.st_mode)
    with open_output(path, mode & 0o777 | stat.S_IWUSR) as file:
        file.write(data)
        if is_stream:
            kept_mode, kept = mode & 0o777, {}  # A stream has no mode to lose.
        else:
            file.flush()  # A later write would clear the privileges.
            _copy_metadata(file.fileno(), source, attributes, privileged)
            kept_mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            kept = _read_attributes(file.fileno())
    lost = [name for bit, name in PRIVILEGE_BITS.items() if mode & bit & ~kept_mode]
    if (mode ^ kept_mode) & 0o777:
        lost.append(f"mode {mode & 0o777:o}")
    for name, value in attributes.items():
        if kept.get(name) != value and name != SELINUX_LABEL:
            lost.append("capabilities" if name == CAPABILITIES else f"attribute {name}")
    return [f"{path} does not have the input's {', '.join(lost)}"] if lost else []


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Refuse, before the long work, outputs that cannot be written or would replace an input."""
    taken = {_place_of(path): "an input" for path in inputs}
    for path in outputs:
        with writing(path):
            _try_writing(path)
        if (place := _place_of(path)) in taken and not path.is_char_device():
            raise OutputError(f"{path}: this output is also {taken[place]}; choose another name")
        taken[place] = "another output"


def as_paths(paths: Sequence[PathLike]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not listed:
        raise BadInputError("no profile was given")
    return [Path(path) for path in listed]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns what goes wrong into an OutputError that names the path."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{path}: cannot write: {error.strerror}") from error


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _descriptor_of(path: Path) -> int | None:
    """The descriptor of this process to which the path's links lead."""
    for _ in range(MAX_LINKS):
        if os.path.realpath(path.parent) == os.path.realpath("/proc/self/fd"):
            return int(path.name) if os.path.lexists(path) and path.name.isdecimal() else -1
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _is_stream(path: Path) -> bool:
    status = _status(path)
    return _descriptor_of(path) is not None or bool(status and not stat.S_ISREG(status.st_mode))


def _place_of(path: Path) -> tuple[int, int, str]:
    """The same for all ways to one directory entry. Replacing a hard link harms no other."""
    real = os.path.realpath(path)
    try:
        directory = os.stat(os.path.dirname(real))
    except OSError:
        return 0, 0, real
    return directory.st_dev, directory.st_ino, os.path.basename(real)


def _try_writing(path: Path) -> None:
    """Raise what writing would raise, and change nothing."""
    target = Path(os.path.realpath(path))
    if (descriptor := _descriptor_of(path)) is not None:
        if descriptor < 0 or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "it is not open for writing")
    elif not os.path.isdir(target.parent):
        raise OSError(errno.ENOENT, "its directory does not exist")
    elif target.is_dir():
        raise OSError(errno.EISDIR, "it is a directory")
    elif _is_stream(path):
        if path.is_socket() or not os.access(path, os.W_OK, effective_ids=True):
            raise OSError(errno.EACCES, "it cannot be opened for writing")
    else:
        with _scratch_beside(target, 0o600):
            pass
        directory, old = target.parent.stat(), _status(target)
        is_foreign = old and os.geteuid() not in (0, old.st_uid, directory.st_uid)
        if is_foreign and directory.st_mode & stat.S_ISVTX:
            raise OSError(errno.EPERM, "it belongs to another user")


@contextmanager
def _scratch_beside(target: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    scratch = target.parent / f".bolt-{secrets.token_hex(6)}.tmp"
    descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            yield scratch, file
    finally:
        scratch.unlink(missing_ok=True)


def _replace(target: Path, scratch: Path) -> None:
    try:
        scratch.replace(target)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        shutil.copy2(scratch, target)  # A file that is mounted into a container stays in place.


def _read_attributes(file: Path | int) -> dict[str, bytes]:
    with suppress(OSError):  # Not every file system has them.
        return {name: os.getxattr(file, name) for name in os.listxattr(file)}
    return {}


def _copy_metadata(
    file: int, source: os.stat_result, attributes: dict[str, bytes], privileged: bool
) -> None:
    """As far as it is permitted. A set-ID bit is kept only for the same user or group."""
    mode = source.st_mode & 0o777
    for bit, owner in ((stat.S_ISUID, (source.st_uid, -1)), (stat.S_ISGID, (-1, source.st_gid))):
        if privileged and source.st_mode & bit:
            with suppress(OSError):
                os.fchown(file, *owner)
                mode |= bit
    for name, value in attributes.items():
        if name not in CONTENT_HASHES and (privileged or name != CAPABILITIES):
            with suppress(OSError):
                os.setxattr(file, name, value)
    with suppress(OSError):
        os.fchmod(file, mode | source.st_mode & stat.S_ISVTX)
