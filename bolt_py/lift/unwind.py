"""Gathering the unwind rows and call sites of a function's parts."""

from bolt_py.elf import pointers
from bolt_py.elf.cfi import read_rows
from bolt_py.elf.lsda import CallSite, TypeTable, parse_lsda
from bolt_py.errors import BadInputError
from bolt_py.ir.function import Region, Unwind
from bolt_py.ir.reasons import Doubt, Reason
from bolt_py.lift.program import Program


def read_unwind(program: Program, parts: list[Region]) -> Unwind | None:
    fdes = sorted((part.fde for part in parts if part.fde), key=lambda fde: fde.start)
    if not fdes:
        return None
    if len(fdes) < len(parts):
        raise Doubt(Reason.PARTS_WITHOUT_FDE)
    binary, unwind = program.binary, Unwind([], [], [], TypeTable(), None)
    has_lsda = any(fde.lsda for fde in fdes)
    for fde in fdes:
        cie, what = fde.cie, Reason.BAD_FRAME
        if b"S" in cie.augmentation:
            raise Doubt(Reason.SIGNAL_FRAME)
        if cie.personality:
            personality = bool(cie.personality_encoding & pointers.INDIRECT), cie.personality
            if unwind.personality not in (None, personality):
                raise Doubt(Reason.MIXED_PERSONALITIES)
            if binary.is_position_independent and not cie.personality_encoding & pointers.PCREL:
                raise Doubt(Reason.RELOCATED_PERSONALITY)
            unwind.personality = personality
        try:
            for address, row in read_rows(program.frame, fde):
                unwind.starts.append(address)
                unwind.rows.append(row)
            what = Reason.BAD_LSDA
            if fde.lsda:
                reader = binary.reader(fde.lsda, "the LSDA")
                bounds = fde.start, fde.end
                unwind.sites += parse_lsda(
                    reader, *bounds, unwind.types, binary.is_position_independent, program.lsdas
                )
            elif has_lsda:  # Exceptions pass through a part that has none.
                unwind.sites.append(CallSite(fde.start, fde.end, 0, ()))
        except BadInputError as error:
            raise Doubt(what, detail=str(error).removeprefix(f"{binary.path}: ")) from error
    if has_lsda and not unwind.sites:  # An empty table forbids exceptions; no table allows them.
        unwind.sites.append(CallSite(0, 0, 0, ()))
    lowest = binary.code_areas[0].address
    for site in unwind.sites:
        if site.landing_pad and not lowest <= site.landing_pad < binary.code_areas[-1].end:
            raise Doubt(
                Reason.BAD_LSDA, detail=f"the landing pad {site.landing_pad:#x} is not in code"
            )
    return unwind
