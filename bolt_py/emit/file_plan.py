"""What becomes of the old image: where the program headers grow, and what leaves the file."""

from dataclasses import dataclass

from bolt_py.arrays import between, distinct
from bolt_py.elf import constants as c
from bolt_py.elf.extra_symbols import GrowingTables, find_growing_tables
from bolt_py.elf.file_layout import Span, file_alignment
from bolt_py.elf.header_room import HeaderPlan, Where, plan_headers
from bolt_py.elf.holes import cut_loads, find_holes, is_cut
from bolt_py.elf.interpreters import stored_bss
from bolt_py.elf.old_unwind import find_restorable
from bolt_py.elf.symbols import SYMBOL
from bolt_py.lift.program import Program
from bolt_py.safety.data_uses import find_data_uses

BYTES_PER_NAME = SYMBOL.itemsize + 4  # For each stretch of an exported function.
SECTION_BYTES = 1024  # The headers and names of the new sections, and the small ones themselves.


@dataclass(frozen=True)
class FilePlan:
    headers: HeaderPlan
    holes: list[Span]
    drops_unwind: bool  # Whether `.eh_frame` or its search table lies in a hole.
    reads_own_header: bool


def plan_file(program: Program, segment_count: int, growing: GrowingTables | None) -> FilePlan:
    """A table is dead once its copy has taken over, unless the program itself refers to it."""
    binary, uses = program.binary, find_data_uses(program)
    restorable = find_restorable(binary, program.frame)
    unwind = [area for area in binary.areas if area.address in restorable]
    unwind *= not any(map(uses.refers_to, unwind))  # The search table leads to the records.
    grown = growing.sections if growing else []
    dead = unwind + [table for table in grown if not uses.refers_to(table)]
    referenced, origin = distinct(uses.certain, uses.numbers), binary.loads[0].address
    extra = segment_count + (not binary.segment(c.PT_GNU_EH_FRAME)) + (not binary.build_id)
    splits = 0
    while True:  # A hole may split a segment, and one more header may evict one more table.
        headers = plan_headers(binary, extra + splits, referenced)
        evicted = [a for a in binary.areas if any(s <= a.offset < e for s, e in headers.evicted)]
        holes = find_holes(binary, dead + evicted, headers.end)
        holes *= headers.where is not Where.IN_NEW_SEGMENT  # Padding would fill them again.
        if (needed := len(cut_loads(binary.loads, holes)) - len(binary.loads)) <= splits:
            drops_unwind = any(is_cut(section, holes) for section in unwind)
            reads_own_header = bool(between(referenced, origin, origin + binary.header.size))
            return FilePlan(headers, holes, drops_unwind, reads_own_header)
        splits = needed


def fixed_growth(program: Program) -> int:
    """At most this much the stripped file grows, apart from new code and the tables for that."""
    binary, frame = program.binary, program.frame
    growing = find_growing_tables(binary, program.dynamic_symbols)
    alignment, growth = file_alignment(binary.loads), []
    for tables in (None, growing) if growing else (None,):  # Perhaps no export will move.
        plan = plan_file(program, 2, tables)
        copied = set(plan.headers.evicted)
        copied |= {Span(s.offset, s.offset + s.size) for s in tables.sections} if tables else set()
        saved = sum((end - start) // alignment * alignment for start, end in plan.holes)
        headers = plan.headers.size + c.PAGE_SIZE if plan.headers.where is not Where.IN_PLACE else 0
        growth.append(sum(end - start for start, end in copied) + headers - saved)
    unwind = len(frame.data) + 8 * len(frame.fdes)
    return max(0, max(growth) + unwind) + stored_bss(binary) + 2 * c.PAGE_SIZE + SECTION_BYTES
