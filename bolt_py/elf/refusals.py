"""The files that no choice of functions would make safe to rewrite."""

from pathlib import Path

from bolt_py.elf import constants as c
from bolt_py.elf.address_map import COUNTERS_MAGIC, MAP_MAGIC, find_marked_segment
from bolt_py.elf.binary import Binary, read_binary
from bolt_py.elf.symbols import read_symbols
from bolt_py.errors import BadInputError, UnsupportedError
from bolt_py.files import PathLike

GO_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab", ".go.buildinfo", ".note.go.buildid")
FOREIGN_RELOCATIONS = {
    c.DT_REL: "REL",
    c.DT_CREL: "CREL",
    c.DT_ANDROID_REL: "Android's packed",
    c.DT_ANDROID_RELA: "Android's packed",
    c.DT_ANDROID_RELR: "Android's packed",
}
LARGE_CODE = 1 << 20
LEAST_KNOWN_SHARE, USUAL_KNOWN_SHARE = 0.02, 0.5  # Of the code, in functions with known bounds.


def read_input(path: PathLike) -> Binary:
    binary = read_binary(Path(path))
    check_supported(binary)
    return binary


def check_supported(binary: Binary) -> None:
    """Refuse what no choice of functions would make safe."""
    for magic, made in ((MAP_MAGIC, "optimized"), (COUNTERS_MAGIC, "instrumented")):
        if find_marked_segment(binary, magic):
            raise BadInputError(f"{binary.path}: already {made} by bolt; give it the original file")
    if any(map(binary.section, GO_SECTIONS)) or any(n.owner == b"Go" for n in binary.notes):
        raise UnsupportedError(
            f"{binary.path}: a Go binary, whose runtime finds its code through tables of its own"
        )
    if binary.section(".llvm_stackmaps"):
        raise UnsupportedError(f"{binary.path}: its runtime finds code through .llvm_stackmaps")
    if not binary.code_areas or not any(load.flags & c.PF_X for load in binary.loads):
        raise BadInputError(f"{binary.path}: it holds no code; is it a separate debug file?")
    for tag, form in FOREIGN_RELOCATIONS.items():
        if tag in binary.dynamic:
            raise UnsupportedError(
                f"{binary.path}: it has {form} dynamic relocations; only RELA and RELR are read"
            )
    is_large = sum(area.size for area in binary.code_areas) >= LARGE_CODE
    if is_large and (cause := describe_unknown_code(binary, LEAST_KNOWN_SHARE)):
        raise UnsupportedError(f"{binary.path}: {cause}")


def describe_unknown_code(binary: Binary, least_share: float = USUAL_KNOWN_SHARE) -> str:
    """Why few functions can be found, if so. Bun's releases name only what they export."""
    search_table = binary.segment(c.PT_GNU_EH_FRAME)
    if binary.section(".eh_frame") or (search_table and search_table.file_size):
        return ""
    tables = (read_symbols(binary, kind) for kind in (c.SHT_SYMTAB, c.SHT_DYNSYM))
    known = max(table.entries["size"][table.is_function].sum(dtype=float) for table in tables)
    if (share := known / sum(area.size for area in binary.code_areas)) >= least_share:
        return ""
    return (
        f"most functions cannot be found: it has no .eh_frame, and its symbols cover {share:.1%} "
        "of its code; give the file from before it was stripped"
    )
