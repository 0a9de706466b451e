"""Builds perf.data files from a list of events and records, in either format."""

import struct
from dataclasses import dataclass

import zstandard

IP, TID, TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID, RAW, BRANCH_STACK = (
    1 << bit for bit in range(12)
)
IDENTIFIER = 1 << 16
PLAIN = IP | TID | TIME | PERIOD
ANY_USER, CALL_STACK, HW_INDEX = 9, 1 << 11, 1 << 17
USER = 2


def words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


def padded(text):
    data = text.encode()
    return data + bytes(8 - len(data) % 8)


def record(kind, body, misc=USER):
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


@dataclass
class Event:
    """An event, whose methods make its records."""

    fields: int = PLAIN | BRANCH_STACK
    branch_type: int = ANY_USER
    read_format: int = 0
    id: int = 1
    attr_size: int = 128
    sample_id_all: bool = True
    maps_with_build_ids: bool = False

    def attr(self):
        flags = 0b110 << 4 | self.sample_id_all << 18 | self.maps_with_build_ids << 34
        head = struct.pack("<II", 0, self.attr_size)
        body = words(0, 1000, self.fields, self.read_format, flags, 0, 0, 0, self.branch_type)
        return (head + body).ljust(self.attr_size, b"\0")[: self.attr_size]

    def sample(self, stack=(), *, ip=0, pid=10, time=100, chain=(1, 2, 3)):
        """`stack` is (from, to) or (from, to, flags), newest first."""
        values = 1 + (self.read_format & 0b10100).bit_count()
        times = [7] * (self.read_format & 3).bit_count()
        group = self.read_format & 8
        index = [5] if self.branch_type & HW_INDEX else []
        entries = [word for entry in stack for word in (*entry, 2)[:3]]
        body = self._present(
            (IDENTIFIER, words(self.id)),
            (IP, words(ip)),
            (TID, struct.pack("<II", pid, pid + 1)),
            (TIME, words(time)),
            (ADDR, words(9)),
            (ID, words(self.id)),
            (STREAM_ID, words(9)),
            (CPU, words(1)),
            (PERIOD, words(1000)),
            (READ, words(2, *times, *[9] * 2 * values) if group else words(*times, *[9] * values)),
            (CALLCHAIN, words(len(chain), *chain)),
            (RAW, struct.pack("<I", 12) + bytes(12)),
            (BRANCH_STACK, words(len(stack), *index, *entries)),
        )
        return record(9, body)

    def mmap(self, path, start, size, offset, *, pid=10, time=1):
        body = struct.pack("<II", pid, pid) + words(start, size, offset) + padded(path)
        return record(1, body + self._trailer(pid, time))

    def mmap2(self, path, start, size, offset, *, pid=10, time=1, build_id=b"", protection=5):
        body = struct.pack("<II", pid, pid) + words(start, size, offset)
        body += struct.pack("<B3x20sII", len(build_id), build_id, protection, 2) + padded(path)
        return record(10, body + self._trailer(pid, time), USER | bool(build_id) << 14)

    def fork(self, pid, parent, time):
        body = struct.pack("<4IQ", pid, parent, pid, parent, time)
        return record(7, body + self._trailer(pid, time), 0)

    def comm(self, pid, time, *, is_exec=True):
        body = struct.pack("<II", pid, pid) + padded("name")
        return record(3, body + self._trailer(pid, time), is_exec << 13)

    def _trailer(self, pid, time):
        return self.sample_id_all * self._present(
            (TID, struct.pack("<II", pid, pid)),
            (TIME, words(time)),
            (ID, words(self.id)),
            (STREAM_ID, words(9)),
            (CPU, words(1)),
            (IDENTIFIER, words(self.id)),
        )

    def _present(self, *parts):
        return b"".join(data for field, data in parts if self.fields & field)


def build_id_record(path, build_id):
    body = struct.pack("<i20sB3x", -1, build_id, len(build_id)) + padded(path)
    return record(67, body, USER | 1 << 15)


def event_names(events, names):
    """The body of the EVENT_DESC feature."""
    data = struct.pack("<II", len(events), events[0].attr_size)
    for event, name in zip(events, names):
        data += event.attr() + struct.pack("<II", 1, len(padded(name))) + padded(name)
        data += words(event.id)
    return data


def compressed(records, *, version=1, piece=50):
    """One unfinished zstd stream, cut into records with no regard for what is inside."""
    compressor = zstandard.ZstdCompressor().compressobj()
    data = b"".join(records)
    middle = len(data) // 2 + 1
    stream = b"".join(
        compressor.compress(half) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for half in (data[:middle], data[middle:])
    )
    pieces = [stream[at : at + piece] for at in range(0, len(stream), piece)]
    if version == 1:
        return [record(81, each) for each in pieces]
    return [record(83, words(len(each)) + each + bytes(-len(each) % 8)) for each in pieces]


def file_format(events, records, build_ids=None, names=None, features=()):
    features = dict(features)
    if build_ids:
        features[2] = b"".join(build_id_record(*item) for item in build_ids.items())
    if names:
        features[3] = bytes(8)
        features[12] = event_names(events, names)
    features = dict(sorted(features.items()))
    ids = words(*(event.id for event in events))
    attrs = b"".join(event.attr() + words(104 + 8 * n, 8) for n, event in enumerate(events))
    data = b"".join(records)
    start = 104 + len(ids) + len(attrs)
    header = b"PERFILE2" + words(104, events[0].attr_size + 16, 104 + len(ids), len(attrs))
    header += words(start, len(data), 0, 0, sum(1 << bit for bit in features), 0, 0, 0)
    table, at = b"", start + len(data) + 16 * len(features)
    for section in features.values():
        table += words(at, len(section))
        at += len(section)
    return header + ids + attrs + data + table + b"".join(features.values())


def pipe_format(events, records, build_ids=None, names=None):
    head = [record(64, event.attr() + words(event.id)) for event in events]
    if names:
        head.append(record(80, words(12) + event_names(events, names)))
    head += [build_id_record(*item) for item in (build_ids or {}).items()]
    return b"PERFILE2" + words(16) + b"".join(head + list(records))
