"""Gathering the unwind rows and call sites of a function's parts."""

from bolt_py.elf import pointers
from bolt_py.elf.cfi import read_rows
from bolt_py.elf.lsda import CallSite, TypeTable, parse_lsda
from bolt_py.errors import BadInputError
from bolt_py.lift.function import Doubt, Unwind
from bolt_py.lift.program import Program
from bolt_py.lift.regions import Region


def read_unwind(program: Program, parts: list[Region]) -> Unwind | None:
    fdes = sorted((part.fde for part in parts if part.fde), key=lambda fde: fde.start)
    if not fdes:
        return None
    if len(fdes) < len(parts):
        raise Doubt("only some of its parts have an FDE")
    binary, unwind = program.binary, Unwind([], [], [], TypeTable(), None)
    has_lsda = any(fde.lsda for fde in fdes)
    for fde in fdes:
        cie, what = fde.cie, "bad call frame information"
        if b"S" in cie.augmentation:
            raise Doubt("it is a signal frame")
        if cie.personality:
            personality = bool(cie.personality_encoding & pointers.INDIRECT), cie.personality
            if unwind.personality not in (None, personality):
                raise Doubt("its parts have different personality routines")
            if binary.is_position_independent and not cie.personality_encoding & pointers.PCREL:
                raise Doubt("the pointer to its personality routine needs a relocation")
            unwind.personality = personality
        try:
            for address, row in read_rows(program.frame, fde):
                unwind.starts.append(address)
                unwind.rows.append(row)
            what = "bad LSDA"
            if fde.lsda:
                reader = binary.reader(fde.lsda, "the LSDA")
                bounds = fde.start, fde.end
                unwind.sites += parse_lsda(
                    reader, *bounds, unwind.types, binary.is_position_independent
                )
            elif has_lsda:  # Exceptions pass through a part that has none.
                unwind.sites.append(CallSite(fde.start, fde.end, 0, ()))
        except BadInputError as error:
            raise Doubt(f"{what} ({str(error).removeprefix(f'{binary.path}: ')})") from error
    if has_lsda and not unwind.sites:  # An empty table forbids exceptions; no table allows them.
        unwind.sites.append(CallSite(0, 0, 0, ()))
    lowest = binary.code_areas[0].address
    for site in unwind.sites:
        if site.landing_pad and not lowest <= site.landing_pad < binary.code_areas[-1].end:
            raise Doubt(f"bad LSDA (the landing pad {site.landing_pad:#x} is not in code)")
    return unwind
