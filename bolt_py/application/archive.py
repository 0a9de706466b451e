"""Reading ZIP files that came from elsewhere: wheels and saved profiles."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from bolt_py.errors import BadInputError

MAX_MEMBERS = 200_000
MAX_UNPACKED_BYTES = 16 << 30
CHUNK_BYTES = 1 << 20
# What zipfile raises for damage, encryption and unknown methods.
DAMAGE = (BadZipFile, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, OSError)


def open_archive(path: Path, what: str) -> ZipFile:
    """Refuses member names that are not plain relative paths, and archives past the limits."""
    with _reading(path, what):
        archive = ZipFile(path)
    if problem := _find_problem(archive.infolist()):
        archive.close()
        raise BadInputError(f"{path}: {problem}")
    return archive


def read_member(archive: ZipFile, member: ZipInfo) -> Iterator[bytes]:
    """Never more than the size that the archive states."""
    where = f"{archive.filename}: {member.filename}"
    with _reading(where, "a readable member"), archive.open(member) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _find_problem(members: list[ZipInfo]) -> str:
    if len(members) > MAX_MEMBERS:
        return f"it has more members than the limit of {MAX_MEMBERS:,}"
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        return f"unpacked, it is larger than the limit of {MAX_UNPACKED_BYTES >> 30} GiB"
    seen = set()
    for member in members:
        name = PureWindowsPath(member.orig_filename)  # Either kind of slash divides it.
        if name.anchor or ".." in name.parts or not name.parts or "\0" in member.orig_filename:
            return f"the path of its member {member.orig_filename!r} leads outside it"
        if name.parts in seen and not member.is_dir():
            return f"it has two members named {member.filename!r}"
        seen.add(name.parts)
    return ""


@contextmanager
def _reading(where: Path | str, what: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        if isinstance(error, OSError) and error.strerror:
            raise BadInputError(f"{where}: cannot read: {error.strerror}") from error
        raise BadInputError(f"{where}: not {what}: {str(error) or 'it is cut short'}") from error
