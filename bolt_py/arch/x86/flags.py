"""Which instructions read the status flags, and which overwrite them all.

An instruction in neither list is taken to leave the flags alone, which errs towards "live".
"""

import numpy as np
from capstone import x86_const

from bolt_py.arrays import Ints

KEEPS, READS, WRITES = range(3)
_CONDITIONS = "O NO B AE E NE BE A S NS P NP L GE LE G"
_READERS = [f"{stem}{code}" for stem in ("J", "SET", "CMOV") for code in _CONDITIONS.split()]
_READERS += [f"FCMOV{code}" for code in ("B", "BE", "E", "U", "NB", "NBE", "NE", "NU", "NP")]
_READERS += ["ADC", "SBB", "ADCX", "ADOX", "RCL", "RCR", "CMC", "LAHF", "PUSHF", "PUSHFQ"]
_READERS += ["LOOPE", "LOOPNE", "SALC"]
_WRITERS = ["ADD", "SUB", "CMP", "TEST", "AND", "OR", "XOR", "NEG", "XADD", "CMPXCHG", "POPCNT"]
_WRITERS += ["UCOMISD", "UCOMISS", "COMISD", "COMISS", "VUCOMISD", "VUCOMISS", "PTEST", "VPTEST"]
_WRITERS += ["POPFQ", "IMUL", "MUL", "DIV", "IDIV"]  # The last four leave some flags undefined.

_EFFECTS = np.full(x86_const.X86_INS_ENDING + 1, KEEPS)
for _names, _effect in ((_READERS, READS), (_WRITERS, WRITES)):
    _EFFECTS[[getattr(x86_const, f"X86_INS_{name}", 0) for name in _names]] = _effect


def flag_effects(ids: Ints) -> Ints:
    return _EFFECTS[ids]


def next_effects(effects: Ints, starts: Ints, stops: Ints) -> Ints:
    """The first effect other than KEEPS in each range of instructions, or KEEPS."""
    rows = np.append(np.flatnonzero(effects), len(effects))
    found = rows[np.searchsorted(rows, starts)]
    return np.where(found < stops, np.append(effects, KEEPS)[found], KEEPS)
