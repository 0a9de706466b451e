"""Where the status flags hold something that the program still needs."""

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86 import flags
from bolt_py.ir.function import Block, Function
from bolt_py.lift.program import Program

KEEPING = bytes([flags.KEEPS])


class FlagLiveness:
    """Whether the flags may be read before they are written. Errs towards yes."""

    def __init__(self, program: Program, function: Function) -> None:
        self._program, self._function = program, function
        self._returns_flags = function.start in program.flag_passers
        self._effects = bytearray(function.effects)
        for row in function.calls:
            if function.targets[row] in program.flag_passers and function.kinds[row] == x86.CALL:
                self._effects[row] = flags.READS
        self._dead: set[int] = set()
        tables = (table for table in function.tables if any(map(self._live_outside, table.exits)))
        self._leaving = {row for table in tables for row in table.jumps}  # Flags may go with these.

    def before(self, row: int) -> bool:
        function = self._function
        block = function.blocks[function.block_numbers[row]]
        if first := self._effects[row : block.end_index].lstrip(KEEPING):
            return first[0] == flags.READS
        return self._is_opaque(block) or any(map(self.at, function.destinations(block)))

    def _is_opaque(self, block: Block) -> bool:
        if block.exit != x86.INDIRECT_JMP:
            return block.exit == x86.RET and self._returns_flags
        return self._function.jumps[block.last].unresolved or block.end_index - 1 in self._leaving

    def at(self, address: int) -> bool:
        function, effects = self._function, self._effects
        pending, seen = [address], {address}
        while pending:
            if (here := pending.pop()) in self._dead:
                continue
            if (number := function.block_at.get(here)) is None:
                if self._live_outside(here):
                    return True
                continue
            block = function.blocks[number]
            if first := effects[block.first_index : block.end_index].lstrip(KEEPING):
                if first[0] == flags.READS:
                    return True
                continue
            if self._is_opaque(block):
                return True
            for following in function.destinations(block):
                if following not in seen:
                    seen.add(following)
                    pending.append(following)
        self._dead |= seen  # Later questions end here.
        return False

    def _live_outside(self, address: int) -> bool:
        region = self._program.regions.at(address)
        if region is None:
            return not self._ends_with_call(address)
        passes = address in self._program.flag_passers
        return region.start != address or passes or self._returns_flags

    def _ends_with_call(self, address: int) -> bool:
        function = self._function
        ends = (block for block in function.blocks[::-1] if block.end == address)
        block = next(ends, None)
        return block is not None and function.kinds[block.end_index - 1] == x86.CALL
