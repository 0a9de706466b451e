"""The steps that optimized and instrumented files share, from placed code to a whole file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bolt_py.arrays import align_up, ints
from bolt_py.elf import constants as c
from bolt_py.elf import extra_symbols
from bolt_py.elf.address_tables import describe_stale_tables
from bolt_py.elf.extra_symbols import GrowingTables, find_growing_tables, grow_hash_table
from bolt_py.elf.interpreters import may_be_interpreter
from bolt_py.elf.probes import PROBE_SECTION
from bolt_py.elf.refusals import describe_unknown_code
from bolt_py.elf.relocations import is_static_table
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.elf.symbols import SYMBOL
from bolt_py.elf.trailer import read_trailer
from bolt_py.elf.writer import Writer
from bolt_py.emit.export_names import name_copies
from bolt_py.emit.file_plan import FilePlan, plan_file
from bolt_py.emit.linker import Placement
from bolt_py.emit.patches import Patches
from bolt_py.emit.symbols import write_symbols
from bolt_py.emit.unwind_tables import add_unwind_tables
from bolt_py.errors import UnsupportedError
from bolt_py.lift.program import Program

CODE_ALIGNMENT = 64
MAX_PADDING, MAX_PADDING_FOR_LINES = 1 << 16, 1 << 26  # In the file, before the new code.


@dataclass(frozen=True)
class Output:
    """A file whose read-only segment is complete, and whose code is still to be linked."""

    program: Program
    placement: Placement
    writer: Writer
    read_only: SegmentBuilder
    plan: FilePlan
    warnings: list[str]  # Complete after `finish`.

    @classmethod
    def start(
        cls,
        program: Program,
        placement: Placement,
        patches: Patches,
        first_sections: Mapping[str, bytes],
        segment_count: int,
    ) -> "Output":
        binary = program.binary
        growing = find_growing_tables(binary, program.dynamic_symbols)
        names = name_copies(program, placement, growing) if growing else b""
        plan = plan_file(program, segment_count, growing if names else None)
        writer = Writer(binary, plan.headers, plan.holes)
        patches.apply(writer.image)
        read_only = SegmentBuilder(c.PF_R, align_up(placement.end, c.PAGE_SIZE))
        for name, content in first_sections.items():
            read_only.add(name, content, 8)
        if growing and names:
            _add_dynamic_symbols(writer, growing, names, read_only)
        writer.make_room(read_only)
        add_unwind_tables(program, placement, read_only, plan.drops_unwind)
        if may_be_interpreter(binary) and (padding := -read_only.end % c.PAGE_SIZE):
            read_only.add(".bolt.padding", bytes(padding), 1)
        return cls(program, placement, writer, read_only, plan, _find_warnings(program))

    def finish(
        self,
        code: bytearray,
        limit: int,
        writable: SegmentBuilder | None = None,
        debug_sections: Mapping[str, bytes] | None = None,
    ) -> bytes:
        """`limit` is the end of the room for new segments."""
        binary, writer = self.program.binary, self.writer
        text = SegmentBuilder(c.PF_R | c.PF_X, self.placement.start)
        text.add(".bolt.text", code, CODE_ALIGNMENT)
        for segment in filter(None, (text, self.read_only, writable)):
            if segment.end > limit:
                raise UnsupportedError(
                    f"{binary.path}: the new segments need {text.address:#x}-{segment.end:#x}, "
                    f"but the room within 32-bit reach ends at {limit:#x}"
                )
            writer.add_segment(segment)
        if binary.sections:
            for index, section in enumerate(binary.sections):
                if is_static_table(section):
                    writer.remove_section(index)  # They no longer describe the file.
                elif section.type == c.SHT_RELA and not binary.dynamic:
                    # GNU ld links a static program's to .symtab, which llvm-strip refuses.
                    writer.sections[index] = replace(section, link=0)
            for name, content in (debug_sections or {}).items():
                old = binary.section(name)
                flags = old.flags & ~c.SHF_COMPRESSED if old else 0
                writer.set_section(name, content, flags=flags, alignment=1)
            self._add_probes()
            write_symbols(self.program, self.placement, writer, debug_sections or {})
        max_padding = MAX_PADDING_FOR_LINES if debug_sections else MAX_PADDING
        data = writer.finish(max_padding, self.plan.reads_own_header)
        self.warnings.extend(writer.warnings)
        return data

    def _add_probes(self) -> None:
        """Tracers arm every note of a probe, so each copy of a site gets one of its own."""
        binary, probes = self.program.binary, sorted(self.program.probes)
        index, copies = self.placement.copies_within(ints([probe.address for probe in probes]))
        if len(copies) and (section := binary.section(PROBE_SECTION)):
            notes = (probes[i].note_at(copy) for i, copy in zip(index.tolist(), copies.tolist()))
            self.writer.set_section(PROBE_SECTION, binary.content(section) + b"".join(notes))


def _add_dynamic_symbols(
    writer: Writer, tables: GrowingTables, symbols: bytes, read_only: SegmentBuilder
) -> None:
    for table in tables.sections:
        content = bytes(writer.image[table.offset : table.offset + table.size])
        if table is tables.symbols:
            writer.move_table(table, content, read_only)
            read_only.add(extra_symbols.SECTION, symbols, 8)
        else:
            grown = grow_hash_table(table, content, len(symbols) // SYMBOL.itemsize)
            writer.move_table(table, grown, read_only)


def _find_warnings(program: Program) -> list[str]:
    warnings = describe_stale_tables(program.binary, (program.symbols, program.dynamic_symbols))
    warnings += filter(None, [describe_unknown_code(program.binary)])
    if trailer := read_trailer(program.binary):
        warnings.append(
            f"the {len(trailer):,} bytes appended to the input are kept at their offset and at "
            "the end, which may take two copies; a signature among them no longer holds"
        )
    return warnings
