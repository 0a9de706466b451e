"""A Python wheel. A command uses an installed copy, whose files are known by their content."""

import csv
import hashlib
import io
import os
import re
import shutil
from base64 import urlsafe_b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from zipfile import ZipFile, ZipInfo

from bolt_py.application.archive import CHUNK_BYTES, open_archive, read_member
from bolt_py.application.launch import Launch
from bolt_py.application.package import (
    DEBUG_SUFFIX,
    Package,
    Replace,
    Substitute,
    is_loadable,
    search_first,
)
from bolt_py.application.usage import Usage, observe
from bolt_py.application.words import redirect
from bolt_py.elf.binary import read_binary
from bolt_py.errors import BadInputError, BoltError
from bolt_py.files import check_outputs, open_input, open_output
from bolt_py.profile.formats.counter_file import code_digest

RECORD = re.compile(r"[^/]+\.dist-info/RECORD")
SIGNATURES = (".jws", ".p7s")
IMPORTED_DATA = re.compile(r"[^/]+\.data/(pure|plat)lib/")


class _Marks(NamedTuple):
    build_id: bytes
    code: bytes


class Wheel(Package):
    def __init__(self, path: Path, scratch: Path) -> None:
        """Reads every member, so damage is found at once. ELF files are unpacked in `scratch`."""
        self.path, self.files, self.warnings = path, {}, []
        with open_archive(path, "a wheel") as archive:
            records = list(filter(RECORD.fullmatch, archive.namelist()))
            if len(records) != 1:
                raise BadInputError(f"{path}: not a wheel: it needs one NAME.dist-info/RECORD")
            self._record = records[0]
            for index, member in enumerate(archive.infolist()):
                chunks = read_member(archive, member)
                if is_loadable(member.filename, first := next(chunks, b"")):
                    file = scratch / str(index) / PurePosixPath(member.filename).name
                    _unpack(chain([first], chunks), file)
                    self.files[member.filename] = file
                for _ in chunks:
                    pass
            self._signatures = {self._record + end for end in SIGNATURES} & {*archive.namelist()}

    def observe(self, launch: Launch) -> Usage:
        """A program may end too soon to be seen in /proc, unlike a Python with its modules."""
        programs = filter(
            None, map(shutil.which, [launch.words[0], *map(os.path.basename, self.files)])
        )
        return observe(launch, watched={Path(program).resolve() for program in programs})

    def locate(self, used: Iterable[str]) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in map(Path, sorted(used)):
            if path.is_file() and (marks := _read_marks(path)):
                likeness = partial(self._likeness, path, marks)
                names = [name for name in self._marks if any(likeness(name)[:2])]
                if names:
                    found[max(names, key=likeness)].append(path)
        return dict(found)

    def counted_file(self, name: str, places: Sequence[Path]) -> Path:
        """An installer may have given the installed file library paths that it needs."""
        installed = _read_marks(places[0])
        has_same_code = installed and installed.code == self._marks[name].code
        return places[0] if has_same_code else self.files[name]

    def imitate(
        self, directory: Path, substitutes: Mapping[str, Substitute], words: Sequence[str]
    ) -> Launch:
        """An unpacked wheel can be imported."""
        with open_archive(self.path, "a wheel") as archive:
            for member in archive.infolist():
                if not member.is_dir():
                    content = _content(archive, member, _files_of(substitutes))
                    _unpack(content, directory / _installed_name(member.filename))
        copies = {
            str(place): directory / _installed_name(name)
            for name, substitute in substitutes.items()
            for place in substitute.places
        }

        def find_copy(word: str) -> Path | None:
            return copies.get(os.path.realpath(word)) if "/" in word else None

        environment = os.environ | {
            "PYTHONPATH": search_first(os.environ, "PYTHONPATH", [directory]),
            "PATH": search_first(os.environ, "PATH", directory.glob("*.data/scripts")),
        }
        return Launch([redirect(word, find_copy) for word in words], None, environment)

    def check_output(self, output: Path, others: list[Path], inputs: list[Path]) -> Path:
        """As with pip and auditwheel, the output may be a directory, or lie in a missing one."""
        output = output / self.path.name if output.is_dir() else output
        missing = [path for path in output.parents if not os.path.lexists(path)]
        check_outputs([missing[-1] if missing else output, *others], [self.path, *inputs])
        return output

    @contextmanager
    def write_copy(self, output: Path) -> Iterator[Replace]:
        replaced: dict[str, Path] = {}
        yield replaced.__setitem__
        with suppress(OSError):  # Opening the output then says why.
            output.parent.mkdir(parents=True, exist_ok=True)
        with (
            open_archive(self.path, "a wheel") as archive,
            open_output(output) as file,
            ZipFile(file, "w") as copy,
        ):
            record = self._make_record(archive, replaced)
            for member in archive.infolist():
                is_record = member.filename == self._record
                size = len(record) if is_record else _size(member, replaced)
                with copy.open(_header_like(member, size), "w") as target:
                    target.writelines(
                        [record] if is_record else _content(archive, member, replaced)
                    )
        self.warnings += [f"{name} no longer fits; sign the output" for name in self._signatures]
        self.warnings += [
            f"{name}: its new debug file is dropped, since a wheel keeps its members"
            for name, file in replaced.items()
            if Path(f"{file}{DEBUG_SUFFIX}").exists()
        ]

    def _make_record(self, archive: ZipFile, replaced: Mapping[str, Path]) -> bytes:
        text = io.StringIO()
        rows = csv.writer(text, lineterminator="\n")
        for member in archive.infolist():
            if not member.is_dir() and member.filename not in (self._record, *self._signatures):
                digest = hashlib.sha256()
                for chunk in _content(archive, member, replaced):
                    digest.update(chunk)
                encoded = urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
                rows.writerow([member.filename, f"sha256={encoded}", _size(member, replaced)])
        rows.writerow([self._record, "", ""])
        return text.getvalue().encode()

    @cached_property
    def _marks(self) -> dict[str, _Marks]:
        return {name: marks for name, file in self.files.items() if (marks := _read_marks(file))}

    def _likeness(self, path: Path, marks: _Marks, name: str) -> tuple[bool, bool, list[bool]]:
        """A wheel has copies where a tree has links. Their names tell those apart."""
        own = self._marks[name]
        endings = zip(reversed(name.split("/")), reversed(path.parts))
        has_same_id = bool(own.build_id) and own.build_id == marks.build_id
        return own.code == marks.code, has_same_id, [a == b for a, b in endings]


def _read_marks(path: Path) -> _Marks | None:
    with suppress(BoltError):
        binary = read_binary(path)
        return _Marks(binary.build_id, code_digest(binary))
    return None


def _installed_name(name: str) -> str:
    return name[match.end() :].lstrip("/") if (match := IMPORTED_DATA.match(name)) else name


def _files_of(substitutes: Mapping[str, Substitute]) -> dict[str, Path]:
    return {name: substitute.file for name, substitute in substitutes.items()}


def _content(archive: ZipFile, member: ZipInfo, replaced: Mapping[str, Path]) -> Iterator[bytes]:
    if member.filename in replaced:
        with open_input(replaced[member.filename]) as file:
            yield from iter(partial(file.read, CHUNK_BYTES), b"")
    else:
        yield from read_member(archive, member)


def _size(member: ZipInfo, replaced: Mapping[str, Path]) -> int:
    file = replaced.get(member.filename)
    return file.stat().st_size if file else member.file_size


def _header_like(member: ZipInfo, size: int) -> ZipInfo:
    header = ZipInfo(member.filename, member.date_time)
    header.compress_type, header.file_size = member.compress_type, size
    header.create_system, header.external_attr = member.create_system, member.external_attr
    return header


def _unpack(content: Iterable[bytes], path: Path) -> None:
    with suppress(OSError):  # Opening the file then says why.
        path.parent.mkdir(parents=True, exist_ok=True)
    with open_output(path, 0o755) as file:
        file.writelines(content)
