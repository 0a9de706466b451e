"""Building one fragment from old bytes, branches and snippets, with branch relaxation."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from bolt_py.arch.x86.encode import ALWAYS, branch_opcode, padding
from bolt_py.elf.address_map import BRANCH, COPY, JUMP, PADDING
from bolt_py.elf.binary import Binary
from bolt_py.emit.fragment import CODE, INSERTED, LABEL, LOCK, Fragment, Snippet
from bolt_py.emit.frames import describe_fragment
from bolt_py.lift.function import Function

SHORT_SIZE = 2


class Assembler:
    """Labels are old addresses, or negative numbers from `new_label`.

    Each piece has an origin: the old address whose unwind row and call site apply to it.
    """

    def __init__(self, binary: Binary, function: Function) -> None:
        self._binary, self._function = binary, function
        self._kinds: list[int] = []
        self._sizes: list[int] = []
        self._origins: list[int] = []
        self._details: list[Any] = []
        self._labels: dict[int, int] = {}  # To the index of the next piece.
        self._last_label = 0

    def new_label(self) -> int:
        self._last_label -= 1
        return self._last_label

    def label(self, label: int) -> None:
        self._labels[label] = len(self._kinds)

    def copy(self, start: int, end: int) -> None:
        if end > start:
            self._add(COPY, end - start, start, None)

    def branch(self, condition: int, target: int, origin: int) -> None:
        self._add(BRANCH, SHORT_SIZE, origin, (condition, target))

    def jump(self, target: int, origin: int) -> None:
        self._add(JUMP, SHORT_SIZE, origin, (ALWAYS, target))

    def insert(
        self,
        snippet: Snippet,
        origin: int,
        targets: Sequence[tuple[int, int]] = (),
        kind: int = INSERTED,
    ) -> None:
        """`targets` holds the space and the target for each of the snippet's fields."""
        self._add(kind, len(snippet.code), origin, (snippet, targets))

    def align(self, alignment: int, most: int, origin: int) -> None:
        """Pad with no-ops, unless that takes more than `most` bytes."""
        self._add(PADDING, 0, origin, (alignment, most))

    def _add(self, kind: int, size: int, origin: int, detail: Any) -> None:
        self._kinds.append(kind)
        self._sizes.append(size)
        self._origins.append(origin)
        self._details.append(detail)

    def finish(self, door: int | None = None, is_unwound: bool = False) -> Fragment:
        """`door` is the label to which the function's old entry should jump.

        `is_unwound` says that exceptions often pass through the code.
        """
        offsets = self._relax()
        labels = {label: offsets[index] for label, index in self._labels.items()}
        pieces = list(zip(self._kinds, self._sizes, self._origins, offsets, self._details))
        fragment = Fragment(self._function.index, b"")
        fragment.code = self._encode(pieces, labels, fragment)
        if self._function.unwind:
            fragment.frames = describe_fragment(self._function.unwind, pieces, is_unwound)
        fragment.labels.extend([n for pair in labels.items() if pair[0] >= 0 for n in pair])
        fragment.alignment = max((p[4][0] for p in pieces if p[0] == PADDING), default=1)
        fragment.door = labels.get(door, -1) if door is not None else -1
        return fragment

    def _relax(self) -> list[int]:
        """Start with short jumps and widen those that do not reach. Widening only, so it ends."""
        kinds, sizes, details, labels = self._kinds, self._sizes, self._details, self._labels
        short, pads = [], []
        for index, kind in enumerate(kinds):
            if kind in (BRANCH, JUMP):
                if (target := labels.get(details[index][1])) is None:
                    sizes[index] = 5 + (kind == BRANCH)
                else:
                    short.append((index, target))
            elif kind == PADDING:
                pads.append(index)
        while True:
            offset = previous = 0
            for index in pads:
                offset += sum(sizes[previous:index])
                alignment, most = details[index]
                sizes[index] = -offset % alignment if -offset % alignment <= most else 0
                previous = index
            offsets = [0, *accumulate(sizes)]
            reaching = []
            for index, target in short:
                if -128 <= offsets[target] - offsets[index + 1] < 128:
                    reaching.append((index, target))
                else:
                    sizes[index] = 5 + (kinds[index] == BRANCH)
            if len(reaching) == len(short):
                return offsets
            short = reaching

    def _encode(
        self,
        pieces: list[tuple[int, int, int, int, Any]],
        labels: dict[int, int],
        fragment: Fragment,
    ) -> bytes:
        data, code, start = self._binary.data, bytearray(), self._function.start
        shift = (self._binary.offset_of(start) or 0) - start
        one_part = len(self._function.parts) == 1
        rows: list[int] = []
        fixups: list[int] = []
        for kind, size, origin, offset, detail in pieces:
            if kind == COPY:
                if one_part:
                    code += data[origin + shift : origin + shift + size]
                else:
                    code += self._binary.read(origin, size)
                if rows and rows[-3] == COPY and rows[-1] + rows[-2] == origin:
                    rows[-2] += size
                    continue
            elif kind in (BRANCH, JUMP):
                condition, target = detail
                code += branch_opcode(condition, size > SHORT_SIZE)
                distance = labels[target] - offset - size if target in labels else 0
                code += distance.to_bytes(4 if size > SHORT_SIZE else 1, "little", signed=True)
                if target not in labels:
                    fixups += (offset + size - 4, offset + size, CODE, target)
            elif kind == PADDING:
                code += padding(size)
            else:
                snippet, targets = detail
                code += snippet.code
                for (field, base), (space, target) in zip(snippet.fields, targets):
                    if space == LABEL:
                        distance = labels[target] - offset - base
                        value = distance.to_bytes(4, "little", signed=True)
                        code[offset + field : offset + field + 4] = value
                    else:
                        fixups += (offset + field, offset + base, space, target)
                for lock in snippet.locks:
                    fixups += (offset + lock, 0, LOCK, 0)
            if size:
                rows += (kind, size, origin)
        fragment.pieces.extend(rows)
        fragment.fixups.extend(fixups)
        return bytes(code)
