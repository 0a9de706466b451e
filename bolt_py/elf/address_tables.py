"""Tables that describe code by its address, and that are not extended to the copies."""

from bolt_py.elf import constants as c
from bolt_py.elf.binary import Binary
from bolt_py.elf.symbols import SymbolTable

READERS = {
    ".sframe": "stack tracers that rely on it stop there",
    ".llvm_bb_addr_map": "profiles for Propeller must come from the original",
    ".pseudo_probe": "llvm-profgen needs a recording of the original, though perf2bolt does not",
    ".stack_sizes": "it still describes the old code",
}


def describe_stale_tables(binary: Binary, tables: tuple[SymbolTable, SymbolTable]) -> list[str]:
    """A warning for each."""
    names = {section.name for section in binary.sections}
    names |= {".sframe"} if binary.segment(c.PT_GNU_SFRAME) else set()
    warnings = [
        f"{name} does not cover the new code: {effect}"
        for name, effect in READERS.items()
        if name in names
    ]
    if any(map(_starts_gprof, tables)):
        warnings.append("it was linked with -pg, and gprof misses calls and time in the new code")
    return warnings


def _starts_gprof(table: SymbolTable) -> bool:
    """Only gcrt1.o defines the hook, and only it imports the function that the hook calls."""
    is_defined = table.has_address
    return bool(
        is_defined[table.find(b"__gmon_start__")].any()
        or not is_defined[table.find(b"__monstartup")].all()
    )
