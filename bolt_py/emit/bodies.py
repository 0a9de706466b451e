"""Writing a planned body as fragments. Every choice has been made by a pass."""

from bolt_py.arch.x86 import snippets
from bolt_py.arch.x86.decode import ENDBR64
from bolt_py.arch.x86.operands import RIP, Memory, Register
from bolt_py.elf import address_map as maps
from bolt_py.elf.binary import Binary
from bolt_py.emit.assembler import Assembler
from bolt_py.emit.fragment import Fragment
from bolt_py.ir.body import (
    Body,
    CallGuard,
    CaseTest,
    Copy,
    Dispatch,
    Edge,
    Enter,
    GotCall,
    Node,
    Step,
)
from bolt_py.ir.fixups import Fixup, FixupKind, Space

ABS32, REL32 = FixupKind.ABS32, FixupKind.REL32


def write_body(
    binary: Binary, body: Body, has_low_addresses: bool
) -> tuple[list[Fragment], list[int]]:
    """The fragments, and each hot node's offset in the first."""
    return _Writer(binary, body, has_low_addresses).write()


class _Writer:
    def __init__(self, binary: Binary, body: Body, has_low_addresses: bool) -> None:
        self._binary, self._body, self._has_low_addresses = binary, body, has_low_addresses
        self._out = out = Assembler(binary, body.function)
        self._labels = {node: node.label or out.new_label() for node in body.nodes}
        self._sources = [(each.function, context) for context, each in enumerate(body.instances)]
        self._clones: dict[int, int] = {}  # The offset of each table's clone.

    def write(self) -> tuple[list[Fragment], list[int]]:
        body, out, rows, offset = self._body, self._out, list[int](), 0
        for clone in body.clones:
            table, size = clone.table, clone.table.entry_size
            self._clones[table.address] = offset
            for target in table.targets[: clone.length]:
                rows += (size, table.address * (size == 4), target)
            offset += size * clone.length
        for node in body.hot:
            self._write_node(node)
        out.begin_cold()
        for node in body.cold:
            self._write_node(node)
        out.land_through_stubs([pad for pad, node in body.landings.items() if node is None])
        fragments = out.finish(body.function.start, body.is_often_unwound)
        first = fragments[0]
        first.alignment = max(first.alignment, body.alignment)
        first.entry += len(ENDBR64) * first.code.startswith(ENDBR64)
        first.clones.extend(rows)
        first.inlined.extend([n for each in body.instances[1:] for n in (each.caller, each.site)])
        return fragments, [out.offset_of(self._labels[node]) for node in body.hot]

    def _write_node(self, node: Node) -> None:
        out, block = self._out, node.function.blocks[node.number]
        out.source = self._sources[node.context]
        if node.alignment:
            out.align(*node.alignment, node.resumes or node.address)
        if node.resumes:
            out.insert(maps.RESUME, snippets.one_byte_nop(), node.resumes)
        out.label(self._labels[node])
        for step in node.steps:
            if type(step) is Copy:
                out.copy(step.start, step.end)
            else:
                self._write_step(node, step)
        if node.taken:
            kind = maps.CASE if node.steps and type(node.steps[-1]) is CaseTest else maps.BRANCH
            out.branch(node.condition, self._target(node.taken), block.last, kind)
        if node.needs_jump and (edge := node.onward):
            owner, origin = node.jump_origin
            out.source = self._sources[owner.context]
            out.jump(self._target(edge), origin)

    def _target(self, edge: Edge) -> int:
        return self._labels[edge.node] if edge.node else edge.address

    def _write_step(self, node: Node, step: Step) -> None:
        out = self._out
        if isinstance(step, GotCall):
            slot = Fixup(Space.OLD, step.slot)
            out.insert(maps.GOT_CALL, snippets.through_slot(step.is_tail), step.site, [slot])
        elif isinstance(step, Enter):
            is_low = self._has_low_addresses
            push = snippets.push_immediate() if is_low else snippets.push_address(step.register)
            resume = Fixup(Space.LABEL, self._labels[step.resume], ABS32 if is_low else REL32)
            out.insert(maps.ENTER, push, step.site, [resume])
        elif isinstance(step, CaseTest):
            self._write_case_test(node, step)
        elif isinstance(step, CallGuard):
            self._write_call_guard(node, step)
        elif isinstance(step, Dispatch):
            self._write_dispatch(node, step)
        else:
            out.insert(maps.RETURN, snippets.drop_word(), step[0])

    def _write_case_test(self, node: Node, test: CaseTest) -> None:
        operand, _ = _operand_of(node, test.site)
        register, held = test.borrowed or (None, 0)
        fixups = [test.label, Fixup(Space.OLD, held)] if test.borrowed else [test.label]
        self._out.insert(maps.CASE, snippets.compare_target(operand, register), test.site, fixups)

    def _write_call_guard(self, node: Node, guard: CallGuard) -> None:
        operand, fixups = _operand_of(node, guard.site)
        is_low = self._has_low_addresses
        callee = Fixup(Space.POINTER, guard.callee, ABS32 if is_low else REL32)
        fixups = [*fixups, callee] if is_low else [callee, *fixups]
        self._guard(snippets.compare_callee(operand, is_low), fixups, snippets.NOT_EQUAL, guard)

    def _write_dispatch(self, node: Node, dispatch: Dispatch) -> None:
        memory = dispatch.memory
        table = dispatch.clone.table
        row = node.function.positions[dispatch.site]
        if dispatch.checks_base:
            target = node.function.operation(row).operands[0]
            free = (
                target.number
                if isinstance(target, Register) and target.number not in memory[:2]
                else None
            )
            fixups = [Fixup(Space.OLD, table.address)]
            self._guard(snippets.compare_base(memory, free), fixups, snippets.NOT_EQUAL, dispatch)
        self._guard(
            snippets.compare_index(memory, dispatch.clone.length), [], snippets.NOT_BELOW, dispatch
        )
        load = snippets.displaced(self._binary.read(dispatch.site, node.function.sizes[row]))
        distance = self._clones[table.address] + memory.offset - table.address
        self._out.insert(maps.DISPATCH, load, dispatch.site, [Fixup(Space.CLONES, distance, ABS32)])

    def _guard(
        self,
        compare: snippets.Snippet,
        fixups: list[Fixup],
        condition: int,
        step: CallGuard | Dispatch,
    ) -> None:
        self._out.insert(maps.GUARD, compare, step.site, fixups)
        self._out.branch(condition, self._labels[step.otherwise], step.site, maps.GUARD)


def _operand_of(node: Node, site: int) -> tuple[Register | Memory, list[Fixup]]:
    """Of an indirect call or jump, with a fixup if it counts from %rip."""
    row = node.function.positions[site]
    (operand,) = node.function.operation(row).operands
    assert isinstance(operand, Register | Memory)
    from_rip = isinstance(operand, Memory) and operand.base == RIP
    return operand, [Fixup(Space.OLD, node.function.targets[row])] * from_rip
