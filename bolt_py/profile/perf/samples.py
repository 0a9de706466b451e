"""Decoding all the sample records of a chunk at once, one field after the other."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bolt_py.arrays import Bools, Ints, spread, windows
from bolt_py.errors import BadInputError
from bolt_py.profile.perf import events as pe
from bolt_py.profile.perf.events import Event, Events
from bolt_py.profile.perf.records import RECORD_HEADER, Chunk

Words = NDArray[np.uint64]

ENTRY_SIZE = 24  # from, to, flags
MAX_RECORD_SIZE = 0xFFFF
USER_SPACE_END = 1 << 63
CHAIN_MARKS = (-32, -128, -512, -640, -2048, -2176, -2560)  # Whose frames follow: PERF_CONTEXT_*.
LOWEST_MARK = 2**64 - 4095

_BEFORE_ID = pe.SAMPLE_IP | pe.SAMPLE_TID | pe.SAMPLE_TIME | pe.SAMPLE_ADDR
_AFTER_TIME = pe.SAMPLE_ADDR | pe.SAMPLE_ID | pe.SAMPLE_STREAM_ID | pe.SAMPLE_CPU | pe.SAMPLE_PERIOD


@dataclass(frozen=True, slots=True)
class Samples:
    """The samples of one event in one chunk, as parallel arrays."""

    event: Event
    data: bytes
    ips: Words
    pids: Ints
    times: Words
    depths: Ints  # The entries in each branch stack.
    stack_offsets: Ints
    chain_lengths: Ints  # The words in each call chain.
    chain_offsets: Ints
    weights: Ints | None = None  # How many samples each stands for, if not one.
    guessed: Bools | None = None  # For each frame of all chains: it may be another file's.

    def count(self, chosen: Bools) -> int:
        return int(chosen.sum() if self.weights is None else self.weights[chosen].sum())

    def frames(self, chosen: Bools) -> tuple[Words, Ints]:
        """The chosen samples' user-space frames, innermost first, and how many each has."""
        lengths = self.chain_lengths[chosen]
        places = 8 * spread(np.zeros_like(lengths), lengths)
        places += np.repeat(self.chain_offsets[chosen], lengths)
        words = windows(self.data, "<u8")[places].view(np.uint64)
        wanted = words < USER_SPACE_END
        # perf discards a chain that has run into a small negative number other than its marks.
        is_junk = words >= LOWEST_MARK
        is_junk[is_junk] = ~np.isin(words[is_junk].view(np.int64), CHAIN_MARKS)
        if is_junk.any():
            wanted &= np.repeat(count_in_runs(is_junk, lengths) == 0, lengths)
        return words[wanted], count_in_runs(wanted, lengths)

    def entries(self, chosen: Bools) -> list[Words]:
        """The from, to and flags words of the chosen samples' stacks, end to end."""
        starts, depths = self.stack_offsets[chosen], self.depths[chosen]
        # Gathering is several times faster from aligned words, which nearly all files have.
        unit = 1 if (starts & 7).any() else 8
        words = windows(self.data, "<u8")[::unit]
        index = np.repeat((starts - ENTRY_SIZE * (depths.cumsum() - depths)) // unit, depths)
        index += np.arange(0, len(index) * ENTRY_SIZE // unit, ENTRY_SIZE // unit)
        return [words[at // unit :][index].view(np.uint64) for at in range(0, ENTRY_SIZE, 8)]


def count_in_runs(marks: Bools, lengths: Ints) -> Ints:
    """How many marks each run has, when runs of these lengths lie end to end."""
    return np.diff(np.flatnonzero(marks).searchsorted(lengths.cumsum()), prepend=0)


def decode_samples(chunk: Chunk, offsets: Ints, events: Events) -> Iterator[Samples]:
    """Decode the samples at `offsets`, leaving out those whose event cannot be told."""
    if not len(offsets):
        return
    for event, own in _group_by_event(chunk, offsets, events):
        yield _decode(_Cursors(chunk, own), event, events.timed)


class _Cursors:
    """A bounds-checked read position in each of many records."""

    def __init__(self, chunk: Chunk, offsets: Ints) -> None:
        self.chunk = chunk
        self.offsets = offsets
        self.at = offsets + RECORD_HEADER.size
        self.ends = offsets + windows(chunk.data, "<u2")[offsets + 6].astype(np.int64)

    def skip(self, size: int | Ints, what: str) -> Ints:
        start, self.at = self.at, self.at + size
        if (self.at > self.ends).any():
            raise BadInputError(f"{self.chunk.where}: a sample is too short for its {what}")
        return start

    def word(self, what: str, size: int = 8) -> Words:
        values = windows(self.chunk.data, f"<u{size}")[self.skip(size, what)]
        return values.astype(np.uint64, copy=False)

    def length(self, what: str, size: int = 8) -> Ints:
        """A count, capped where it can no longer fit a record so that products cannot wrap."""
        return np.minimum(self.word(what, size), MAX_RECORD_SIZE).astype(np.int64)


def _group_by_event(chunk: Chunk, offsets: Ints, events: Events) -> Iterator[tuple[Event, Ints]]:
    first = events.first(chunk.where)
    if len(events.all) == 1 or not first.sample_type & (pe.SAMPLE_IDENTIFIER | pe.SAMPLE_ID):
        if not events.same_layout:
            raise BadInputError(f"{chunk.where}: the events differ, but samples do not name theirs")
        yield first, offsets
        return
    cursors = _Cursors(chunk, offsets)
    if not first.sample_type & pe.SAMPLE_IDENTIFIER:
        cursors.skip(first.size_of(_BEFORE_ID), "event id")
    ids, inverse = np.unique(cursors.word("event id"), return_inverse=True)
    # Records that perf makes up itself have the id 0, and the layout of the first event.
    owners = [
        events.by_id.get(each, first if events.same_layout or not each else None)
        for each in ids.tolist()
    ]
    numbers = {event: number for number, event in enumerate(dict.fromkeys(owners))}
    number_of_sample = np.array([numbers[event] for event in owners])[inverse]
    for event, number in numbers.items():
        if event is not None:
            yield event, offsets[number_of_sample == number]


def _decode(cursors: _Cursors, event: Event, timed: bool) -> Samples:
    chunk, fields = cursors.chunk, event.sample_type
    if not fields & pe.SAMPLE_TID:
        raise BadInputError(f"{chunk.where}: the samples of {event.name} have no process ids")
    count = len(cursors.offsets)
    cursors.skip(event.size_of(pe.SAMPLE_IDENTIFIER), "event id")
    ips = cursors.word("address") if fields & pe.SAMPLE_IP else np.zeros(count, np.uint64)
    pids = (cursors.word("process id") & 0xFFFFFFFF).astype(np.int64)
    if timed:
        times = cursors.word("time")
    else:
        times = (cursors.offsets + chunk.position).astype(np.uint64)
        cursors.skip(event.size_of(pe.SAMPLE_TIME), "time")
    depths = lengths = np.zeros(count, np.int64)
    if fields & (pe.SAMPLE_CALLCHAIN | pe.SAMPLE_BRANCH_STACK):
        _skip_to_call_chain(cursors, event)
    if fields & pe.SAMPLE_CALLCHAIN:
        lengths = cursors.length("call chain")
    chains = cursors.skip(8 * lengths, "call chain")
    if fields & pe.SAMPLE_BRANCH_STACK:
        if fields & pe.SAMPLE_RAW:
            cursors.skip(cursors.length("raw data", 4), "raw data")
        depths = cursors.length("branch stack")
        if event.branch_type & pe.BRANCH_HW_INDEX:
            cursors.skip(8 * _has_index(cursors, depths), "branch stack")
    stacks = cursors.skip(ENTRY_SIZE * depths, "branch stack")
    return Samples(event, chunk.data, ips, pids, times, depths, stacks, lengths, chains)


def _has_index(cursors: _Cursors, depths: Ints) -> Ints:
    """The kernel writes a lone zero, with no hardware index, when it has no stack to give."""
    return ((depths > 0) | (cursors.at < cursors.ends)).astype(np.int64)


def _skip_to_call_chain(cursors: _Cursors, event: Event) -> None:
    cursors.skip(event.size_of(_AFTER_TIME), "fixed fields")
    if event.sample_type & pe.SAMPLE_READ:
        value_size = 8 + 8 * (event.read_format & (pe.READ_ID | pe.READ_LOST)).bit_count()
        values = cursors.length("counter values") if event.read_format & pe.READ_GROUP else 1
        times_size = 8 * (event.read_format & pe.READ_TIMES).bit_count()
        cursors.skip(times_size + value_size * values, "counter values")
