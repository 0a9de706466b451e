"""Call chains that `perf script` has printed as offsets.

Some versions of perf, 6.1 among them, print each frame as an offset into its file and do not say
which file that is. A chain's first frame lies just after the newest branch, which shows the form.
An offset into the binary's code is then taken to be the binary's, and marked as a guess if it
fits another mapped file too.
"""

import numpy as np

from bolt_py.arrays import Bools, Ints
from bolt_py.elf.constants import PAGE_SIZE
from bolt_py.profile.perf.maps import MAX_WINDOWS, Mapping
from bolt_py.profile.perf.samples import Words

NEAR = 256  # How far a sample's address may lie after its newest branch.


class FrameOffsets:
    def __init__(self) -> None:
        self._own: list[Mapping] = []
        self._others: set[tuple[int, int]] = set()  # The offset and size of each mapping.
        self._evidence = 0  # Samples that speak for offsets, less those that speak against.

    def add_mapping(self, mapping: Mapping, is_target: bool) -> None:
        if is_target:
            self._own = [*self._own, mapping][-MAX_WINDOWS:]
        elif not mapping.path.startswith(b"//"):
            self._others.add((mapping.file_offset, mapping.end - mapping.start))

    def to_addresses(self, frames: Words, leaves: Ints, targets: Words) -> tuple[Words, Bools]:
        """The frames as run-time addresses, with 0 for other files' offsets, and which are guesses.

        `leaves` indexes each chain's first frame. `targets` has its newest target, or 0.
        """
        distances = (frames[leaves] - targets)[targets != 0]
        self._evidence += int((distances % PAGE_SIZE < NEAR).sum() - 2 * (distances < NEAR).sum())
        is_shared = np.zeros(len(frames), bool)
        if self._evidence <= 0:
            return frames, is_shared
        for offset, size in self._others:
            is_shared |= frames - np.uint64(offset) < size
        addresses, is_inside = np.zeros_like(frames), np.zeros(len(leaves), bool)
        for start, end, offset, _, _ in self._own:
            into = frames - np.uint64(offset)
            addresses = np.where(into < end - start, into + np.uint64(start), addresses)
            is_inside |= targets - np.uint64(start) < end - start
        addresses[leaves[is_shared[leaves] & ~is_inside]] = 0
        return addresses, is_shared
