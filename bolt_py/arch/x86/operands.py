"""One instruction's operands, and the general registers that it uses, from Capstone's text.

The sets err towards "read" and away from "overwritten". An instruction is read once for each
distinct string of bytes, so a walk over many instructions stays cheap.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from bolt_py.arch.x86.engine import disassemble

RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11 = range(12)
NO_REGISTER, RIP = -1, 16
ARGUMENTS = (RDI, RSI, RDX, RCX, R8, R9)
RESULTS = (RAX, RDX)
SCRATCH = (RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11)  # A callee need not restore these.
ANY_SCRATCH = sum(1 << register for register in SCRATCH)
NAMES = [f"r{name}" for name in ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di", *range(8, 16))]


class Register(NamedTuple):
    number: int
    size: int


class Memory(NamedTuple):
    base: int
    indexer: int
    scale: int
    offset: int
    size: int


Operand = Register | Memory | int | None  # None: a vector, a segment register or the like.


class Operation(NamedTuple):
    """The sets have a bit for each register."""

    mnemonic: str  # Without prefixes.
    operands: tuple[Operand, ...]
    reads: int
    writes: int  # In whole or in part, always or sometimes.
    overwrites: int  # In whole, and always.


def _registers() -> dict[str, Register]:
    found = {f"{letter}h": Register(number, 1) for number, letter in enumerate("acdb")}
    for number, name in enumerate(NAMES):
        forms = [name, f"{name}d", f"{name}w", f"{name}b"]
        if number < 8:
            forms[1:] = f"e{name[1:]}", name[1:], f"{name[1:].removesuffix('x')}l"
        found |= {form: Register(number, 8 >> step) for step, form in enumerate(forms)}
    return found


def _set(*registers: int) -> int:
    return sum(1 << register for register in registers)


_REGISTERS = _registers()
_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8}
_ALL, _NUMBER = 0xFFFF & ~_set(RSP), re.compile(r"-?(0x[0-9a-f]+|\d+)")
_ONLY_WRITES_FIRST = re.compile(
    r"mov(abs|zx|sx|sxd|be)?|lea|pop|v?mov[dq]|v?cvtt?s[sd]2si|v?p?movmsk.*|v?pextr.|set.*"
    r"|(lz|tz|pop)cnt|andn|bextr|bzhi|bls(i|r|msk)|pdep|pext|(sar|shl|shr|ror)x"
)
_ONLY_READS_FIRST = re.compile(r"cmp|test|push|bt|call|jmp|i?div|mul")
_NEAR = {0xE8: Operation("call", (), _set(RSP), _set(RSP), 0), 0xE9: Operation("jmp", (), 0, 0, 0)}
_WRITES_SECOND = ("xchg", "xadd", "mulx")
# What is used without being named. Whatever is not listed and has no operands may use anything.
_UNNAMED = [
    (re.compile(names), registers)
    for names, registers in (
        ("i?div|mul|cwd|cdq|cqo|rdtsc|rdpkru|wrpkru|xsave.*|xrstor.*", _set(RAX, RCX, RDX)),
        ("cbw|cwde|cdqe|[ls]ahf|cmpxchg|xbegin|xabort", _set(RAX)),
        ("mulx", _set(RDX)),
        ("v?pcmp[ei]str[im]|umwait|tpause", _set(RAX, RCX, RDX)),
        ("cmpxchg(8|16)b|cpuid", _set(RAX, RBX, RCX, RDX)),
        ("(movs|cmps|stos|lods|scas|ins|outs)[bwdq]", _set(RAX, RCX, RDX, RSI, RDI)),
        ("v?maskmov(q|dqu)", _set(RDI)),
        ("loop.*|j[er]?cxz", _set(RCX)),
        ("pushf?q?|popf?q?|call|ret", _set(RSP)),
        ("leave|enter", _set(RSP, RBP)),
        ("int|retf.*|lcall|ljmp", _ALL),
        ("nop|endbr64|pause|.fence|vzero.*|f.*|wait|emms|cl[cd]|st[cd]|cmc|ud2|int3|hlt", 0),
    )
]


@lru_cache(maxsize=1 << 18)
def read_operation(code: bytes) -> Operation:
    """`code` is one instruction. A displacement from %rip is given as it is encoded."""
    if len(code) == 5 and code[0] in _NEAR:  # Each has other bytes, and Capstone is slow.
        distance = int.from_bytes(code[1:], "little", signed=True)
        return _NEAR[code[0]]._replace(operands=((5 + distance) % (1 << 64),))
    for _, _, words, text in disassemble(code, 0, 1):
        return _parse(words.rpartition(" ")[2], text)
    return Operation("", (), _ALL, _ALL, 0)


def _parse(mnemonic: str, text: str) -> Operation:
    operands = tuple(map(_read_operand, text.split(", "))) if text else ()
    is_vector = "xmm" in text and mnemonic in ("movsd", "cmpsd")
    unnamed, only_writes, only_reads = _traits("mul" if mnemonic == "imul" else mnemonic)
    if is_vector or (mnemonic == "imul" and len(operands) > 1):
        unnamed, only_writes, only_reads = 0, len(operands) == 3, False
    reads = writes = (0 if operands else _ALL) if unnamed is None else unnamed
    overwrites = 0
    if mnemonic == "nop":
        return Operation(mnemonic, operands, 0, 0, 0)
    is_reset = mnemonic in ("xor", "sub", "sbb") and len(set(text.split(", "))) == 1
    for position, operand in enumerate(operands):
        if isinstance(operand, Memory):
            reads |= _set(*{r for r in operand[:2] if NO_REGISTER < r < RIP})
        elif isinstance(operand, Register):
            bit = 1 << operand.number
            if (not position and not only_reads) or mnemonic in _WRITES_SECOND:
                writes |= bit
            if is_reset or (not position and only_writes):
                overwrites |= bit * (operand.size >= 4)
            else:
                reads |= bit
    return Operation(mnemonic, operands, reads, writes, overwrites)


@lru_cache(maxsize=1 << 12)
def _traits(mnemonic: str) -> tuple[int | None, bool, bool]:
    unnamed = next((used for names, used in _UNNAMED if names.fullmatch(mnemonic)), None)
    patterns = _ONLY_WRITES_FIRST, _ONLY_READS_FIRST
    only_writes, only_reads = (bool(pattern.fullmatch(mnemonic)) for pattern in patterns)
    return unnamed, only_writes, only_reads


@lru_cache(maxsize=1 << 16)
def _read_operand(text: str) -> Operand:
    if text in _REGISTERS:
        return _REGISTERS[text]
    head, _, address = text.partition("[")
    if not address:
        return int(text, 0) if _NUMBER.fullmatch(text) else None
    base = indexer = NO_REGISTER
    scale, offset = 1, 0
    for term in address.partition("]")[0].replace("- ", "+ -").split(" + "):
        name, _, factor = term.partition("*")
        if _NUMBER.fullmatch(term):
            offset = int(term, 0)
        elif name in ("rip", "eip"):
            base = RIP
        elif name in _REGISTERS and (factor or base != NO_REGISTER):
            indexer, scale = _REGISTERS[name].number, int(factor or 1)
        elif name in _REGISTERS:
            base = _REGISTERS[name].number
    is_thread_local = head.endswith(("fs:", "gs:"))  # Its size is then 0, like no plain load's.
    size = 0 if is_thread_local else _SIZES.get(head.partition(" ")[0], 0)
    return Memory(base, indexer, scale, offset, size)
