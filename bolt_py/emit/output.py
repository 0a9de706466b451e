"""The steps that optimized and instrumented files share, from placed code to a whole file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bolt_py.arrays import align_up, distinct, ints
from bolt_py.elf import constants as c
from bolt_py.elf.header_room import Where, plan_headers
from bolt_py.elf.probes import PROBE_SECTION
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.elf.writer import Writer, count_added_headers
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
    warnings: list[str]

    @classmethod
    def start(
        cls,
        program: Program,
        placement: Placement,
        patches: Patches,
        first_sections: Mapping[str, bytes],
        segment_count: int,
    ) -> "Output":
        binary, words = program.binary, program.pointers.words
        used = distinct(program.taken_addresses, program.read_addresses, words.target)
        plan = plan_headers(binary, count_added_headers(binary, segment_count), used)
        warnings = []
        if plan.where is Where.IN_NEW_SEGMENT:
            warnings.append(
                "the program headers had no room to grow: the output needs Linux 5.18 or later, "
                "and must not be stripped"
            )
        writer = Writer(binary, plan)
        patches.apply(writer.image)
        read_only = SegmentBuilder(c.PF_R, align_up(placement.end, c.PAGE_SIZE))
        for name, content in first_sections.items():
            read_only.add(name, content, 8)
        writer.make_room(read_only)
        add_unwind_tables(program, placement, read_only)
        return cls(program, placement, writer, read_only, warnings)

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
                if section.type == c.SHT_RELA and not section.flags & c.SHF_ALLOC:
                    writer.replace_section(index, b"")  # They no longer describe the file.
                elif section.type == c.SHT_RELA and not binary.dynamic:
                    # GNU ld links a static program's to .symtab, which llvm-strip refuses.
                    writer.sections[index] = replace(section, link=0)
            for name, content in (debug_sections or {}).items():
                old = binary.section(name)
                flags = old.flags & ~c.SHF_COMPRESSED if old else 0
                writer.set_section(name, content, flags=flags, alignment=1)
            write_symbols(self.program, self.placement, writer)
            self._add_probes()
        return writer.finish(MAX_PADDING_FOR_LINES if debug_sections else MAX_PADDING)

    def _add_probes(self) -> None:
        """Tracers arm every note of a probe, so each copy of a site gets one of its own."""
        binary, probes = self.program.binary, sorted(self.program.probes)
        index, copies = self.placement.copies_within(ints([probe.address for probe in probes]))
        if len(copies) and (section := binary.section(PROBE_SECTION)):
            notes = (probes[i].note_at(copy) for i, copy in zip(index.tolist(), copies.tolist()))
            self.writer.set_section(PROBE_SECTION, binary.content(section) + b"".join(notes))
