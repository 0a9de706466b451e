"""The LSDAs of the new code."""

from bolt_py.elf.lsda import TypeTable, build_lsda
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.emit.linker import Placement
from bolt_py.lift.program import Program


def add_lsdas(program: Program, placement: Placement, segment: SegmentBuilder) -> dict[int, int]:
    """Returns the address of each frame's LSDA. Pads count from below all code, old and new."""
    address, base = segment.next_address(4), max(0, program.binary.code_areas[0].address - 1)
    table, lsdas = bytearray(), {}
    for start, frame in placement.frames.items():
        if frame.sites is not None:
            sites = [
                site._replace(landing_pad=placement.copies.of(site.landing_pad))
                if site.landing_pad
                else site
                for site in frame.sites
            ]
            lsdas[start] = address + len(table)
            table += build_lsda(lsdas[start], sites, base, frame.types or TypeTable())
    if table:
        segment.add(".bolt.gcc_except_table", table, 4)
    return lsdas
