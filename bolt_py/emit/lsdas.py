"""The LSDAs of the new code."""

from bolt_py.elf.lsda import TypeTable, build_lsda
from bolt_py.elf.segment_builder import SegmentBuilder
from bolt_py.emit.linker import Placement
from bolt_py.lift.program import Program


def add_lsdas(program: Program, placement: Placement, segment: SegmentBuilder) -> dict[int, int]:
    """Returns the address of each frame's LSDA, by the frame's."""
    address, table, lsdas = segment.next_address(4), bytearray(), {}
    columns = (placement.addresses, placement.hot_addresses, placement.cold_addresses)
    for fragment, own, hot, cold in zip(placement.fragments, *(c.tolist() for c in columns)):
        for frame in fragment.frames:
            if frame.sites is not None:
                start, sites = own + frame.offset, []
                for site in frame.sites:
                    pad = site.landing_pad
                    place = hot + pad - 1 if pad > 0 else cold - pad - 1
                    sites.append(site._replace(landing_pad=pad and place - start))
                lsdas[start] = address + len(table)
                table += build_lsda(lsdas[start], sites, frame.types or TypeTable())
    if table:
        segment.add(".bolt.gcc_except_table", table, 4)
    return lsdas
