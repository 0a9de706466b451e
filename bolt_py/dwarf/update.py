"""Debug information for moved code. See docs/debugging.md.

The old units stay true for the old addresses. Each that holds a moved function gets a companion
at the end of the sections, with the lines, scopes and variables of the copies.
"""

from collections.abc import Iterator

from bolt_py.arrays import Ints, between
from bolt_py.dwarf.attributes import AttributeCopier
from bolt_py.dwarf.contribution import Contribution, apply_contributions
from bolt_py.dwarf.entry_jumps import JumpGuard
from bolt_py.dwarf.frames import extend_frames
from bolt_py.dwarf.inventory import is_live, map_units
from bolt_py.dwarf.lines import LineTable, Row, Sequence
from bolt_py.dwarf.scopes import UnitTree
from bolt_py.dwarf.sections import ARANGES, FRAME, INFO, LINE, DebugSections
from bolt_py.dwarf.translation import MovedCode, Run, Translation
from bolt_py.dwarf.unit import Unit
from bolt_py.dwarf.writer import Node, UnitWriter, address_attribute, offset_attribute
from bolt_py.elf.address_map import AddressMap
from bolt_py.elf.binary import Binary
from bolt_py.errors import BadInputError, UnsupportedError
from bolt_py.workers import Workers

INDEXES = (".gdb_index", ".debug_names")  # A debugger that finds one reads no unit outside it.


def update_debug_sections(
    binary: Binary,
    address_map: AddressMap,
    fragments: Ints,
    workers: Workers,
    debug_file: Binary | None = None,
) -> tuple[dict[str, bytes], list[str]]:
    """The new content of each section that changes or is new, and warnings.

    `fragments` has rows of new start, new end and the function's old entry address. The first row
    of a function, and of each inlined call of it, begins with the copy of its entry, if it has one.
    """
    sections = DebugSections(binary, debug_file)
    changed, warnings = _add_units(sections, MovedCode(binary, address_map, fragments), workers)
    problems: list[str] = []
    try:
        if sections[FRAME]:
            content, problems = extend_frames(sections, address_map)
            changed.update([sections.stored_as(FRAME, content)])
    except BadInputError as error:
        problems = [str(error)]
    lost = f"{sections.holder.path}: some moved code has no call frame information"
    return changed, warnings + [f"{lost}: {problem}" for problem in problems[:1]]


def _add_units(
    sections: DebugSections, moved: MovedCode, workers: Workers
) -> tuple[dict[str, bytes], list[str]]:
    lost = f"{sections.holder.path}: moved code has no debug information"

    def describe(unit: Unit, entries: Ints) -> Contribution:
        return _describe_copies(unit, entries, moved)

    try:
        if not sections[INFO]:
            return {}, [f"{lost}: the input has none"]
        added, problems = map_units("debug information", sections, moved.entries, describe, workers)
        contents = apply_contributions(sections, added)
    except (BadInputError, UnsupportedError) as error:
        return {}, [f"{lost}: {error}"]
    changed = dict(sections.stored_as(name, content) for name, content in contents.items())
    if changed:
        changed |= {name: b"" for name in INDEXES if sections.holder.section(name)}
    return changed, [f"{lost} for {line}" for line in problems.describe()]


def _describe_copies(unit: Unit, entries: Ints, moved: MovedCode) -> Contribution:
    if unit.header.dwarf_format() != 32:
        raise UnsupportedError("64-bit DWARF is not supported; build without -gdwarf64")
    output, table = Contribution(), LineTable(unit)
    writer = UnitWriter(output, unit.version, moved.start)
    copier, guard = AttributeCopier(unit, writer), JumpGuard(unit, writer, moved.entry_jumps)
    functions = {entry: moved.translations(entry) for entry in entries.tolist()}
    copies = [code for translations in functions.values() for code in translations]
    ranges = sorted(fragment for code in copies for fragment in code.fragments)

    sequences = [each for code in copies for each in _translate_lines(table, code)]
    lines = output.append(LINE, table.encode(sorted(sequences, key=lambda each: each.end)))
    guard.guard_lines(table)
    root = [
        *copier.copy(unit.root),
        offset_attribute("DW_AT_stmt_list", LINE, lines),
        address_attribute("DW_AT_low_pc", moved.start),
        writer.range_list(ranges),
    ]
    writer.begin(Node("DW_TAG_compile_unit", root))

    tree = UnitTree(unit, writer, copier)
    tree.add_file_scope()
    for die in unit.functions():
        for start, end in unit.ranges(die):
            for entry in between(entries, start, end) if is_live(unit.sections, start) else ():
                if entry in functions:  # Folded functions share an entry; the first one has it.
                    for code in functions.pop(entry):
                        tree.add_function(die, code)
                    guard.guard_scopes(die)
    for node in tree.nodes:
        writer.write(node)
    writer.finish()
    if unit.sections[ARANGES]:
        writer.index_addresses(ranges)
    return output


def _translate_lines(table: LineTable, code: Translation) -> Iterator[Sequence]:
    for start, end in code.fragments:
        rows: list[Row] = []
        for run in code.runs:
            if start <= run.new_start < end:
                rows += _rows_of_run(table, run, rows[-1] if rows else None)
        if rows:
            yield Sequence(rows, end)


def _rows_of_run(table: LineTable, run: Run, previous: Row | None) -> list[Row]:
    def continued(row: Row) -> Row:
        """The middle of a statement is no place for a breakpoint."""
        return Row(run.new_start, row.file, row.line, row.column, row.discriminator)

    old = [] if run.is_added else table.rows_in(run.old_start, run.old_end)
    rows = [row._replace(address=run.new_address(row.address)) for row in old]
    if not old or old[0].address != run.old_start:
        first = continued(table.row_at(run.old_start) or Row(0, line=0))
        if previous and continued(previous) == first and first.line:
            return rows
        rows.insert(0, first)
    if not rows[0].line and (named := table.named_row_before(run.old_start)):
        rows.insert(0, continued(named))  # For line 0, gdb shows the line that came before.
    return rows
