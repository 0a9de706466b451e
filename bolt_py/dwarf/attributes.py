"""Copying a DIE's attributes from an old unit to a new one."""

from collections.abc import Container

from elftools.dwarf.die import DIE, AttributeValue

from bolt_py.dwarf.expressions import ExpressionMover
from bolt_py.dwarf.sections import INFO
from bolt_py.dwarf.translation import Translation
from bolt_py.dwarf.unit import Unit
from bolt_py.dwarf.writer import Attribute, Node, UnitWriter
from bolt_py.elf.pointers import sleb, uleb


def attribute_names(names: str) -> frozenset[str]:
    return frozenset(f"DW_AT_{name}" for name in names.split())


# Code addresses, which the caller supplies anew, and what describes the old unit's encoding.
NEVER_COPIED = attribute_names(
    "low_pc high_pc ranges entry_pc call_return_pc call_pc start_scope sibling stmt_list "
    "object_pointer GNU_locviews GNU_entry_view GNU_pubnames loclists_base rnglists_base"
)
LOCATIONS = attribute_names(
    "location frame_base static_link return_addr call_value call_target call_data_value "
    "call_data_location call_target_clobbered GNU_call_site_value GNU_call_site_target "
    "GNU_call_site_data_value GNU_call_site_target_clobbered"
)
CALL_SITES = ("DW_TAG_call_site", "DW_TAG_GNU_call_site")
UNIT_REFERENCES = frozenset(f"DW_FORM_ref{size}" for size in (1, 2, 4, 8, "_udata"))


class AttributeCopier:
    """Strings and addresses keep their forms: the new unit shares the old one's tables."""

    def __init__(self, unit: Unit, writer: UnitWriter) -> None:
        self._unit = unit
        self._writer = writer
        self._expressions = ExpressionMover(unit, self._copy_base_type)
        self._base_types: dict[int, int] = {}

    def copy(
        self,
        die: DIE,
        code: Translation | None = None,
        entry_values: bool = False,
        only: Container[str] | None = None,
    ) -> list[Attribute]:
        """`code` translates location lists; `entry_values` permits DW_OP_entry_value."""
        values = list(die.attributes.values())
        ends = [value.offset for value in values[1:]] + [die.offset + die.size]
        copies = []
        for value, end in zip(values, ends):
            if value.name in NEVER_COPIED or (only is not None and value.name not in only):
                continue
            if value.form == "DW_FORM_exprloc" or value.name in LOCATIONS:
                if location := self._copy_location(die, value, code, entry_values):
                    copies.append(location)
            elif value.form in UNIT_REFERENCES or value.form == "DW_FORM_ref_addr":
                copies.append(self._copy_reference(die, value))
            elif value.form == "DW_FORM_implicit_const":
                form, encode = ("sdata", sleb) if value.value < 0 else ("udata", uleb)
                copies.append(Attribute(value.name, f"DW_FORM_{form}", encode(value.value)))
            elif value.form not in ("DW_FORM_loclistx", "DW_FORM_rnglistx"):
                data = self._unit.sections[INFO][value.offset : end]
                copies.append(Attribute(value.name, value.form, data))
        return copies

    def _copy_reference(self, die: DIE, value: AttributeValue) -> Attribute:
        target = value.raw_value + (self._unit.offset if value.form in UNIT_REFERENCES else 0)
        # A debugger believes a call site only if the callee's DIE begins where the callee does.
        callee = target if die.tag in CALL_SITES else None
        data = target.to_bytes(4, "little")
        return Attribute(value.name, "DW_FORM_ref_addr", data, old_die=callee)

    def _copy_location(
        self, die: DIE, value: AttributeValue, code: Translation | None, entry_values: bool
    ) -> Attribute | None:
        if isinstance(value.value, list):
            moved = self._expressions.move(bytes(value.value), entry_values)
            if moved is None:
                return None
            return Attribute(value.name, "DW_FORM_exprloc", uleb(len(moved)) + moved)
        if code is None:
            return None
        entries = []
        for start, end, expression in self._unit.locations(die, value):
            ranges = code.ranges([(start, end)])
            if start == end == code.entry and code.has_entry:
                ranges = [(code.fragments[0][0],) * 2]  # GCC's way to say "on entry only".
            if ranges and (moved := self._expressions.move(expression, entry_values)):
                entries += [(low, high, moved) for low, high in ranges]
        return self._writer.location_list(value.name, entries) if entries else None

    def _copy_base_type(self, offset: int) -> int:
        """Written at once, ahead of all functions, so its offset is short enough for operands."""
        if offset not in self._base_types:
            attributes = self.copy(self._unit.die(self._unit.offset + offset))
            self._base_types[offset] = self._writer.write(Node("DW_TAG_base_type", attributes))
        return self._base_types[offset]
