"""Whether calls through pointers keep to the ABI."""

from itertools import islice

import numpy as np

from bolt_py.arch.x86.operands import R11, Register
from bolt_py.arch.x86.stack import WORD
from bolt_py.arrays import joined
from bolt_py.lift.program import Program
from bolt_py.lift.traits import Trait
from bolt_py.safety.holders import Step, follow, read_step

MAX_STEPS = 200
PROLOGUE_STEPS = 32  # Where an argument is copied or saved, if at all.


def passes_r11(program: Program) -> bool:
    """If one function takes an argument in %r11, as with `preserve_none`, any call may pass it."""
    is_entry = program.parents == np.arange(len(program.parents))
    entries = program.regions.starts[program.survey.has(Trait.MAY_TAKE_R11)[:-1] & is_entry]
    held = joined([program.taken_addresses, program.pointers.held])
    for entry, is_held in zip(entries.tolist(), np.isin(entries, held).tolist()):
        steps = follow(program, entry, Register(R11, WORD), into_callees=False)
        for count, step in enumerate(islice(steps, MAX_STEPS)):
            if _uses_argument(program, step, is_held and count < PROLOGUE_STEPS):
                return True
    return False


def _uses_argument(program: Program, step: Step, copy_counts: bool) -> bool:
    """Compilers also copy undefined values, and push a dead register to align the stack."""
    if step.addressed:
        return step.reads
    named = [o for o in step.operation.operands if isinstance(o, Register) and o.number == R11]
    if step.mnemonic == "push":
        return bool(named) and copy_counts and read_step(program, step.end).mnemonic == "push"
    if step.mnemonic.startswith("mov"):
        return copy_counts and step.source in named
    return bool(named) and step.reads
