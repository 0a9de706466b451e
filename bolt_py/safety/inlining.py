"""Whether a call may be replaced by its callee's code, with the return address pushed by hand."""

from collections.abc import Iterator

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86 import flags
from bolt_py.arch.x86.operands import (
    ANY_SCRATCH,
    R11,
    SCRATCH,
    Memory,
    Operation,
    Register,
    read_operation,
)
from bolt_py.elf.cfi import ENTRY_ROW
from bolt_py.ir.function import Function
from bolt_py.lift.traits import Trait
from bolt_py.safety.permits import Permits

MAX_SEARCH_STEPS = 80  # Instructions that a search for a free register looks at.
MAX_STEPS = 200  # The same for the uses of what a guard overwrites.
MAX_CALL_DEPTH = 2


def may_be_inlined(permits: Permits, callee: Function) -> bool:
    return not any(rule(permits, callee) for rule in CALLEE_RULES)


def returns_are_checked(permits: Permits, callee: Function) -> bool:
    """A shadow stack has no entry for a pushed address, and faults when it is returned to."""
    return permits.has_shadow_stack


def may_return_elsewhere(permits: Permits, callee: Function) -> bool:
    """An inlined `ret` is a direct jump, so it must take the very word that the call left."""
    traits = int(permits.program.survey.traits[callee.index])
    return bool(
        traits & Trait.SEES_RETURN or not traits & Trait.BALANCED or permits.is_walked[callee.index]
    )


def has_no_unwind_rows(permits: Permits, callee: Function) -> bool:
    """Its code would lie under the caller's FDE, which must then describe it."""
    return callee.unwind is None


def starts_inside_a_frame(permits: Permits, callee: Function) -> bool:
    """A cold part with no known owner is not called, whatever a profile says."""
    return bool(callee.unwind and callee.unwind.row_at(callee.start)[:3] != ENTRY_ROW[:3])


def catches_by_type(permits: Permits, callee: Function) -> bool:
    """Its landing pads compare numbers that have other meanings in the caller's type table."""
    return bool(callee.unwind and (callee.unwind.types.types or callee.unwind.types.specifications))


def is_watched(permits: Permits, callee: Function) -> bool:
    """Memory checkers replace allocators at their entry."""
    return callee.start in permits.allocators


CALLEE_RULES = (
    returns_are_checked,
    may_return_elsewhere,
    has_no_unwind_rows,
    starts_inside_a_frame,
    catches_by_type,
    is_watched,
)


def find_free_register(permits: Permits, callee: Function) -> int | None:
    """A register that the callee overwrites on every path before anything can read it.

    The ABI is no evidence for a direct call: compilers keep values in the registers that they know
    a callee to spare, and assembly passes what it likes.
    """
    free, pending, seen = ANY_SCRATCH, [(callee.start, ANY_SCRATCH, 0)], set[tuple[int, int]]()
    while pending and free:
        start, waiting, depth = pending.pop()
        for address, operation in _run_from(permits, callee, start):
            if not (waiting := waiting & free) or (address, waiting) in seen:
                break
            seen.add((address, waiting))
            if len(seen) > MAX_SEARCH_STEPS:
                return None
            free &= ~(waiting & operation.reads)
            waiting &= ~operation.overwrites
            mnemonic, (target, *_) = operation.mnemonic, (*operation.operands, None)
            if mnemonic.startswith(("j", "call", "ret", "loop", "xbegin", *x86.TRAPS)):
                deeper = depth + (mnemonic == "call")
                if not isinstance(target, int) or mnemonic == "ret" or deeper > MAX_CALL_DEPTH:
                    is_unseen_call = (
                        mnemonic in ("call", "jmp")
                        and isinstance(target, Memory)
                        and target.indexer < 0
                        and not permits.passes_r11
                    )
                    free &= ~waiting | is_unseen_call << R11  # The ABI does hold there.
                    break
                pending.append(((address + target) % (1 << 64), waiting, deeper))
                if mnemonic in ("call", "jmp"):
                    break
        else:
            free &= ~waiting
    return next((register for register in SCRATCH if free >> register & 1), None)


def _run_from(permits: Permits, known: Function, address: int) -> Iterator[tuple[int, Operation]]:
    while (row := known.positions.get(address)) is not None:
        yield address, known.operation(row)
        address += known.sizes[row]
        if any(part.end == address for part in known.parts):
            return
    region = permits.program.regions.at(address)
    while region and address < region.end and (code := permits.program.instruction_at(address)):
        yield address, read_operation(code)
        address += len(code)


def has_data_below_stack(permits: Permits, callee: Function) -> bool:
    """With no register free, the push saves one there. Assembly may know that a callee does not."""
    return bool(permits.is_over_data[callee.index])


def may_guard_call(permits: Permits, caller: Function, row: int) -> bool:
    """The guard uses %r11 and the flags, so the caller must have nothing in them."""
    (operand,) = caller.operation(row).operands
    if permits.passes_r11 or not isinstance(operand, Register | Memory) or operand.size != 8:
        return False
    block = caller.blocks[caller.block_numbers[row]]
    for before in range(row, block.first_index - 1, -1):
        if before < row and caller.kinds[before] in (x86.CALL, x86.INDIRECT_CALL):
            break
        operation = caller.operation(before)
        if (operation.writes if before < row else operation.reads) >> R11 & 1:
            return False
    return not _is_read_after(caller, row)


def _is_read_after(caller: Function, call: int) -> bool:
    pending, seen = [(call + 1, True)], set[tuple[int, bool]]()
    while pending:
        row, has_flags = state = pending.pop()
        if state in seen or row >= len(caller.kinds):
            continue
        seen.add(state)
        kind, operation = caller.kinds[row], caller.operation(row)
        reads_flags = has_flags and caller.effects[row] == flags.READS
        if len(seen) > MAX_STEPS or reads_flags or operation.reads >> R11 & 1:
            return True
        has_flags &= caller.effects[row] != flags.WRITES
        if kind in (x86.JCC, x86.JMP) and caller.targets[row] in caller.positions:
            pending.append((caller.positions[caller.targets[row]], has_flags))
        is_dead = operation.overwrites >> R11 & 1 and not has_flags
        if kind in (x86.PLAIN, x86.NOP, x86.JCC) and not is_dead:
            pending.append((row + 1, has_flags))
    return False
