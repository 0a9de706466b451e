"""The events of a recording: what their `perf_event_attr` says of records, and their names."""

import struct
from dataclasses import dataclass, field

from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError

MAX_EVENTS = 4096
MAX_EVENT_IDS = 1 << 20  # There is one for each event on each CPU or thread.

SAMPLE_IP = 1 << 0
SAMPLE_TID = 1 << 1
SAMPLE_TIME = 1 << 2
SAMPLE_ADDR = 1 << 3
SAMPLE_READ = 1 << 4
SAMPLE_CALLCHAIN = 1 << 5
SAMPLE_ID = 1 << 6
SAMPLE_CPU = 1 << 7
SAMPLE_PERIOD = 1 << 8
SAMPLE_STREAM_ID = 1 << 9
SAMPLE_RAW = 1 << 10
SAMPLE_BRANCH_STACK = 1 << 11
SAMPLE_IDENTIFIER = 1 << 16

READ_TIMES = 1 << 0 | 1 << 1
READ_ID = 1 << 2
READ_GROUP = 1 << 3
READ_LOST = 1 << 4

BRANCH_ANY = 1 << 3
BRANCH_CALL_STACK = 1 << 11
BRANCH_HW_INDEX = 1 << 17
# Any call, any return, indirect call, conditional, indirect jump, direct call.
BRANCH_FILTERS = sum(1 << bit for bit in (4, 5, 6, 10, 12, 13))

ATTR_SAMPLE_ID_ALL = 1 << 18
ATTR_BUILD_ID = 1 << 34
MIN_ATTR_SIZE = 64

# type, config, sample_type, read_format, flags, branch_sample_type. Older attrs are shorter.
_ATTR = struct.Struct("<I4xQ8xQQQ24xQ")
_GENERIC_NAMES = {
    (0, 0): "cycles",
    (0, 1): "instructions",
    (0, 2): "cache-references",
    (0, 3): "cache-misses",
    (0, 4): "branches",
    (0, 5): "branch-misses",
    (1, 0): "cpu-clock",
    (1, 1): "task-clock",
    (1, 2): "page-faults",
}


@dataclass(eq=False)
class Event:
    name: str
    sample_type: int
    read_format: int
    branch_type: int
    sample_id_all: bool
    maps_with_build_ids: bool = False

    @property
    def layout(self) -> tuple[int, int, int]:
        return self.sample_type, self.read_format, self.branch_type & BRANCH_HW_INDEX

    @property
    def records_branches(self) -> bool:
        """False for `--call-graph lbr`, whose stacks list open calls and not recent branches."""
        return bool(
            self.sample_type & SAMPLE_BRANCH_STACK and not self.branch_type & BRANCH_CALL_STACK
        )

    @property
    def records_chains(self) -> bool:
        return bool(self.sample_type & SAMPLE_CALLCHAIN)

    @property
    def filters_branches(self) -> bool:
        """Whether taken branches can be missing between one entry and the next."""
        return bool(self.branch_type & BRANCH_FILTERS and not self.branch_type & BRANCH_ANY)

    def size_of(self, fields: int) -> int:
        """The bytes taken by those of the one-word `fields` that this event records."""
        return 8 * (self.sample_type & fields).bit_count()


@dataclass
class Events:
    all: list[Event] = field(default_factory=list)
    by_id: dict[int, Event] = field(default_factory=dict)
    timed: bool = True  # Every record has a time stamp. If not, file order stands in for time.
    same_layout: bool = True
    id_count: int = 0

    def add(self, attr: Reader, ids: Reader) -> None:
        self.id_count += ids.left // 8
        if len(self.all) >= MAX_EVENTS or self.id_count > MAX_EVENT_IDS:
            raise attr.error(f"more than {MAX_EVENTS} events or {MAX_EVENT_IDS} event ids")
        data = attr.take(min(attr.left, _ATTR.size), "the event").ljust(_ATTR.size, b"\0")
        kind, config, sample_type, read_format, flags, branch_type = _ATTR.unpack(data)
        name = _generic_name(kind, config, flags)
        switches = bool(flags & ATTR_SAMPLE_ID_ALL), bool(flags & ATTR_BUILD_ID)
        event = Event(name, sample_type, read_format, branch_type, *switches)
        self.all.append(event)
        self.timed &= event.sample_id_all and bool(sample_type & SAMPLE_TIME)
        self.same_layout &= event.layout == self.all[0].layout
        while ids.left >= 8:
            self.by_id[ids.integer(8, "an event id")] = event

    def first(self, where: str) -> Event:
        if not self.all:
            raise BadInputError(f"{where}: the recording does not describe its events")
        return self.all[0]

    def read_names(self, section: Reader) -> None:
        """Take the names from the EVENT_DESC feature, which lists the events in order."""
        count = section.integer(4, "the number of events")
        attr_size = section.integer(4, "the size of an event")
        for event in self.all[:count]:
            section.skip(attr_size, "an event")
            id_count = section.integer(4, "the number of ids")
            name = section.take(section.integer(4, "the size of a name"), "an event name")
            section.skip(8 * id_count, "the event ids")
            event.name = event_name(name) or event.name

    def time_of(self, record: Reader) -> int:
        """The time in the trailer of a record other than a sample. Needs `timed`."""
        event = self.first(record.where)
        if event.sample_type & SAMPLE_IDENTIFIER:
            event = self.by_id.get(_word_before_end(record, 8), event)
        tail = SAMPLE_TIME | SAMPLE_ID | SAMPLE_STREAM_ID | SAMPLE_CPU | SAMPLE_IDENTIFIER
        return _word_before_end(record, event.size_of(tail))


def event_name(raw: bytes) -> str:
    """A NUL-padded name as one word, which is what an fdata header can hold."""
    return "_".join(raw.partition(b"\0")[0].decode("utf-8", "replace").split())


def _word_before_end(record: Reader, distance: int) -> int:
    if distance > record.left:
        raise record.error("the record is too short for its time stamp")
    return record.at(record.end - distance, "the trailer").integer(8, "the trailer")


def _generic_name(kind: int, config: int, flags: int) -> str:
    name = _GENERIC_NAMES.get((kind, config), f"event-{kind}-{config:#x}")
    excluded = flags >> 4 & 7
    levels = "".join(level for bit, level in enumerate("ukh") if not excluded >> bit & 1)
    modifiers = (levels if excluded else "") + "p" * (flags >> 15 & 3)
    return f"{name}:{modifiers}" if modifiers else name
