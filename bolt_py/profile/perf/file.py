"""The perf.data container, as a file, a pipe or a directory: header, events, feature sections."""

import os
import re
import shutil
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError
from bolt_py.files import open_input
from bolt_py.profile.perf.events import MIN_ATTR_SIZE, READ_LOST, Events, event_name
from bolt_py.profile.perf.records import (
    HEADER_RECORDS,
    LOSS_RECORDS,
    OTHER_USE_RECORDS,
    RECORD_ATTR,
    RECORD_BUILD_ID,
    RECORD_FEATURE,
    RECORD_HEADER,
    RECORD_LOST,
    Chunk,
    Record,
    RecordStream,
)

MAGIC = b"PERFILE2"
BIG_ENDIAN_MAGIC = MAGIC[::-1]
FIRST_VERSION_MAGIC = b"PERFFILE"
PIPE_HEADER_SIZE = 16
MAX_SECTION_SIZE = 1 << 26  # Of the sections that are read whole: events, ids, build ids.

FEATURE_BUILD_ID = 2
FEATURE_ARCH = 6
FEATURE_EVENT_DESC = 12
FEATURE_DIR_FORMAT = 24
BUILD_ID_SIZE = 20
MISC_BUILD_ID_SIZE = 1 << 15
MISC_FILTERED_BY_BPF = 1 << 15  # Samples that the user chose to drop.
EVENT_UPDATE_NAME = 2
DIRECTORY_HEADER = "data"  # The file with the header, in the directory of `--threads` or `--kcore`.

_SECTION = struct.Struct("<QQ")  # offset, size
# After magic and size: attr size, then attrs and data as sections, then the first 64 features.
_FILE_HEADER = struct.Struct("<5Q16xQ24x")
_FILE_HEADER_SIZE = PIPE_HEADER_SIZE + _FILE_HEADER.size
_FEATURES = {
    FEATURE_BUILD_ID: ("BUILD_ID", "the build id could not be checked"),
    FEATURE_ARCH: ("ARCH", "the recording's machine is unknown"),
    FEATURE_EVENT_DESC: ("EVENT_DESC", "events get generic names"),
}


def is_perf_data(head: bytes) -> bool:
    """Whether a file that starts with these 8 or more bytes is a perf recording."""
    return head.startswith((MAGIC, BIG_ENDIAN_MAGIC, FIRST_VERSION_MAGIC))


def normal_build_id(build_id: bytes) -> bytes:
    """perf keeps 20 bytes of an id, and its older versions pad shorter ones with zeros."""
    return build_id[:BUILD_ID_SIZE].rstrip(b"\0")


@contextmanager
def open_perf_file(path: Path, opened: BinaryIO | None = None) -> Iterator["PerfFile"]:
    if path.is_dir():
        if not (path / DIRECTORY_HEADER).is_file():
            raise BadInputError(
                f"{path}: a directory, and not one of `perf record`: it has no file named "
                f"{DIRECTORY_HEADER}"
            )
        path /= DIRECTORY_HEADER
    with nullcontext(opened) if opened else open_input(path) as file:
        head = file.read(PIPE_HEADER_SIZE)
        is_pipe_format = _check_magic(path, head)
        if is_pipe_format or file.seekable():
            yield PerfFile(str(path), file, is_pipe_format)
            return
        # The file format keeps its build ids at the end, so it has to be read out of order.
        with tempfile.TemporaryFile() as copy:
            copy.write(head)
            shutil.copyfileobj(file, copy)
            yield PerfFile(str(path), copy, is_pipe_format)


class PerfFile:
    """An open recording. In the pipe format, `events` and `build_ids` fill as it is read."""

    def __init__(self, where: str, file: BinaryIO, is_pipe_format: bool) -> None:
        self.where = where
        self.events = Events()
        self.build_ids: dict[bytes, set[bytes]] = {}  # By path.
        self.lost_build_ids = False  # If so, a warning has said it.
        self.machine = ""  # As `uname -m` names it.
        self.other_uses: set[int] = set()  # The kinds of OTHER_USE_RECORDS that it holds.
        self.incomplete = False  # If so, a warning has said it.
        self.warnings: list[str] = []
        self.seekable = file.seekable()
        self.size = file.seek(0, os.SEEK_END) if self.seekable else 0
        self.offset = 0  # How far the current pass has come.
        self._file = file
        self._start = PIPE_HEADER_SIZE
        self._end: int | None = None
        self._parts: list[Path] = []  # In a directory, a file of records for each CPU's buffer.
        self._losses = Counter[int]()  # By the kind of record that reports them.
        self._chunks_seen = 0
        if not is_pipe_format:
            self._read_header()

    @property
    def lost(self) -> int:
        """The records that the kernel or the processor had to drop."""
        # Where events count their own losses, perf repeats the buffers' in LOST_SAMPLES records.
        if any(event.read_format & READ_LOST for event in self.events.all):
            return max(self._losses.values(), default=0)
        return self._losses.total()

    def chunks(self) -> Iterator[Chunk]:
        """A pass over the records. A file that is not `seekable` allows only one."""
        number = done = 0
        for stream in self._streams():
            for chunk in stream.chunks():
                self.offset = done + stream.offset
                number += 1
                if number > self._chunks_seen:
                    self._chunks_seen = number
                    for record in chunk.records(HEADER_RECORDS | LOSS_RECORDS | OTHER_USE_RECORDS):
                        self._read_header_record(record)
                yield chunk
            done += stream.offset
            if stream.cut_short and not self.incomplete:
                self.incomplete = True
                self.warnings.append(
                    f"{stream.where}: the recording is cut short; all whole records are used"
                )

    def _streams(self) -> Iterator[RecordStream]:
        if self.seekable:
            self._file.seek(self._start)
        yield (stream := RecordStream(self.where, self._file, self._start, self._end))
        for path in self._parts:
            with open_input(path) as file:
                yield (stream := RecordStream(str(path), file, 0, None, stream.position))

    def _read_header(self) -> None:
        header = self._section(PIPE_HEADER_SIZE, _FILE_HEADER.size, "the header")
        attr_size, attrs, attrs_size, start, size, features = header.unpack(_FILE_HEADER, "header")
        self._read_events(self._section(attrs, attrs_size, "the event table"), attr_size)
        if not _FILE_HEADER_SIZE <= start <= self.size:
            raise BadInputError(f"{self.where}: the records start outside the file, at {start:#x}")
        self._start = start
        if size == 0:
            self._give_up_features("the data size is 0, as when `perf record` is killed")
        elif start + size > self.size:
            self._give_up_features(
                f"the file is cut short, with {self.size - start} of {size} bytes of records"
            )
        else:
            self._end = start + size
            self._read_features(features, start + size)
        if features >> FEATURE_DIR_FORMAT & 1:
            self._find_parts()

    def _find_parts(self) -> None:
        header = Path(self.where)
        numbered = {
            int(match[1]): path
            for path in header.parent.glob(f"{DIRECTORY_HEADER}.*")
            if (match := re.fullmatch(r"\.([0-9]+)", "".join(path.suffixes))) and path.is_file()
        }
        if not numbered or header.name != DIRECTORY_HEADER:
            raise BadInputError(
                f"{header}: only the header of a `perf record --threads` directory; its samples "
                "are in the files data.0, data.1 and so on, so name the whole directory"
            )
        if missing := set(range(len(numbered))) - numbered.keys():
            self._warn(f"the file data.{min(missing)} is missing, and with it one CPU's samples")
        self._parts = [numbered[number] for number in sorted(numbered)]
        self.size += sum(path.stat().st_size for path in self._parts)

    def _give_up_features(self, problem: str) -> None:
        self.incomplete = self.lost_build_ids = True
        self._warn(f"{problem}; all whole records are used, but the build id could not be checked")

    def _read_events(self, table: Reader, entry_size: int) -> None:
        if entry_size < MIN_ATTR_SIZE + _SECTION.size:
            raise BadInputError(f"{self.where}: an event cannot have the size {entry_size}")
        while table.left:
            attr = table.sub(entry_size - _SECTION.size, "an event")
            offset, size = table.unpack(_SECTION, "the place of an event's ids")
            self.events.add(attr, self._section(offset if size else 0, size, "the event id list"))

    def _read_features(self, present: int, table: int) -> None:
        """The table has a row for each feature that is present. Samples do without them all."""
        for feature, (name, loss) in _FEATURES.items():
            if not present >> feature & 1:
                continue
            row = table + _SECTION.size * (present & ((1 << feature) - 1)).bit_count()
            what = f"the {name} feature section"
            try:
                entry = self._section(row, _SECTION.size, f"the table entry of {what}")
                offset, size = entry.unpack(_SECTION, what)
                self._read_feature(feature, self._section(offset, size, what))
            except BadInputError as error:
                self.warnings.append(f"{error}; {loss}")
                if feature == FEATURE_BUILD_ID:
                    self.build_ids.clear()
                    self.lost_build_ids = True

    def _read_feature(self, feature: int, section: Reader) -> None:
        if feature == FEATURE_EVENT_DESC:
            self.events.read_names(section)
        elif feature == FEATURE_ARCH:
            self.machine = event_name(section.take(section.integer(4, "its size"), "the machine"))
        while feature == FEATURE_BUILD_ID and section.left:
            _, misc, size = section.unpack(RECORD_HEADER, "a build id entry")
            self._read_build_id(misc, section.sub(size - RECORD_HEADER.size, "a build id entry"))

    def _read_build_id(self, misc: int, entry: Reader) -> None:
        entry.skip(4, "the pid")
        field = entry.take(BUILD_ID_SIZE + 4, "the build id")
        size = field[BUILD_ID_SIZE] if misc & MISC_BUILD_ID_SIZE else BUILD_ID_SIZE
        path = entry.take(entry.left, "the path").partition(b"\0")[0]
        if build_id := normal_build_id(field[:size]):
            self.build_ids.setdefault(path, set()).add(build_id)

    def _read_header_record(self, record: Record) -> None:
        body = record.body
        if record.kind == RECORD_ATTR:
            size = body.at(body.offset + 4, "the event").integer(4, "the size of the event")
            self.events.add(body.sub(max(size, MIN_ATTR_SIZE), "the event"), body)
        elif record.kind == RECORD_BUILD_ID:
            self._read_build_id(record.misc, body)
        elif record.kind in OTHER_USE_RECORDS:
            self.other_uses.add(record.kind)
        elif record.kind in LOSS_RECORDS:
            body.skip(8 * (record.kind == RECORD_LOST), "the event id")
            if not record.misc & MISC_FILTERED_BY_BPF:
                self._losses[record.kind] += body.integer(8, "the number of lost records")
        elif record.kind == RECORD_FEATURE:
            self._read_feature(body.integer(8, "the feature number"), body)
        elif body.integer(8, "the kind of update") == EVENT_UPDATE_NAME:
            event = self.events.by_id.get(body.integer(8, "the event id"))
            if event is not None:
                event.name = event_name(body.take(body.left, "the event name")) or event.name

    def _section(self, offset: int, size: int, what: str) -> Reader:
        place = f"(offset {offset:#x}, size {size:#x})"
        if offset + size > self.size:
            raise BadInputError(f"{self.where}: {what} lies outside the file {place}")
        if size > MAX_SECTION_SIZE:
            raise BadInputError(f"{self.where}: {what} is over {MAX_SECTION_SIZE} bytes {place}")
        self._file.seek(offset)
        return Reader.over(f"{self.where}: {what}", self._file.read(size))

    def _warn(self, problem: str) -> None:
        self.warnings.append(f"{self.where}: {problem}")


def _check_magic(path: Path, head: bytes) -> bool:
    """Refuse what cannot be read, and return whether the rest is in the pipe format."""
    if not head:
        raise BadInputError(f"{path}: the file is empty")
    if head.startswith(BIG_ENDIAN_MAGIC):
        raise BadInputError(f"{path}: recorded on a big-endian machine, so not on x86-64")
    if head.startswith(FIRST_VERSION_MAGIC):
        raise BadInputError(f"{path}: the first version of the perf.data format is not supported")
    if not head.startswith(MAGIC):
        raise BadInputError(
            f"{path}: not a perf.data file, nor the text of `perf script`; "
            "pre-aggregated text needs -pa"
        )
    if len(head) < PIPE_HEADER_SIZE:
        raise BadInputError(f"{path}: the file ends within its header")
    size = int.from_bytes(head[len(MAGIC) :], "little")
    if size != PIPE_HEADER_SIZE and size < _FILE_HEADER_SIZE:
        raise BadInputError(f"{path}: a perf.data header cannot have the size {size}")
    return size == PIPE_HEADER_SIZE
