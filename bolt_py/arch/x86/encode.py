"""New instructions. Keystone encodes each form once; callers fill in the displacements."""

from functools import cache

import keystone

CONDITIONS = (
    "o",
    "no",
    "b",
    "ae",
    "e",
    "ne",
    "be",
    "a",
    "s",
    "ns",
    "p",
    "np",
    "l",
    "ge",
    "le",
    "g",
)
ALWAYS = len(CONDITIONS)  # In place of a condition code: an unconditional jump.
JUMP_SIZE = 5
TRAP = b"\xcc"

# The multi-byte no-ops that processor manuals recommend. Keystone picks other, slower ones.
_NOPS = [
    bytes.fromhex(form)
    for form in (
        *("", "90", "6690", "0f1f00", "0f1f4000", "0f1f440000", "660f1f440000"),
        *("0f1f8000000000", "0f1f840000000000", "660f1f840000000000", "662e0f1f840000000000"),
    )
]


@cache
def _engine() -> keystone.Ks:
    return keystone.Ks(keystone.KS_ARCH_X86, keystone.KS_MODE_64)


@cache
def assemble(source: str, address: int = 0) -> bytes:
    """Intel syntax. Write every number with `0x`: keystone's default base varies."""
    return bytes(_engine().asm(source, address)[0])


@cache
def branch_opcode(condition: int, near: bool) -> bytes:
    """A jump without its displacement, which has four bytes if `near`, else one."""
    mnemonic = "jmp" if condition == ALWAYS else f"j{CONDITIONS[condition]}"
    return assemble(f"{mnemonic} 0x1000")[:-4] if near else assemble(f"{mnemonic} 0x10")[:-1]


def invert(condition: int) -> int:
    return condition ^ 1


def padding(size: int) -> bytes:
    whole, rest = divmod(size, len(_NOPS) - 1)
    return _NOPS[-1] * whole + _NOPS[rest]
