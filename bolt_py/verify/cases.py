"""Tests before an indirect jump: one that finds its label goes where the jump would have gone.

What a test may overwrite is shown by the code that runs into the first test of its jump. So nothing
may jump into that code, and a later test is reached only from an earlier one.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, compress, count, takewhile
from typing import NamedTuple

import numpy as np

from bolt_py.arch.x86 import disassembly, flags
from bolt_py.arch.x86.operands import NO_REGISTER, RSP, Memory, Operand, Register
from bolt_py.arrays import find, ints
from bolt_py.elf import address_map as maps
from bolt_py.verify.flow import Flow, runs_on
from bolt_py.verify.old_instructions import Instruction, OldInstructions, read_instructions
from bolt_py.verify.walk import settle


class _Test(NamedTuple):
    start: int
    site: int  # Of the old jump.
    label: int
    hit: int  # Where it goes if the jump would go to the label.
    miss: int
    borrowed: tuple[Register, int | None] | None  # With the address that it gets back.


def check_cases(flow: Flow, old: OldInstructions) -> dict[int, set[int]]:
    """Returns the old addresses that are tested for, by their jump."""
    subject, code = flow.subject, flow.code
    pieces = np.flatnonzero(subject.map.pieces[:, 0] == maps.CASE)
    tests = [_read_test(flow, old, piece) for piece in pieces.tolist()]
    starts, sites, labels, hits, misses = (
        ints([n for test in tests for n in test[:5]]).reshape(-1, 5).T
    )
    later = find(starts, settle(subject.output, misses))
    for test, following in zip(tests, later.tolist()):
        other = tests[following]
        if following >= 0 and (test.site, test.borrowed) != (other.site, other.borrowed):
            raise subject.error_at(test.start, "the test leads to one of another jump")
    onward = later
    for _ in range(len(tests).bit_length()):  # Each round doubles the number of misses.
        onward = np.where(onward >= 0, onward[onward], -1)
    subject.require(onward < 0, starts, "the test never comes to its jump")
    rows = np.searchsorted(code.listing.address, starts)
    code.is_inner[rows[later[later >= 0]]] = True
    is_first = ~np.isin(np.arange(len(rows)), later)
    is_first |= runs_on(code, rows - 1) & (code.role[rows - 1] != maps.CASE)
    for test in compress(tests, is_first):
        _check_borrowed(flow, test)
        if _may_pass_flags(flow, old, old.at(test.site), test.start):
            raise subject.error_at(test.start, "the test overwrites flags that may be in use")
    last, cases = later < 0, flow.stands_for(labels)
    flow.require(starts[last], misses[last], sites[last], "the test", is_local=True)
    flow.require(starts, hits, cases, "the tested case", is_local=True)
    tested = defaultdict(set)
    for site, case in zip(sites.tolist(), cases.tolist()):
        tested[site].add(case)
    return dict(tested)


def _read_test(flow: Flow, old: OldInstructions, piece: int) -> _Test:
    subject = flow.subject
    start, jump = int(subject.piece_starts[piece]), old.at(int(subject.map.pieces[piece, 2]))
    *code, branch = read_instructions(subject.read_piece(piece), start)
    shape = [each.mnemonic for each in code]
    label: Operand = None
    borrowed = None
    if shape == ["cmp"] and not subject.original.is_position_independent:
        label = code[0].second if code[0].first == jump.first else None
    elif shape == ["lea", "cmp", "lea"] and isinstance(spare := code[0].first, Register):
        is_spare = spare.size == 8 and not (jump.operation.reads | 1 << RSP) >> spare.number & 1
        compared = code[1].operation.operands
        if is_spare and compared == (spare, jump.first) and code[2].first == spare:
            label, borrowed = code[0].from_rip, (spare, code[2].from_rip)
    is_jump = jump.mnemonic == "jmp" and getattr(jump.first, "size", 0) == 8
    if not is_jump or not isinstance(label, int) or branch.mnemonic not in ("je", "jne"):
        raise subject.error_at(start, "the test does not compare the target of its jump")
    ways = (branch.target or 0) % (1 << 62), branch.end
    hit, miss = ways if branch.mnemonic == "je" else ways[::-1]
    return _Test(start, jump.address, label % (1 << 62), hit, miss, borrowed)


def _run_into(flow: Flow, start: int) -> Iterator[tuple[int, Instruction]]:
    """The rows of new code before an address, nearest first. Those passed may not be jumped to."""
    code, listing = flow.code, flow.code.listing
    for row in range(int(np.searchsorted(listing.address, start)) - 1, -1, -1):
        is_plain = code.role[row] == maps.COPY and listing.kind[row] <= disassembly.LEA
        if not is_plain and code.role[row] not in (maps.GUARD, maps.DISPATCH):
            return
        code.is_inner[row + 1] = True
        at = int(listing.address[row])
        yield row, read_instructions(flow.subject.output.read(at, int(listing.size[row])), at)[0]


def _check_borrowed(flow: Flow, test: _Test) -> None:
    if test.borrowed is None:
        return
    spare, held = test.borrowed
    before = (each for _, each in _run_into(flow, test.start))
    last = next((each for each in before if each.operation.writes >> spare.number & 1), None)
    if not (last and held) or (last.mnemonic, last.first, last.from_rip) != ("lea", spare, held):
        raise flow.subject.error_at(
            test.start, "the test does not restore the register that it uses"
        )


def _may_pass_flags(flow: Flow, old: OldInstructions, jump: Instruction, start: int) -> bool:
    """Those of the sum that is its target mean nothing. With a table in sight, each case tells."""
    if isinstance(jump.first, Register):
        effects = flow.code.listing.effect
        setters = (
            each
            for row, each in _run_into(flow, start)
            if effects[row] != flags.KEEPS or each.operation.writes & jump.operation.reads
        )
        last = next(setters, jump)
        return (last.mnemonic, last.first) != ("add", jump.first)
    table, original = jump.first, flow.subject.original
    if not isinstance(table, Memory) or (table.base, table.scale) != (NO_REGISTER, 8):
        return True
    low, code = old.function_at(jump.address)
    # The table ends where the function names another, or with a word that leads out of it.
    others = takewhile(
        lambda at: (at % (1 << 32)).to_bytes(4, "little") not in code, count(table.offset + 8, 8)
    )
    words = (int.from_bytes(original.read(at, 8), "little") for at in chain([table.offset], others))
    labels = []
    for word in words:
        if not 0 <= word - low < len(code):
            if old.bounds(word)[1] > word == old.bounds(word)[0] and _is_read(old, word, [word]):
                return True
            break
        labels.append(word)
    return _is_read(old, low, labels)


def _is_read(old: OldInstructions, function: int, labels: list[int]) -> bool:
    """Whether the code at any of a function's labels reads the flags before it sets them."""
    listing = disassembly.list_instructions([old.function_at(function)])
    events = listing[(listing.effect != flags.KEEPS) | (listing.kind >= disassembly.INDIRECT_CALL)]
    effects = np.append(events.effect, flags.KEEPS)[np.searchsorted(events.address, labels)]
    return bool((effects == flags.READS).any())
