"""The shape of a unit's tree of DIEs, found without decoding any attribute.

Most of a C++ unit describes types, and pyelftools must decode every DIE that it passes. Stepping
over attributes by their sizes is far faster, and leaves pyelftools only the DIEs that matter.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from elftools.dwarf.compileunit import CompileUnit

from bolt_py.elf.reader import Reader

# A step is a number of bytes, or one of these.
LEB, STRING, BLOCK, BLOCK1, BLOCK2, BLOCK4 = range(-6, 0)
_LENGTH_SIZES = {BLOCK1: 1, BLOCK2: 2, BLOCK4: 4}
_FORMS_BY_STEP = {
    0: "flag_present implicit_const",
    1: "data1 ref1 flag strx1 addrx1",
    2: "data2 ref2 strx2 addrx2",
    3: "strx3 addrx3",
    4: "data4 ref4 strx4 addrx4 ref_sup4",
    8: "addr data8 ref8 ref_sig8 ref_sup8",
    16: "data16",
    LEB: "sdata udata ref_udata strx addrx loclistx rnglistx",
    STRING: "string",
    BLOCK: "block exprloc",
    BLOCK1: "block1",
    BLOCK2: "block2",
    BLOCK4: "block4",
}
_STEPS = {f"DW_FORM_{f}": step for step, forms in _FORMS_BY_STEP.items() for f in forms.split()}
_OFFSET_FORMS = "strp line_strp sec_offset ref_addr strp_sup GNU_ref_alt GNU_strp_alt"


class Shape(NamedTuple):
    """What the DIEs of one abbreviation have in common."""

    tag: str
    has_children: bool
    attributes: frozenset[str]
    steps: list[int]


@dataclass
class Outline:
    """DIEs by their offset in .debug_info, in order. The root's parent is -1."""

    shapes: dict[int, Shape] = field(default_factory=dict)
    parents: dict[int, int] = field(default_factory=dict)
    children: dict[int, list[int]] = field(default_factory=dict)


def read_outline(unit: CompileUnit, reader: Reader) -> Outline:
    """`reader` spans the unit's DIEs."""
    outline, known, parent = Outline(children={-1: []}), dict[int, Shape](), -1
    while reader.offset < reader.end:
        offset = reader.offset
        code = reader.uleb("an abbreviation code")
        if not code:
            parent = outline.parents.get(parent, -1)
            continue
        if code not in known:
            known[code] = _read_shape(unit, code, reader)
        shape = outline.shapes[offset] = known[code]
        outline.parents[offset] = parent
        outline.children[parent].append(offset)
        if shape.has_children:
            outline.children[offset] = []
            parent = offset
        for step in shape.steps:
            if step >= 0:
                reader.offset += step
            elif step == LEB:
                reader.uleb("a number")
            elif step == STRING:
                reader.string("a string")
            elif step == BLOCK:
                reader.skip(reader.uleb("a block's size"), "a block")
            else:
                reader.skip(reader.integer(_LENGTH_SIZES[step], "a block's size"), "a block")
    if reader.offset > reader.end or parent != -1:
        raise reader.error("the unit ends inside a DIE")
    return outline


def _read_shape(unit: CompileUnit, code: int, reader: Reader) -> Shape:
    try:
        declaration = unit.get_abbrev_table().get_abbrev(code)
    except KeyError:
        raise reader.error(f"unknown abbreviation {code}") from None
    sizes = _STEPS | {f"DW_FORM_{form}": unit.dwarf_format() // 8 for form in _OFFSET_FORMS.split()}
    if unit["version"] == 2:
        sizes["DW_FORM_ref_addr"] = 8
    steps: list[int] = []
    for specification in declaration["attr_spec"]:
        step = sizes.get(specification.form)
        if step is None:
            raise reader.error(f"unsupported form {specification.form}")
        if step >= 0 and steps and steps[-1] >= 0:
            steps[-1] += step
        else:
            steps.append(step)
    names = frozenset(specification.name for specification in declaration["attr_spec"])
    return Shape(declaration["tag"], declaration.has_children(), names, steps)
