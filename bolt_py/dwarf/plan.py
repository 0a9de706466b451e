"""What an output gets of debug information: new sections, or a debug file of its own."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bolt_py.arrays import Ints, ints
from bolt_py.elf.address_map import AddressMap
from bolt_py.elf.binary import Binary, parse_binary
from bolt_py.elf.debug_file import (
    DEBUG_LINK,
    find_debug_file,
    pack_debug_link,
    read_debug_link,
    symbols_of,
)
from bolt_py.emit.linker import Placement
from bolt_py.emit.stretches import find_stretches
from bolt_py.emit.symbols import move_symbols, with_exports
from bolt_py.lift.program import Program
from bolt_py.options import OptimizeOptions
from bolt_py.workers import Workers

DESCRIBE_CODE = (".debug_info", ".zdebug_info", ".debug_frame", ".zdebug_frame")


@dataclass(frozen=True)
class DebugPlan:
    sections: dict[str, bytes] = field(default_factory=dict)  # Those of the output that change.
    warnings: list[str] = field(default_factory=list)
    # For a separate debug file: where it goes, the input's, and the sections of that which change.
    separate: tuple[Path, Binary, dict[str, bytes]] | None = None

    def finish(
        self, program: Program, placement: Placement, data: bytes
    ) -> tuple[bytes, dict[Path, bytes]]:
        """The output, and its debug file if it has one. Each names the other."""
        if self.separate is None:
            return data, {}
        from bolt_py.dwarf.separate import build_debug_file

        (path, old, changed), binary = self.separate, program.binary
        output = parse_binary(path, data)
        names = [section.name for section in output.sections]
        places = {old.address: new.address for old, new in zip(binary.sections, output.sections)}
        known = symbols_of(old, binary) or (program.symbols if program.symbols.strings else None)
        source = with_exports(known, program.dynamic_symbols)
        symbols = move_symbols(program, placement, source, names.index(".text"), places.__getitem__)
        debug_file = build_debug_file(output, old, changed, symbols)
        link = pack_debug_link(path.name, zlib.crc32(debug_file))
        start = output.sections[names.index(DEBUG_LINK)].offset
        return data[:start] + link + data[start + len(link) :], {path: debug_file}


def plan_debug_information(
    program: Program,
    placement: Placement,
    address_map: AddressMap,
    output: Path,
    options: OptimizeOptions,
    workers: Workers,
) -> DebugPlan:
    binary, update = program.binary, options.update_debug_sections
    is_inside = any(map(binary.section, DESCRIBE_CODE[:2]))
    separate = None if is_inside or not binary.sections else find_debug_file(binary)
    if not separate and not any(map(binary.section, DESCRIBE_CODE)):
        name, _ = read_debug_link(binary)
        missing = f"{binary.path}: its debug file {name} was not found, or is of another build"
        return DebugPlan(warnings=[missing] if name and update else [])
    if not update:
        advice = "moved code has no source lines; -update-debug-sections adds them"
        if separate:
            advice = (
                f"{separate.path} does not describe the output, which has its symbols instead; "
                "-update-debug-sections writes a new debug file"
            )
        return DebugPlan(warnings=[advice])
    if separate and output.exists() and not output.is_file():
        return DebugPlan(warnings=[f"{output} is no regular file, so it gets no debug file"])
    from bolt_py.dwarf.update import update_debug_sections

    fragments = _list_fragments(program, placement)
    changed, warnings = update_debug_sections(binary, address_map, fragments, workers, separate)
    if not separate:
        return DebugPlan(changed, warnings)
    path = output.with_name(f"{output.name}.debug")
    if path.resolve() in (separate.path.resolve(), binary.path.resolve()):
        path = output.with_name(f"{output.name}.bolt.debug")
    link = {DEBUG_LINK: pack_debug_link(path.name, 0)}
    return DebugPlan(link, warnings, (path, separate, changed))


def _list_fragments(program: Program, placement: Placement) -> Ints:
    """Rows of start, end and old entry. The stretches that begin a function's copy come first."""
    stretches = find_stretches(program, placement)
    hosts = ints([f.function if f.entry >= 0 else -1 for f in placement.fragments] + [-1])
    is_entry = stretches.is_called | (hosts[stretches.fragments] == stretches.functions)
    entries = program.regions.starts[stretches.functions]
    rows = np.column_stack([stretches.starts, stretches.ends, entries])
    return rows[np.argsort(~is_entry, kind="stable")]
