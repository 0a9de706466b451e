"""The text of `perf script --show-mmap-events -F ip,brstack`. See docs/formats.md.

    PERF_RECORD_MMAP2 71/71: [0x55a000(0x1000) @ 0x1000 fe:00 21 0]: r-xp /bin/app
              55a1c4 0x55a1b0/0x55a1c0/P/-/-/0/  0x55a190/0x55a1a8/M/-/-/0/      address, entries
    3                                               the next sample stands for three
              55a1c4                                with -g: the innermost frame,
              55a305                                its caller,
     0x55a1b0/0x55a1c0/P/-/-/0/ ...                 and the entries

Samples name no process, so all mappings of the binary count as those of one. The lines become
the same batches of `Samples` that perf.data gives.
"""

import os
import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from bolt_py.elf.constants import PAGE_SIZE
from bolt_py.errors import BadInputError
from bolt_py.profile.formats.lines import lines_in, quoted
from bolt_py.profile.perf import events as pe
from bolt_py.profile.perf.file import is_perf_data, normal_build_id
from bolt_py.profile.perf.frame_offsets import NEAR, FrameOffsets
from bolt_py.profile.perf.maps import AddressSpaces, Mapping
from bolt_py.profile.perf.samples import ENTRY_SIZE, USER_SPACE_END, Samples
from bolt_py.profile.perf.stacks import MISPREDICTED, WRONG_PATH

BATCH_SIZE = 1 << 16  # Samples, entries and frames.
MAX_WAITING = 1 << 13  # Lines of addresses. A record cannot hold a longer chain.
MAX_SAMPLES = 1 << 44
HOW_TO_PRINT = "`perf script --show-mmap-events -F ip,brstack`"

_HEX = "[0-9a-fA-F]{1,16}"
_SIGN = re.compile(
    rb"PERF_RECORD_\w+:? .*\d/\d|0x[0-9a-f]+/0x|^(\xef\xbb\xbf)?(# ===|[ \t]+[0-9a-f]+\s*$)", re.M
)
_ADDRESS = re.compile(_HEX)
_ENTRY = re.compile(rf"0x({_HEX})/0x({_HEX})(?:/([MPN-]+)((?:/[\w-]*)*))?", re.ASCII)
_MAPPING = re.compile(
    rf"PERF_RECORD_MMAP2? (?P<pid>-?[0-9]{{1,10}})/-?[0-9]+: \[(?:0x)?(?P<start>{_HEX})"
    rf"\((?:0x)?(?P<size>{_HEX})\) @ (?:0x)?(?P<offset>{_HEX})"
    r"(?: <(?P<id>(?:[0-9a-f]{2})*)>| [^\]]*)?\]: (?P<rights>[-a-z]+) (?P<path>.*)"
)
_ENTRY_WORDS = struct.Struct("<3Q")
_ONLY_CHAINS = (
    "the text has call chains and no branch stacks; record with `perf record -g -b`, "
    "or print the sampled addresses alone with `perf script --show-mmap-events -G -F ip`"
)
_FIELDS = pe.SAMPLE_IP | pe.SAMPLE_TID
_PLAIN = pe.Event("", _FIELDS, 0, 0, False)
_STACKS = pe.Event("", _FIELDS | pe.SAMPLE_BRANCH_STACK, 0, pe.BRANCH_ANY, False)
_CHAINS = pe.Event("", _STACKS.sample_type | pe.SAMPLE_CALLCHAIN, 0, pe.BRANCH_ANY, False)


class _LoneAddress(NamedTuple):
    """An address alone on its line: a sample without entries, or a frame of a call chain."""

    address: int
    blanks: int  # The blank lines before it.
    after_tab: bool


def is_perf_script(head: bytes) -> bool:
    """Whether a file that starts with these few thousand bytes is such text."""
    return not is_perf_data(head) and bool(_SIGN.search(head))


def parse_mapping(line: str) -> tuple[int, Mapping | None]:
    """The pid, and the mapping if it is one of user-space code."""
    if not (match := _MAPPING.search(line)):
        raise BadInputError(f"{quoted(line)} is a damaged mapping")
    start, size, offset = (int(match[name], 16) for name in ("start", "size", "offset"))
    is_in_range = start < start + size <= USER_SPACE_END and offset < USER_SPACE_END
    if "x" not in match["rights"] or not is_in_range:
        return int(match["pid"]), None
    build_id = normal_build_id(bytes.fromhex(match["id"] or ""))
    path = match["path"].strip().encode("utf-8", "surrogateescape")
    return int(match["pid"]), Mapping(start, start + size, offset, path, build_id)


class _Entries(dict[str, bytes]):
    """Each entry as perf.data holds it. The same ones come again and again."""

    def __missing__(self, word: str) -> bytes:
        if not (match := _ENTRY.fullmatch(word)):
            raise BadInputError(f"{quoted(word)} is not a branch entry, such as 0x10/0x20/P/-/-/0")
        flags = MISPREDICTED * ("M" in (match[3] or ""))
        flags |= WRONG_PATH * ("/SPEC_WRONG_PATH" in (match[4] or ""))
        if len(self) > BATCH_SIZE:
            self.clear()
        self[word] = _ENTRY_WORDS.pack(int(match[1], 16), int(match[2], 16), flags)
        return self[word]


class ScriptReader:
    """Gives `spaces` the mappings of the text, or only those of process `pid`."""

    def __init__(
        self, path: Path, spaces: AddressSpaces, pid: int | None, limit: int | None
    ) -> None:
        self._path, self._spaces, self._pid = path, spaces, pid
        self._left = MAX_SAMPLES if limit is None else limit
        self._has_limit = limit is not None
        self._entries = _Entries()
        self._offsets = FrameOffsets()
        self._has_stacks = False
        self._has_mappings = self._has_pids = self._has_chains = False
        self._lacks_pid = pid is not None
        self._number = 0
        self._weight = 1
        self._blanks = 0  # Since the last other line.
        self._waiting: list[_LoneAddress] = []
        self._rows: list[tuple[int, int, int, int]] = []  # Weight, address, depth, chain length.
        self._stacks: list[bytes] = []
        self._frames: list[int] = []
        self._size = 0

    def batches(self, stream: BinaryIO) -> Iterator[Samples]:
        for number, line in lines_in(stream, self._path):
            self._number = number
            try:
                if "PERF_RECORD_MMAP" in line:
                    yield from self._flush()
                    self._add_mapping(line)
                elif "PERF_RECORD_" not in line and not line.startswith("#"):
                    self._add_line(line)
            except BadInputError as error:
                raise BadInputError(f"{self._path}:{self._number}: {error}") from None
            if self._size >= BATCH_SIZE:
                yield from self._flush()
            if self._has_limit and not self._left:
                break
        try:
            self._end_samples(len(self._waiting))
        except BadInputError as error:
            raise BadInputError(f"{self._path}: {error}") from None
        if self._has_mappings and self._lacks_pid:
            raise BadInputError(f"{self._path}: the text has no mapping of pid {self._pid}")
        if self._has_chains and not self._has_stacks:
            raise BadInputError(f"{self._path}: {_ONLY_CHAINS}")
        yield from self._flush()

    def _add_mapping(self, line: str) -> None:
        pid, mapping = parse_mapping(line)
        self._has_mappings = True
        self._has_pids |= line.partition("PERF_RECORD_MMAP")[0].strip().isdecimal()
        self._lacks_pid &= pid != self._pid
        if mapping and self._pid in (None, pid):
            self._map(mapping)

    def _map(self, mapping: Mapping) -> None:
        is_target = self._spaces.is_target(mapping)
        self._offsets.add_mapping(mapping, is_target)
        # Another file at the same address is probably in another process.
        process = 0 if is_target else 1
        self._spaces.queue(str(self._path), self._number, self._number, process, mapping)

    def _add_line(self, line: str) -> None:
        words = line.split()
        if self._has_pids and words and line[0] != "\t" and "/" not in words[0]:
            del words[0]
        if not words:
            self._blanks += 1
            return
        if "/" in words[0]:
            self._add_chain(self._stack(words))
        elif len(words) > 1:
            address, stack = _address(words[0], line), self._stack(words[1:])
            self._end_samples(len(self._waiting))
            self._add_sample(address, [], stack)
        elif line[0].isdigit() and words[0].isascii() and words[0].isdigit():
            self._end_samples(len(self._waiting))
            if len(words[0]) > len(str(MAX_SAMPLES)) or not 0 < int(words[0]) <= MAX_SAMPLES:
                raise BadInputError(f"{quoted(line)} is not a count from 1 to {MAX_SAMPLES}")
            self._weight = int(words[0])
        else:
            address = _address(words[0], line)
            self._waiting.append(_LoneAddress(address, self._blanks, line[0] == "\t"))
            if len(self._waiting) > 2 * MAX_WAITING:
                self._end_samples(MAX_WAITING)
        self._blanks = 0

    def _stack(self, words: list[str]) -> bytes:
        if "/" not in words[0]:
            raise BadInputError(f"{quoted(words[0])} is not a field of {HOW_TO_PRINT}")
        self._has_stacks = True
        return b"".join(map(self._entries.__getitem__, words))

    def _add_chain(self, stack: bytes) -> None:
        target = _ENTRY_WORDS.unpack_from(stack)[1]
        if any(blanks for _, blanks, _ in self._waiting[1:]):
            self._end_samples(_last_chain(self._waiting, self._blanks, target))
        frames, self._waiting = [frame for frame, _, _ in self._waiting], []
        self._add_sample(frames[0] if frames else target, frames, stack)

    def _end_samples(self, count: int) -> None:
        """So many waiting addresses have no entries. Those after a tab are frames."""
        ended, self._waiting = self._waiting[:count], self._waiting[count:]
        least = min((blanks for _, blanks, _ in ended[1:]), default=0)
        starts = [
            i for i, (_, blanks, tab) in enumerate(ended) if not i or not tab or blanks > least
        ]
        for start, end in pairwise([*starts, len(ended)]):
            frames = [address for address, _, tab in ended[start:end] if tab]
            self._add_sample(ended[start].address, frames, b"")

    def _add_sample(self, address: int, frames: list[int], stack: bytes) -> None:
        weight, self._weight = self._weight, 1
        if weight > self._left and not self._has_limit:
            raise BadInputError(f"more than {MAX_SAMPLES} samples")
        if weight := min(weight, self._left):
            self._left -= weight
            self._has_chains |= bool(frames)
            frames = [frame for frame in frames if frame < USER_SPACE_END]
            self._rows.append((weight, address, len(stack) // ENTRY_SIZE, len(frames)))
            self._stacks.append(stack)
            self._frames += frames
            self._size += 1 + len(frames) + len(stack) // ENTRY_SIZE

    def _flush(self) -> Iterator[Samples]:
        if not self._rows:
            return
        target = self._spaces.target
        if not self._has_mappings and not target.is_position_independent:
            self._has_mappings = True
            for offset, address, size in target.segments:
                self._map(Mapping(address, address + size, offset, os.fsencode(target.name), b""))
        table, stacks = np.array(self._rows, np.uint64), b"".join(self._stacks)
        weights, _, depths, lengths = table.view(np.int64).T
        ips, frames = table[:, 1].copy(), np.array(self._frames, np.uint64)
        self._rows, self._stacks, self._frames, self._size = [], [], [], 0
        stack_offsets = ENTRY_SIZE * (depths.cumsum() - depths)
        leaves, has_chain = lengths.cumsum() - lengths, lengths > 0
        targets = np.frombuffer(stacks + bytes(ENTRY_SIZE), "<u8")[stack_offsets // 8 + 1]
        targets[depths == 0] = 0
        frames, guessed = self._offsets.to_addresses(frames, leaves[has_chain], targets[has_chain])
        is_leaf = has_chain & (ips < USER_SPACE_END)
        ips[is_leaf] = frames[leaves[is_leaf]]
        yield Samples(
            _PLAIN if not self._has_stacks else _CHAINS if self._has_chains else _STACKS,
            stacks + frames.tobytes(),
            ips,
            np.zeros_like(depths),
            np.full(len(ips), self._number, np.uint64),
            depths,
            stack_offsets,
            lengths,
            len(stacks) + 8 * leaves,
            None if (weights == 1).all() else weights,
            guessed,
        )


def _last_chain(frames: list[_LoneAddress], spacing: int, target: int) -> int:
    """Where the chain starts that belongs to a stack with this newest target.

    Only two blank lines end a chain without entries, and a file may have gained others, such as
    the `spacing` before the stack. So what fits the target counts for more than they do.
    """
    start, best = 0, NEAR
    candidate: int | None = 0
    for index, (frame, blanks, _) in enumerate(frames):
        if candidate is None and blanks > min(spacing, 1):
            candidate = index
        if candidate is not None and frame < USER_SPACE_END:
            distance = min((frame - target) % PAGE_SIZE, NEAR)  # The frame may be an offset.
            if distance < best or (distance == best and frames[candidate].blanks >= spacing + 2):
                start, best = candidate, distance
            candidate = None
    return start


def _address(word: str, line: str) -> int:
    if not _ADDRESS.fullmatch(word):
        raise BadInputError(f"{quoted(line)} is not a line of {HOW_TO_PRINT}")
    return int(word, 16)
