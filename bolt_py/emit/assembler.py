"""Building a function's fragments from old bytes, branches and snippets, with branch relaxation."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from bolt_py.arch.x86.decode import ENDBR64
from bolt_py.arch.x86.encode import ALWAYS, branch_opcode, padding
from bolt_py.arch.x86.snippets import Snippet
from bolt_py.elf.address_map import BRANCH, CASE, COPY, GUARD, JUMP, LOOKUP, PADDING, Piece
from bolt_py.elf.binary import Binary
from bolt_py.emit.fragment import Fragment
from bolt_py.emit.frames import Placed, describe_fragment
from bolt_py.ir.fixups import Fixup, FixupKind, Space
from bolt_py.ir.function import Function

SHORT_SIZE = 2
REL32, CODE, HOT, COLD = FixupKind.REL32, Space.CODE, Space.HOT, Space.COLD


class Assembler:
    """Labels are old addresses, or negative numbers from `new_label`.

    Each piece has an origin: the old address whose unwind row and call site apply to it.
    """

    def __init__(self, binary: Binary, function: Function) -> None:
        self._binary, self._host = binary, function
        self.source = function, 0  # The function and the context of the pieces that follow.
        self.landings: dict[int, int] = {}  # The label for each pad that is not its own.
        self._sizes: list[int] = []
        self._pieces: list[tuple[int, int, Any, tuple[Function, int]]] = []  # Kind, origin, detail.
        self._jumps: list[int] = []  # Indices of pieces, as are the next.
        self._pads: list[int] = []
        self._labels: dict[int, int] = {}
        self._cold = self._stubs = 1 << 62
        self._last_label = 0

    def new_label(self) -> int:
        self._last_label -= 1
        return self._last_label

    def label(self, label: int) -> None:
        self._labels[label] = len(self._sizes)

    def copy(self, start: int, end: int) -> None:
        if end > start:
            self._add(COPY, end - start, start, None)

    def branch(self, condition: int, target: int, origin: int, kind: Piece = BRANCH) -> None:
        self._jumps.append(len(self._sizes))
        self._add(kind, SHORT_SIZE, origin, (condition, target))

    def jump(self, target: int, origin: int) -> None:
        self.branch(ALWAYS, target, origin, JUMP)

    def insert(
        self, kind: Piece, snippet: Snippet, origin: int, fixups: Sequence[Fixup] = ()
    ) -> None:
        """There is a fixup for each of the snippet's fields."""
        self._add(kind, len(snippet.code), origin, (snippet, fixups))

    def align(self, alignment: int, most: int, origin: int) -> None:
        """Pad with no-ops, unless that takes more than `most` bytes."""
        self._pads.append(len(self._sizes))
        self._add(PADDING, 0, origin, (alignment, most))

    def begin_cold(self) -> None:
        """What follows is a second fragment, which lies above all first ones."""
        self._cold = len(self._sizes)

    def land_through_stubs(self, pads: Sequence[int]) -> None:
        """An LSDA can name only pads above its code. These jumps come last, and have no FDE."""
        self._stubs, self.source = len(self._sizes), (self._host, 0)
        for pad in pads:
            self.landings[pad] = self.new_label()
            self.label(self.landings[pad])
            marked = len(ENDBR64) * (self._binary.read(pad, len(ENDBR64)) == ENDBR64)
            self.copy(pad, pad + marked)
            self.jump(pad, pad + marked)

    def _add(self, kind: int, size: int, origin: int, detail: Any) -> None:
        self._sizes.append(size)
        self._pieces.append((kind, origin, detail, self.source))

    def finish(self, entry: int, is_often_unwound: bool = False) -> list[Fragment]:
        """`entry` is the label to which the function's old entry should jump."""
        offsets, count = self._relax(), len(self._sizes)
        self._cold = min(self._cold, count)
        self._offsets, self._cold_offset = offsets, offsets[self._cold]
        fragments = []
        for first, end in pairwise(sorted({0, self._cold, count})):
            start = offsets[first]
            pieces: list[Placed] = [
                (kind, size, origin, offset - start, detail, source)
                for (kind, origin, detail, source), size, offset in zip(
                    self._pieces[first:end], self._sizes[first:end], offsets[first:end]
                )
            ]
            fragment = Fragment(self._host.index, b"", is_cold=first > 0)
            self._encode(pieces, fragment)
            if self._host.unwind:
                described = pieces[: max(0, self._stubs - first)]
                fragment.frames = describe_fragment(described, self._pad_at, is_often_unwound)
            fragment.alignment = max((p[4][0] for p in pieces if p[0] == PADDING), default=1)
            fragments.append(fragment)
        for label in self._labels:
            if label >= 0:
                is_cold, offset = self._place(label)
                fragments[is_cold].labels.extend((label, offset))
        fragments[0].entry = offsets[self._labels[entry]]
        return fragments

    def offset_of(self, label: int) -> int:
        """In its fragment, once finished."""
        return self._place(label)[1]

    def _place(self, label: int) -> tuple[bool, int]:
        """Whether a label lies in the cold fragment, and its offset in its fragment."""
        index = self._labels[label]
        is_cold = index >= self._cold and self._cold < len(self._sizes)
        return is_cold, self._offsets[index] - is_cold * self._cold_offset

    def _pad_at(self, pad: int) -> int:
        is_cold, offset = self._place(self.landings.get(pad, pad))
        return -1 - offset if is_cold else 1 + offset

    def _relax(self) -> list[int]:
        """Start with short jumps and widen those that do not reach. Widening only, so it ends."""
        sizes, pieces, labels, cold, short = self._sizes, self._pieces, self._labels, self._cold, []
        for index in self._jumps:
            condition, label = pieces[index][2]
            if (target := labels.get(label)) is None or (target < cold) != (index < cold):
                sizes[index] = 5 + (condition != ALWAYS)
            else:
                short.append((index, target))
        while True:
            offset = previous = 0
            for index in self._pads:
                offset += sum(sizes[previous:index])
                alignment, most = pieces[index][2]
                sizes[index] = -offset % alignment if -offset % alignment <= most else 0
                previous = index
            offsets = [0, *accumulate(sizes)]
            reaching = []
            for index, target in short:
                if -128 <= offsets[target] - offsets[index + 1] < 128:
                    reaching.append((index, target))
                else:
                    sizes[index] = 5 + (pieces[index][2][0] != ALWAYS)
            if len(reaching) == len(short):
                return offsets
            short = reaching

    def _encode(self, pieces: list[Placed], fragment: Fragment) -> None:
        data, code, shift, shifted = self._binary.data, bytearray(), 0, range(0)
        rows: list[int] = []
        fixups: list[int] = []
        for kind, size, origin, offset, detail, (_, context) in pieces:
            continues = False
            if kind == COPY:
                if origin not in shifted:
                    load = next(
                        s for s in self._binary.loads if 0 <= origin - s.address < s.file_size
                    )
                    shift = load.offset - load.address
                    shifted = range(load.address, load.address + load.file_size)
                code += data[origin + shift : origin + shift + size]
                continues = (
                    bool(rows)
                    and rows[-4] == COPY
                    and rows[-2] + rows[-3] == origin
                    and rows[-1] == context
                )
            elif kind == PADDING:
                code += padding(size)
            elif type(detail[0]) is Snippet:
                code += detail[0].code
                for (field, base), (space, target, form) in zip(
                    detail[0].fields, detail[1], strict=True
                ):
                    if space is Space.LABEL:
                        is_cold, target = self._place(target)
                        space = COLD if is_cold else HOT
                    fixups += (form, offset + field, offset + base, space, target)
                continues = kind == LOOKUP and rows[-4] == LOOKUP
                fragment.locks.extend([offset + lock for lock in detail[0].locks])
            else:
                code += branch_opcode(detail[0], size > SHORT_SIZE)
                code += self._aim(fragment, detail[1], offset + size, size, fixups)
                continues = kind in (GUARD, CASE)
            if continues:
                rows[-3] += size
            elif size:
                rows += (kind, size, origin, context)
        fragment.pieces.extend(rows)
        fragment.fixups.extend(fixups)
        fragment.code = bytes(code)

    def _aim(self, fragment: Fragment, label: int, end: int, size: int, fixups: list[int]) -> bytes:
        """A jump's displacement, or zeros and a fixup for it."""
        if label not in self._labels:
            fixups += (REL32, end - 4, end, CODE, label)
            return bytes(4)
        is_cold, offset = self._place(label)
        if is_cold != fragment.is_cold:
            fixups += (REL32, end - 4, end, COLD if is_cold else HOT, offset)
            return bytes(4)
        return (offset - end).to_bytes(4 if size > SHORT_SIZE else 1, "little", signed=True)
