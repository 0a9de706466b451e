"""The DIEs of a new unit: copies of moved functions, and of the names that they can see.

A copy repeats its original's attributes and does not refer to it. Debuggers inherit whatever a
DIE lacks from its origin, and that would bring back the old addresses. Types and the abstract
instances of inline functions have no addresses, so those are referred to in the old unit.
"""

from collections.abc import Iterator

from elftools.dwarf.die import DIE

from bolt_py.dwarf.attributes import CALL_SITES, AttributeCopier, attribute_names
from bolt_py.dwarf.translation import Translation
from bolt_py.dwarf.unit import Range, Unit, has_code
from bolt_py.dwarf.writer import Attribute, Node, UnitWriter, address_attribute


def _tags(names: str) -> frozenset[str]:
    return frozenset(f"DW_TAG_{name}" for name in names.split())


BLOCKS = _tags("lexical_block inlined_subroutine try_block catch_block")
CONTENTS = _tags(
    "variable constant formal_parameter unspecified_parameters GNU_formal_parameter_pack "
    "template_type_param template_value_param GNU_template_parameter_pack "
    "GNU_template_template_param imported_module imported_declaration"
)
NAMESPACES = _tags("namespace module")
CLASSES = _tags("structure_type class_type union_type enumeration_type")
IMPORTS = _tags("imported_module imported_unit")
TAIL_CALL = attribute_names("call_tail_call GNU_tail_call")
NAMING = attribute_names("name export_symbols")
DECLARATION = Attribute("DW_AT_declaration", "DW_FORM_flag_present", b"")


class UnitTree:
    """Collects the children of the new root, under copies of their namespaces and classes."""

    def __init__(self, unit: Unit, writer: UnitWriter, copier: AttributeCopier) -> None:
        self.nodes: list[Node] = []
        self._unit = unit
        self._writer = writer
        self._copier = copier
        self._containers: dict[int, Node] = {}

    def add_function(self, die: DIE, code: Translation) -> None:
        node = _FunctionCopier(self._unit, self._writer, self._copier, die, code).copy()
        self._siblings(die.offset).append(node)

    def add_file_scope(self) -> None:
        """Without its own static variables, a unit would show another file's of the same name."""
        unit, pending = self._unit, [self._unit.root.offset]
        while pending:
            for offset in unit.outline.children.get(pending.pop(), ()):
                shape = unit.outline.shapes[offset]
                if shape.tag in NAMESPACES:
                    pending.append(offset)
                elif shape.tag in IMPORTS or self._is_static_variable(offset):
                    node = Node(shape.tag, self._copier.copy(unit.die(offset)))
                    self._siblings(offset).append(node)

    def _is_static_variable(self, offset: int) -> bool:
        shape = self._unit.outline.shapes[offset]
        if shape.tag != "DW_TAG_variable" or "DW_AT_declaration" in shape.attributes:
            return False
        die, inherited = self._unit.die(offset), self._unit.inherited
        return bool(inherited(die, "DW_AT_name")) and not inherited(die, "DW_AT_external")

    def _siblings(self, offset: int) -> list[Node]:
        parent = self._unit.outline.parents[offset]
        tag = self._unit.outline.shapes[parent].tag
        if tag not in NAMESPACES and tag not in CLASSES:
            return self.nodes
        if parent not in self._containers:
            attributes = self._copier.copy(self._unit.die(parent), only=NAMING)
            self._containers[parent] = Node(tag, attributes + [DECLARATION] * (tag in CLASSES))
            self._siblings(parent).append(self._containers[parent])
        return self._containers[parent].children


class _FunctionCopier:
    def __init__(
        self, unit: Unit, writer: UnitWriter, copier: AttributeCopier, die: DIE, code: Translation
    ) -> None:
        self._unit = unit
        self._writer = writer
        self._copier = copier
        self._function = die
        self._code = code
        self._tail_calls = [d for d in unit.descendants(die) if TAIL_CALL & d.attributes.keys()]

    def copy(self) -> Node:
        node = self._node(self._function, self._writer.code_attributes(self._code.fragments))
        if self._code.has_entry and not self._code.is_inlined:
            node.replaces = self._function.offset
        # A debugger infers the frames that tail calls removed, and needs to know all candidates.
        for die in self._tail_calls:
            name, address, copies = self._call_places(die)
            if address is not None and not copies:
                node.children.append(self._call_site(die, name, address))
        return node

    def _attributes(self, die: DIE) -> list[Attribute]:
        """A value on entry is taken from the caller, unless the function may have re-entered
        itself by tail calls. With two addresses for one function, a debugger cannot tell.
        """
        return self._copier.copy(die, self._code, entry_values=not self._tail_calls)

    def _node(self, die: DIE, addresses: list[Attribute]) -> Node:
        children = [node for child in self._unit.children(die) for node in self._copies(child)]
        return Node(die.tag or 0, self._attributes(die) + addresses, children)

    def _copies(self, die: DIE) -> Iterator[Node]:
        if die.tag in CONTENTS or (die.tag in BLOCKS and not has_code(die)):
            yield self._node(die, [])
        elif die.tag in BLOCKS:
            if ranges := self._block_ranges(die):
                yield self._node(die, self._writer.code_attributes(ranges))
            elif die.tag == "DW_TAG_lexical_block":
                # Were it left out, gdb would add its abstract variables to the enclosing block.
                yield Node(die.tag, [*self._attributes(die), self._writer.range_list([])])
        elif die.tag in CALL_SITES:
            name, _, copies = self._call_places(die)
            yield from (self._call_site(die, name, address) for address in copies)
        elif die.tag == "DW_TAG_label":
            address = self._unit.value(die, "DW_AT_low_pc")
            if address is not None and (copies := self._code.copies(address)):
                yield self._node(die, [address_attribute("DW_AT_low_pc", copies[0])])

    def _block_ranges(self, die: DIE) -> list[Range]:
        """The range with the block's entry comes first, since breakpoints go to its start."""
        old = self._unit.ranges(die)
        ranges = self._code.ranges(old)
        if ranges and (entries := self._code.copies(old[0][0])):
            ranges.sort(key=lambda bounds: not bounds[0] <= entries[0] < bounds[1])
        return ranges

    def _call_places(self, die: DIE) -> tuple[str, int | None, list[int]]:
        """The attribute that locates a call site, its old value, and its value in each copy."""
        for name in ("DW_AT_call_return_pc", "DW_AT_low_pc"):
            if (address := self._unit.value(die, name)) is not None:
                return name, address, self._code.copies_of_end(address)
        address = self._unit.value(die, "DW_AT_call_pc")
        return "DW_AT_call_pc", address, [] if address is None else self._code.copies(address)

    def _call_site(self, die: DIE, name: str, address: int) -> Node:
        node = Node(die.tag or 0, [address_attribute(name, address), *self._attributes(die)])
        for parameter in self._unit.children(die):
            if "DW_AT_location" in parameter.attributes:
                node.children.append(Node(parameter.tag or 0, self._attributes(parameter)))
        return node
