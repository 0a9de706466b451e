"""Resetting a counter file while programs count in it.

Zeroing would not do: an increment that is under way would write the old count back. So the counts
stay, and the file gets a baseline that readers subtract.
"""

import fcntl
import os
import struct

import numpy as np

from bolt_py.errors import BadInputError, OutputError
from bolt_py.profile.formats.counter_file import BASELINE, COMMON_BANK, HEADER, Reading

MARK = struct.pack("<q", BASELINE)


def check_resettable(reading: Reading) -> None:
    if reading.file.version == 1:
        raise BadInputError(
            f"{reading.file.path}: a counter file of version 1 cannot be reset; "
            "instrument the program again"
        )
    if not os.access(reading.file.path, os.W_OK):
        raise OutputError(f"{reading.file.path}: cannot reset: no permission to write")


def write_baseline(reading: Reading) -> None:
    """From now on, the file yields only what was counted after `reading`."""
    path, shape, ever = reading.file.path, reading.shape, reading.ever
    room = shape.call_slots - 1
    try:
        with path.open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX, 1)  # No process picks a bank meanwhile.
            if reading.file.identity not in file.read(HEADER.size) or room < 1:
                raise BadInputError(f"{path}: the counter file changed while it was read")
            starts = _find_banks(file.fileno(), reading, max(1, -(-len(ever.calls) // room)))
            for number, start in enumerate(starts):
                words = np.zeros(shape.counters + 2 * room, "<i8")
                words[: shape.counters] = ever.counters * (number == 0)
                calls = ever.calls[number * room : (number + 1) * room].ravel()
                words[shape.counters : shape.counters + len(calls)] = calls
                file.seek(start)
                file.write(words.data)
    except OSError as error:
        raise OutputError(f"{path}: cannot reset: {error.strerror}") from error


def _find_banks(descriptor: int, reading: Reading, needed: int) -> list[int]:
    """The offsets of all baseline banks, after adding those that are missing."""
    shape, size = reading.shape, os.fstat(descriptor).st_size
    every = range(shape.first_bank, size, shape.bank_size)
    starts = [at for at in every if os.pread(descriptor, 8, at + shape.mark_offset) == MARK]
    end = shape.first_bank + shape.bank_size * max(len(every), COMMON_BANK + 1)
    while len(starts) < needed:
        os.posix_fallocate(descriptor, end, shape.bank_size)
        os.pwrite(descriptor, MARK, end + shape.mark_offset)
        starts.append(end)
        end += shape.bank_size
    return starts
