"""The files that no choice of functions would make safe to rewrite."""

from pathlib import Path

from bolt_py.elf.address_map import COUNTERS_MAGIC, MAP_MAGIC, find_marked_segment
from bolt_py.elf.binary import Binary, read_binary
from bolt_py.errors import BadInputError, UnsupportedError
from bolt_py.files import PathLike

GO_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab", ".go.buildinfo", ".note.go.buildid")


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
    if not binary.code_areas:
        raise BadInputError(f"{binary.path}: it holds no code; is it a separate debug file?")
