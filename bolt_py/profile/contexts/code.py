"""What unwinding needs to know of each instruction, as one word for each byte of code.

A function is decoded when a sample first touches it. The table's other pages are never written,
and take no memory. PLT stubs are left out, so that a call through one leaves the binary at once.
"""

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Ints, distinct, ints, spread
from bolt_py.lift.program import Program
from bolt_py.origin.instructions import decode_at
from bolt_py.profile.perf.counts import OUTSIDE, CodeSpace
from bolt_py.profile.perf.stacks import ALWAYS_TAKEN

KNOWN = 1
INSTRUCTION = 2  # One starts here.
CALL = 4
RETURN = 8
ENTRY = 16
FRAMELESS = 32  # The frame pointer may be the caller's, so a chain from here skips a frame.
TAIL_CALLS = 64  # At an entry: the function may jump to another.
CALL_SIZE_SHIFT = 8  # Four bits, at the last byte of a call.
REACH_SHIFT = 12  # The distance to the next branch that is always taken, or to the function's end.
MAX_REACH = (1 << 19) - 1

Facts = np.typing.NDArray[np.int32]


class CodeTable:
    """Is indexed by the codes of a `CodeSpace`."""

    def __init__(self, program: Program, space: CodeSpace) -> None:
        self._program = program
        self._space = space
        self._words: Facts = np.zeros(space.size, np.int32)
        self._words[OUTSIDE] = KNOWN
        self._is_stub = np.array([region.is_stub for region in program.regions.all] + [True])

    def facts(self, codes: Ints) -> Facts:
        words = self._words[codes]
        if not words.all():
            self._learn(distinct(codes[words == 0]))
            words = self._words[codes]
        return words

    def call_sites(self, return_addresses: Ints) -> Ints:
        """The call that ends at each address, or OUTSIDE."""
        sizes = self.facts(np.maximum(return_addresses - 1, OUTSIDE)) >> CALL_SIZE_SHIFT & 15
        return np.where(sizes > 0, return_addresses - sizes, OUTSIDE)

    def functions(self, codes: Ints) -> Ints:
        return self._program.owners_of(self._space.addresses(codes))

    def may_lead_to(self, sites: Ints, codes: Ints) -> Bools:
        """Whether the call at each site may be the one that opened the frame of each code."""
        calls = decode_at(self._program.binary, self._space.addresses(sites))
        is_direct = calls.kind == x86.CALL
        callees = np.where(is_direct, self._space.codes(calls.target), OUTSIDE)
        at_callee, is_inside = self.facts(callees), codes != OUTSIDE
        fits: Bools = np.where(
            is_inside,
            ~is_direct | (at_callee & TAIL_CALLS != 0),
            is_direct & (at_callee & INSTRUCTION == 0),  # A PLT stub.
        )
        fits |= is_inside & (self.functions(callees) == self.functions(codes))
        fits[sites == OUTSIDE] = False
        return fits

    def _learn(self, codes: Ints) -> None:
        regions, read = self._program.regions, self._program.binary.read
        wanted = distinct(regions.locate(self._space.addresses(codes)))
        wanted = wanted[~self._is_stub[wanted]]
        starts, ends = regions.starts[wanted], regions.ends[wanted]
        pieces = [(at, read(at, end - at)) for at, end in zip(starts.tolist(), ends.tolist())]
        self._words[codes] = KNOWN
        self._words[self._space.codes(spread(starts, ends - starts))] = KNOWN
        if any(code for _, code in pieces):
            code, firsts, _ = x86.decode(pieces)
            self._describe(code, ints(firsts), wanted)
        self._words[OUTSIDE] = KNOWN

    def _describe(self, code: x86.Instructions, firsts: Ints, regions: Ints) -> None:
        rows, counts = np.arange(len(code.address)), np.diff(firsts)
        first, last = np.repeat(firsts[:-1], counts), np.repeat(firsts[1:] - 1, counts)
        is_call = np.isin(code.kind, (x86.CALL, x86.INDIRECT_CALL))
        is_return = code.kind == x86.RET
        is_frameless = (rows - first < 2) | is_return | np.append(is_return[1:], False)
        stops = np.flatnonzero(np.isin(code.kind, ALWAYS_TAKEN) | (rows == last))
        reach = np.minimum(code.address[stops[stops.searchsorted(rows)]] - code.address, MAX_REACH)
        owners = np.repeat(self._program.parents[regions], counts)
        leaves = np.isin(code.kind, (x86.JMP, x86.JCC))
        leaves &= self._program.owners_of(code.target) != owners
        words = KNOWN | INSTRUCTION | reach << REACH_SHIFT
        for flag, marks in (
            (CALL, is_call),
            (RETURN, is_return),
            (ENTRY, rows == first),
            (FRAMELESS, is_frameless),
        ):
            words[marks] |= flag
        words[first[leaves | (code.kind == x86.INDIRECT_JMP)]] |= TAIL_CALLS
        self._words[self._space.codes(code.address)] = words
        last_bytes = self._space.codes((code.address + code.size - 1)[is_call])
        self._words[last_bytes] |= (code.size[is_call] << CALL_SIZE_SHIFT).astype(np.int32)
