"""The five bytes under each entry jump, for a map of version 1, which does not hold them.

They are read off the function's copy. An instruction that was copied comes back exactly. A branch
may have been resized, inverted or led past a jump, so it gets the form that agrees best with the
old bytes after the five.
"""

from collections.abc import Iterator
from functools import cached_property

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.encode import ALWAYS, TRAP, assemble, branch_opcode, invert, padding
from bolt_py.arch.x86.engine import MAX_INSTRUCTION_SIZE
from bolt_py.arrays import ints
from bolt_py.elf import address_map as maps
from bolt_py.elf.binary import Binary
from bolt_py.lift.regions import GOT_JUMP, PLT_SECTIONS
from bolt_py.origin.instructions import decode_at
from bolt_py.origin.new_code import JUMP_SIZE, NewCode

FUNCTION_ALIGNMENT = 16
LONGEST_NOP = 10  # Longer ones repeat its first prefix.
MAX_BYPASSED = 4
Branch = tuple[int, int, int | None]  # Its condition, its target, and where it goes otherwise.


def rebuild_covered_code(code: NewCode, image: Binary) -> Iterator[tuple[int, bytes]]:
    """Each jump's address and the bytes that were there. `image` has no other patches."""
    rebuilder = _Rebuilder(code, image)
    targets, sites = (column.tolist() for column in code.entry_jumps)
    heads = [(at, code.output.read(at, min(32, code.end - at))) for at in targets]
    if any(head for _, head in heads):
        listing, firsts, _ = x86.decode(heads)
        for site, first, last in zip(sites, firsts, firsts[1:]):
            yield site, rebuilder.rebuild(site, listing[first:last])


class _Rebuilder:
    def __init__(self, code: NewCode, image: Binary) -> None:
        self._code = code
        self._image = image
        self._intact = 0  # The first address after the jump in hand.

    def rebuild(self, site: int, copy: x86.Instructions) -> bytes:
        """`copy` holds the first instructions of the function's copy."""
        self._intact, code, old = site + JUMP_SIZE, self._code, b""
        kinds = code.kinds[code.piece_at(copy.address)].tolist()
        origins = code.old_addresses(copy.address).tolist()
        onward = None  # The old address that is run into from the end of `old`.
        for row, (kind, origin) in enumerate(zip(kinds, origins)):
            if kind == maps.PADDING:
                continue
            if origin != site + len(old):
                onward = onward or origin
                break
            instruction, onward = self._undo(origin, kind, copy[row : row + 1])
            old += instruction
            if len(old) >= JUMP_SIZE or copy.kind[row] in (x86.JMP, x86.INDIRECT_JMP, x86.RET):
                break
        while len(old) < JUMP_SIZE:
            old, onward = old + self._not_next_in_copy(site + len(old), onward), None
        return old[:JUMP_SIZE]

    def _undo(self, origin: int, kind: int, copy: x86.Instructions) -> tuple[bytes, int | None]:
        """The old instruction and, after a conditional jump, where it goes on."""
        address, size, target = int(copy.address[0]), int(copy.size[0]), int(copy.target[0])
        if kind == maps.GOT_CALL:
            mnemonic = "call" if copy.kind[0] == x86.INDIRECT_CALL else "jmp"
            opcode = assemble(f"{mnemonic} 0x1000")[:-4]
            return opcode + _word(self._stubs.get(target, origin) - origin - JUMP_SIZE), None
        if kind == maps.JUMP:
            return self._best_branch(origin, [(ALWAYS, self._old(target), None)])
        if kind == maps.BRANCH:
            condition, taken, other = int(copy.opcode[0]), self._old(target), self._onward(copy)
            branches: list[Branch] = [(condition, taken, other), (invert(condition), other, taken)]
            return self._best_branch(origin, branches)
        old = bytearray(self._code.output.read(address, size))
        if at := int(copy.field[0]):
            old[at : at + 4] = _word(self._old(target) - origin - size)
        if (at := int(copy.immediate[0])) and not self._image.is_position_independent:
            old[at : at + 4] = _word(self._old(int.from_bytes(old[at : at + 4], "little")))
        return bytes(old), None

    def _onward(self, branch: x86.Instructions) -> int:
        """Where a conditional jump's copy goes on if it is not taken."""
        code, end = self._code, branch.address + branch.size
        if code.kinds[code.piece_at(end)[0]] == maps.JUMP:
            end = decode_at(code.output, end).target
        return int(code.old_addresses(end)[0])

    def _best_branch(self, address: int, branches: list[Branch]) -> tuple[bytes, int | None]:
        best, best_score = (TRAP, branches[0][2]), -1
        for width in (1, 4):
            for condition, target, onward in branches:
                opcode = branch_opcode(condition, width > 1)
                end = address + len(opcode) + width
                form = self._overlaid(address, opcode + _word(target - end)[:width])
                reached = end + int.from_bytes(form[-width:], "little", signed=True)
                score = 4 * self._leads(reached, target) + 2 * self._leads(end, onward or -1)
                score += end < self._intact
                if form.startswith(opcode) and reached != end and score > best_score:
                    best, best_score = (form, onward), score
        return best

    def _leads(self, address: int, goal: int) -> bool:
        """Whether only jumps and no-ops lie on the way."""
        for _ in range(MAX_BYPASSED):
            if address == goal or self._intact - JUMP_SIZE <= address < self._intact or goal < 0:
                break
            kind, end, target, _ = (int(x[0]) for x in decode_at(self._image, ints([address])))
            if kind not in (x86.JMP, x86.NOP):
                break
            address = target if kind == x86.JMP else end
        return address == goal

    def _not_next_in_copy(self, address: int, onward: int | None) -> bytes:
        """Code that was put elsewhere, or no-ops or a jump that were left out."""
        code = self._code
        copies = code.starts[(code.olds == address) & (code.kinds == maps.COPY)]
        if len(copies):
            return code.output.read(int(copies[0]), JUMP_SIZE) or TRAP
        if onward is None:
            return self._filler(address, -address % FUNCTION_ALIGNMENT) or TRAP
        return (
            self._filler(address, onward - address)
            or self._best_branch(address, [(ALWAYS, onward, None)])[0]
        )

    def _filler(self, address: int, room: int) -> bytes:
        """The longest no-op that fits, and agrees with the bytes that the jump has left."""
        if self._image.read(self._intact, 1) != TRAP and room <= MAX_INSTRUCTION_SIZE:
            for size in range(room, min(room, self._intact - address + 1) - 1, -1):
                nop = b"\x66" * (size - LONGEST_NOP) + padding(min(size, LONGEST_NOP))
                if size > 0 and self._overlaid(address, nop) == nop:
                    return nop
        return b""

    def _overlaid(self, address: int, guess: bytes) -> bytes:
        """`guess`, with the true bytes wherever the jump has left them."""
        covered = guess[: self._intact - address]
        return covered + self._image.read(self._intact, len(guess) - len(covered))

    def _old(self, target: int) -> int:
        return int(self._code.old_targets(ints([target]))[0])

    @cached_property
    def _stubs(self) -> dict[int, int]:
        """From each GOT slot to the PLT stub that jumps through it."""
        stubs: dict[int, int] = {}
        for area in self._image.code_areas:
            content = self._image.content(area) if area.name in PLT_SECTIONS else b""
            for jump in GOT_JUMP.finditer(content):
                slot = area.address + jump.end() + int.from_bytes(jump[2], "little", signed=True)
                stubs.setdefault(slot, area.address + jump.start())
        return stubs


def _word(value: int) -> bytes:
    return (value % (1 << 32)).to_bytes(4, "little")
