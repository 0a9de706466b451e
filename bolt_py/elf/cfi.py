"""Call frame instructions: from a program to its rows, and from two rows to a program.

A row says how to find the caller's frame at one address. A register's rule is kept as the
bytes of the instruction that sets it, so rules compare and re-encode without interpretation.
"""

from functools import lru_cache
from typing import NamedTuple

from bolt_py.elf.eh_frame import EhFrame, Fde
from bolt_py.elf.pointers import sleb, uleb
from bolt_py.elf.reader import Reader
from bolt_py.errors import BadInputError

RSP, RETURN_ADDRESS = 7, 16
FACTORS = (1, -8, RETURN_ADDRESS)
MAX_REGISTER = 255
BREG_RIP = 0x70 + RETURN_ADDRESS

ADVANCE_LOC, OFFSET, RESTORE = 0x40, 0x80, 0xC0
NOP, ADVANCE_LOC1, ADVANCE_LOC2, ADVANCE_LOC4, OFFSET_EXTENDED = 0x00, 0x02, 0x03, 0x04, 0x05
RESTORE_EXTENDED, UNDEFINED, SAME_VALUE, REGISTER = 0x06, 0x07, 0x08, 0x09
REMEMBER_STATE, RESTORE_STATE, DEF_CFA, DEF_CFA_REGISTER = 0x0A, 0x0B, 0x0C, 0x0D
DEF_CFA_OFFSET, DEF_CFA_EXPRESSION, EXPRESSION, OFFSET_EXTENDED_SF = 0x0E, 0x0F, 0x10, 0x11
DEF_CFA_SF, DEF_CFA_OFFSET_SF, VAL_OFFSET, VAL_OFFSET_SF = 0x12, 0x13, 0x14, 0x15
VAL_EXPRESSION, GNU_ARGS_SIZE = 0x16, 0x2E
RULES_WITH_OPERAND = (OFFSET_EXTENDED, REGISTER, OFFSET_EXTENDED_SF, VAL_OFFSET, VAL_OFFSET_SF)
ADVANCE_SIZES = {ADVANCE_LOC1: 1, ADVANCE_LOC2: 2, ADVANCE_LOC4: 4}


class Row(NamedTuple):
    cfa_register: int = -1
    cfa_offset: int = 0
    cfa_expression: bytes = b""  # The whole instruction; overrides register and offset.
    rules: frozenset[tuple[int, bytes]] = frozenset()  # A set remembers its hash.
    args_size: int = 0


ENTRY_PROGRAM = bytes([DEF_CFA, RSP, 8, OFFSET | RETURN_ADDRESS, 1])
ENTRY_ROW = Row(RSP, 8, rules=frozenset({(RETURN_ADDRESS, ENTRY_PROGRAM[3:])}))


def read_rows(frame: EhFrame, fde: Fde) -> list[tuple[int, Row]]:
    """Each address at which the row changes, with the row from there on."""
    prologue, program = frame.reader(fde.cie.program), frame.reader(fde.program)
    if fde.cie.factors != FACTORS:
        raise prologue.error(f"a CIE with the unusual factors {fde.cie.factors}")
    initial = ENTRY_ROW
    if frame.data[prologue.offset : prologue.end].rstrip(b"\0") != ENTRY_PROGRAM:
        initial = _run(prologue, Row(), 0)[-1][1]
    rows = _run(program, initial, fde.start)
    while rows[-1][0] >= fde.end:
        rows.pop()
    for _, row in rows:
        if row.cfa_register < 0 and not row.cfa_expression:
            raise program.error("a row without a frame address")
        if not _has_return_address(row.rules):
            raise program.error("a row without a return address")
    return rows


@lru_cache(maxsize=1 << 14)
def _has_return_address(rules: frozenset[tuple[int, bytes]]) -> bool:
    return any(register == RETURN_ADDRESS for register, _ in rules)


def starts_inside_frame(frame: EhFrame, fde: Fde) -> bool:
    """Whether the first row differs from the CIE's, as in code that is jumped to, not called."""
    first = frame.data[fde.program[0] : fde.program[1]][:1]
    return bool(first) and first[0] & 0xC0 != ADVANCE_LOC and first[0] > ADVANCE_LOC4


def first_depth(frame: EhFrame, fde: Fde) -> int:
    """From %rsp to the return address at its start, as compilers write it for a cold part.

    -1 if the frame is found through %rbp.
    """
    if not starts_inside_frame(frame, fde):
        return 0
    program = frame.reader(fde.program)
    try:
        code = program.byte("an instruction")
        return program.uleb("an offset") - 8 if code == DEF_CFA_OFFSET else -(code == DEF_CFA)
    except BadInputError:
        return 0  # Its function stays, once it is lifted.


def _run(program: Reader, initial: Row, address: int) -> list[tuple[int, Row]]:
    """Instructions of one or two bytes are nearly all, and are read here without the reader."""
    rows, row, remembered = [], initial, []
    data, at, end = program.data, program.offset, program.end
    while at < end:
        code = data[at]
        at += 1
        if ADVANCE_LOC < code < OFFSET:
            rows.append((address, row))
            address += code - ADVANCE_LOC
        elif code == DEF_CFA_OFFSET and at < end and data[at] < 0x80:
            row = _with_offset(row, data[at])
            at += 1
        elif OFFSET <= code < RESTORE and at < end and data[at] < 0x80:
            row = _with_rule(row, code - OFFSET, data[at - 1 : at + 1])
            at += 1
        elif code == REMEMBER_STATE:
            remembered.append(row)
        elif code not in (NOP, ADVANCE_LOC):
            program.offset = at
            if code in ADVANCE_SIZES:
                if step := program.integer(ADVANCE_SIZES[code], "a step"):
                    rows.append((address, row))
                    address += step
            elif code == RESTORE_STATE:
                if not remembered:
                    raise program.error("restore_state without remember_state")
                args_size, row = row.args_size, remembered.pop()
                if row.args_size != args_size:
                    row = row._replace(args_size=args_size)
            else:
                row = _run_rare(program, code, row, initial)
            at = program.offset
    rows.append((address, row))
    return rows


def _run_rare(program: Reader, code: int, row: Row, initial: Row) -> Row:
    start = program.offset - 1
    if code == DEF_CFA_OFFSET:
        return _with_offset(row, program.uleb("an offset"))
    if code == GNU_ARGS_SIZE:
        return row._replace(args_size=program.uleb("a size"))
    if code == DEF_CFA_OFFSET_SF:
        return row._replace(cfa_offset=-8 * program.sleb("an offset"))
    if code == DEF_CFA_EXPRESSION:
        _skip_expression(program)
        return row._replace(cfa_expression=program.data[start : program.offset])
    register = code & 0x3F if code & 0xC0 else program.uleb("a register")
    if register > MAX_REGISTER:
        raise program.error(f"the unknown register {register}")
    if code & 0xC0 == RESTORE or code == RESTORE_EXTENDED:
        return _with_rule(row, register, dict(initial.rules).get(register, b""))
    if code in (DEF_CFA, DEF_CFA_SF, DEF_CFA_REGISTER):
        offset = row.cfa_offset
        if code != DEF_CFA_REGISTER:
            offset = (
                program.uleb("an offset") if code == DEF_CFA else -8 * program.sleb("an offset")
            )
        return Row(register, offset, b"", row.rules, row.args_size)
    if code in (EXPRESSION, VAL_EXPRESSION):
        _skip_expression(program)
    elif code & 0xC0 or code in RULES_WITH_OPERAND:
        program.uleb("an operand")
    elif code not in (UNDEFINED, SAME_VALUE):
        raise program.error(f"the unsupported call frame instruction {code:#x}")
    return _with_rule(row, register, program.data[start : program.offset])


def _skip_expression(program: Reader) -> None:
    """An expression that reads %rip would mean something else in a copy.

    Operations are told from operands only as far as compilers and assemblers use them.
    """
    expression = program.sub(program.uleb("an expression's size"), "an expression")
    while expression.left:
        code = expression.byte("an operation")
        if code in (BREG_RIP, 0x92, 0x03):  # Also DW_OP_bregx and DW_OP_addr.
            raise expression.error("an expression that depends on the code's address")
        if 0x70 <= code < 0x90 or code in (0x10, 0x11, 0x23):  # breg, constu, consts, plus_uconst
            expression.uleb("an operand")
        elif 0x08 <= code <= 0x0F:  # const1u to const8s
            expression.skip(1 << (code - 0x08) // 2, "an operand")


@lru_cache(maxsize=1 << 14)
def _with_offset(row: Row, offset: int) -> Row:
    return row._replace(cfa_offset=offset)


@lru_cache(maxsize=1 << 14)
def _with_rule(row: Row, register: int, rule: bytes) -> Row:
    rules = [entry for entry in row.rules if entry[0] != register]
    return row._replace(rules=frozenset([*rules, (register, rule)] if rule else rules))


@lru_cache(maxsize=1 << 14)
def advance(step: int) -> bytes:
    if step < 0x40:
        return bytes([ADVANCE_LOC | step]) if step else b""
    code = next(code for code, size in ADVANCE_SIZES.items() if step < 1 << 8 * size)
    return bytes([code]) + step.to_bytes(ADVANCE_SIZES[code], "little")


@lru_cache(maxsize=1 << 14)
def transition(old: Row, new: Row) -> bytes:
    """The instructions that turn one row into another, under a CIE that sets ENTRY_ROW."""
    program = b""
    if new.cfa_expression:
        program += new.cfa_expression if new.cfa_expression != old.cfa_expression else b""
    elif old[:3] != new[:3]:
        if new.cfa_offset < 0:
            program += bytes([DEF_CFA_SF]) + uleb(new.cfa_register) + sleb(new.cfa_offset // -8)
        elif old.cfa_expression or old.cfa_register != new.cfa_register:
            program += bytes([DEF_CFA]) + uleb(new.cfa_register) + uleb(new.cfa_offset)
        else:
            program += bytes([DEF_CFA_OFFSET]) + uleb(new.cfa_offset)
    before, after = dict(old.rules), dict(new.rules)
    for register in sorted(before.keys() - after.keys()):
        short = register < 0x40
        program += (
            bytes([RESTORE | register]) if short else bytes([RESTORE_EXTENDED]) + uleb(register)
        )
    program += b"".join(
        rule for register, rule in sorted(new.rules) if before.get(register) != rule
    )
    if old.args_size != new.args_size:
        program += bytes([GNU_ARGS_SIZE]) + uleb(new.args_size)
    return program
