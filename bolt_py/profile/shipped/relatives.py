"""Adding up the samples of an original and of the files that were made from it."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from bolt_py.elf import constants as c
from bolt_py.elf.address_map import MAP_MAGIC
from bolt_py.elf.binary import Binary, read_binary
from bolt_py.elf.headers import MAX_SEGMENTS, SEGMENT_HEADER, Segment, read_file_header
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError, BoltError
from bolt_py.origin.image import restore_original
from bolt_py.origin.new_code import NewCode, is_optimized, read_new_code
from bolt_py.profile.model import Recording, Target, combine
from bolt_py.profile.perf.file import normal_build_id
from bolt_py.profile.perf.listing import recorded_builds
from bolt_py.profile.shipped.translation import translate_recording


class Relative(NamedTuple):
    target: Target
    code: NewCode | None = None  # None for the original.


class Family:
    """A file, its original if it is optimized, and the outputs of that original."""

    def __init__(self, binary: Binary, target_of: Callable[[Binary], Target]) -> None:
        self._binary = binary
        self._target_of = target_of
        self._code = read_new_code(binary) if is_optimized(binary) else None
        self._relative_at = cache(self._look_at)

    def translate(self, recording: Recording) -> Recording:
        """For a recording of the file itself."""
        return self._translate(recording, self._code)

    def read(self, path: Path, read: Callable[[Path, Target], Recording]) -> Recording:
        """The sum over all of the family that the recording lists, in the original's addresses."""
        relatives = [Relative(self._target_of(self._binary), self._code), *self._others(path)]
        ids = frozenset(normal_build_id(relative.target.build_id) for relative in relatives)
        parts, errors = [], []
        for target, code in relatives:
            try:
                recording = read(path, replace(target, relatives=ids - {b""}, new_code=code))
                parts.append(self._translate(recording, code))
            except BadInputError as error:
                errors.append(error)
        if not parts:
            raise errors[0]
        if any(part.has_branches for part in parts):
            parts = [part for part in parts if part.has_branches]
        total = combine(parts)
        total.samples = parts[0].samples  # Each pass has counted all of them.
        total.ignored = max(0, total.ignored - (len(parts) - 1) * total.samples)
        total.warnings = list(dict.fromkeys(total.warnings))
        return total

    def _translate(self, recording: Recording, code: NewCode | None) -> Recording:
        return translate_recording(recording, code, self._original) if code else recording

    @cached_property
    def _original(self) -> Binary:
        return restore_original(self._code) if self._code else self._binary

    @cached_property
    def _digest(self) -> bytes:
        code, data = self._code, self._binary.data
        return code.map.input_digest if code else hashlib.sha256(data).digest()

    @property
    def _build_id(self) -> bytes:
        return self._code.map.input_build_id if self._code else self._binary.build_id

    def _others(self, recording: Path) -> Iterator[Relative]:
        """A map of version 2 describes the original. Any other must be where it was recorded."""
        seen = {normal_build_id(self._binary.build_id), b""}
        for path, ids in recorded_builds(recording).items():
            if self._code and normal_build_id(self._build_id) in ids - seen:
                segments = tuple(map(tuple, self._code.map.input_code.tolist()))
                own = self._target_of(self._original)
                seen.add(normal_build_id(self._build_id))
                name = os.fsdecode(os.path.basename(path))
                yield Relative(replace(own, name=name, build_id=self._build_id, segments=segments))
            found = self._relative_at(Path(os.fsdecode(path))) if ids - seen else None
            if found and (found_id := normal_build_id(found.target.build_id)) in ids - seen:
                seen.add(found_id)
                yield found

    def _look_at(self, path: Path) -> Relative | None:
        try:
            if not path.is_absolute() or not path.is_file():
                return None
            if _has_map(path):
                code = read_new_code(read_binary(path))
                same_id = self._build_id and code.map.input_build_id == self._build_id
                if same_id or code.map.input_digest == self._digest:
                    return Relative(self._target_of(code.output), code)
            elif self._code and self._code.map.version == 1:
                with path.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").digest() == self._digest:
                        return Relative(self._target_of(read_binary(path)))
        except (OSError, BoltError):
            pass  # Most recorded files have nothing to do with this one.
        return None


def _has_map(path: Path) -> bool:
    """Without reading the whole file."""
    with path.open("rb") as file:
        header = read_file_header(Reader.over(str(path), file.read(c.PAGE_SIZE)))
        file.seek(min(header.segment_table, 1 << 62))
        table = file.read(SEGMENT_HEADER.size * min(header.segment_count, MAX_SEGMENTS))
        whole = table[: len(table) - len(table) % SEGMENT_HEADER.size]
        return any(
            os.pread(file.fileno(), len(MAP_MAGIC), min(segment.offset, 1 << 62)) == MAP_MAGIC
            for segment in (Segment(*fields) for fields in SEGMENT_HEADER.iter_unpack(whole))
            if segment.type == c.PT_LOAD
        )
