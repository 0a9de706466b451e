"""Where indirect jumps lead, and which stored addresses may be changed to lead to a copy.

Tables are recognized by their content: a run of entries, starting at an address that the
function itself uses, that all name instructions of the function. They are edited in place, so
one that is taken to be too short is safe: the entries left out still lead to the old body.
Which jump uses which table is a guess that affects only the edges of the graph.
"""

import re

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.engine import REGISTERS, disassemble
from bolt_py.arrays import between, find
from bolt_py.elf import constants as c
from bolt_py.lift.function import Function, IndirectJump, Slot, Table
from bolt_py.lift.program import Program

LOOK_BACK = 16  # Instructions.
MAX_ENTRIES = 1 << 20
MIN_ENTRIES = 3  # Fewer may be numbers that look like a table by chance.
Line = tuple[str, str, str]  # Mnemonic, first operand, other operands.


def resolve_jumps(
    program: Program, function: Function, sites: list[int]
) -> tuple[set[int], set[int]]:
    """Fill in the function's jumps and tables.

    Returns every inner address that is stored, and the labels that the function itself can obtain.
    """
    bases = _loaded_addresses(program, function)
    relative = {
        base: table
        for base in sorted({base for base, _ in bases})
        if (table := _relative_table(program, function, base))
    }
    runs, places = _absolute_tables(program, function, [base for base, _ in bases])
    stored = list(places.values())
    taken = {
        address
        for part in function.parts
        for address in between(program.taken_addresses, part.start, part.end)
        if address in function.positions and address != function.start
    }
    labels = sorted(taken | {slot.target for slot in stored})
    unclaimed, undecided = dict(relative), []
    for index in sites:
        lines = _lines_before(program, function, index)
        jump = function.jumps[function.addresses[index]] = IndirectJump()
        summands = _summands(lines)
        if summands is None:
            mentioned = re.findall(r"\*8 \+ (0x[0-9a-f]+)\]", lines[-1][1])
            run = runs.get(int(mentioned[0], 16), []) if mentioned else []
            cases = {slot.target for slot in run}.intersection(labels)
            jump.targets = sorted(cases) if cases else labels
            if lines[-1][1] in REGISTERS and not labels:
                undecided.append(jump)
            continue
        chosen = _choose_tables(function, index, bases, summands, relative)
        if len(chosen) == 1:
            table = relative[chosen[0]]
            table.proven = max(table.proven, min(_bound(lines), len(table.slots)))
        jump.targets = _targets(function, [relative[base] for base in chosen])
        jump.unresolved = not chosen
        for base in chosen:
            unclaimed.pop(base, None)
        if not chosen:
            jump.targets = labels
            undecided.append(jump)
    for jump in undecided:  # The table's address was spilled, or added far from the jump.
        jump.targets = sorted({*jump.targets, *_targets(function, list(unclaimed.values()))})
    # What no jump can be using may be an array of numbers.
    function.tables = [
        table
        for base, table in relative.items()
        if base not in unclaimed or (undecided and len(table.slots) >= MIN_ENTRIES)
    ]
    function.table_targets = _targets(function, list(relative.values()))
    # A label that is stored alone, or in a variable, may be the base of `&&label - &&base` offsets.
    fixed = taken | {slot.target for at, slot in places.items() if _is_variable(program, at)}
    is_table = len({slot.target for slot in stored}) > 1
    if is_table and not any(jump.unresolved for jump in function.jumps.values()):
        movable = [slot for slot in stored if slot.target not in fixed]
        function.tables.append(Table(_complete(program, movable), len(movable)))
    tables = [*runs.values(), *(table.slots for table in relative.values())]
    own = taken | {slot.target for slots in tables for slot in slots}
    return {*labels, *function.table_targets}, own


def _is_variable(program: Program, place: int) -> bool:
    """Whether the word can be written, or is read without an index."""
    binary, relro = program.binary, program.binary.segment(c.PT_GNU_RELRO)
    if between(program.loaded, place, place + 1):
        return True
    if relro and 0 <= place - relro.address < relro.memory_size:
        return False
    return any(s.flags & c.PF_W and 0 <= place - s.address < s.memory_size for s in binary.loads)


def _targets(function: Function, tables: list[Table]) -> list[int]:
    return sorted({s.target for t in tables for s in t.slots if s.target in function.positions})


def _complete(program: Program, slots: list[Slot]) -> list[Slot]:
    """Labels are compared, so one changes only if every word that equals it changes."""
    words = program.pointers.words
    targets = np.array([slot.target for slot in slots], np.int64)
    everywhere = np.searchsorted(words.target, targets + 1) - np.searchsorted(words.target, targets)
    _, inverse, listed = np.unique(targets, return_inverse=True, return_counts=True)
    keep = (listed[inverse] == everywhere) & (find(program.survey.guesses, targets) < 0)
    return [slot for slot, kept in zip(slots, keep.tolist()) if kept]


def _loaded_addresses(program: Program, function: Function) -> list[tuple[int, int]]:
    """Addresses outside the function that it uses, each with the instruction's index or -1."""
    leas = (row for row in function.operands if function.opcodes[row] == x86.LEA)
    found = [(function.targets[row], row) for row in leas]
    absolute = program.survey.absolute
    for part in function.parts:
        low, high = np.searchsorted(absolute.end, (part.start, part.end), side="right")
        found += [(target, -1) for target in absolute.target[low:high].tolist()]
    return [(address, row) for address, row in found if not function.contains(address)]


def _limit(program: Program, base: int) -> int:
    """A table ends where the next object that anything refers to starts."""
    places = program.known_places
    index = int(np.searchsorted(places, base, side="right"))
    return int(places[index]) if index < len(places) else base + 8 * MAX_ENTRIES


def _relative_table(program: Program, function: Function, base: int) -> Table | None:
    binary, slots = program.binary, []
    ends = [part.end for part in function.parts]
    for place in range(base, min(_limit(program, base), base + 4 * MAX_ENTRIES) - 3, 4):
        offset = binary.offset_of(place, 4)
        if offset is None or program.regions.at(place):
            break
        target = base + int.from_bytes(binary.data[offset : offset + 4], "little", signed=True)
        if target not in function.positions and target not in ends:
            region = program.regions.at(target)  # A case may lie in a cold part of its own.
            if region is None or function.contains(target) or target != region.start:
                break
        slots.append(Slot(offset, base, target))
    if len(slots) == 1 and _is_wide(program, slots[0]):
        return None
    return Table(slots, 0) if any(slot.target in function.positions for slot in slots) else None


def _is_wide(program: Program, slot: Slot) -> bool:
    """GCC's large code model has 64-bit entries, of which the first half looks like a table."""
    entry = program.binary.data[slot.offset : slot.offset + 8]
    return slot.base + int.from_bytes(entry, "little", signed=True) == slot.target


def _absolute_tables(
    program: Program, function: Function, bases: list[int]
) -> tuple[dict[int, list[Slot]], dict[int, Slot]]:
    """The tables by address, and likewise all words that are known to hold an inner address."""
    words: dict[int, Slot] = {}
    stored: dict[int, Slot] = {}
    for part in function.parts:
        found = program.pointers.words.between(part.start, part.end + 1)
        columns = (found.place, found.target, found.offset, found.proven)
        for place, target, offset, proven in zip(*(column.tolist() for column in columns)):
            if offset >= 0 and (target in function.positions or target == part.end):
                words[place] = Slot(offset, 0, target)
                if proven:
                    stored[place] = words[place]

    def is_label(slot: Slot) -> bool:
        return slot.target in function.positions and slot.target != function.start

    runs = {}
    for base in set(bases) & words.keys():
        places = []
        for place in range(base, _limit(program, base), 8):
            if place in words:
                places.append(place)
            elif place - 8 not in words or place + 8 not in words:  # One case may lie elsewhere.
                break
        runs[base] = [words[place] for place in places]
        if len(places) > 1:  # One word alone may be a number, or a short string.
            stored.update((place, words[place]) for place in places)
    return runs, {place: slot for place, slot in sorted(stored.items()) if is_label(slot)}


def _lines_before(program: Program, function: Function, index: int) -> list[Line]:
    """The instructions that run on into this one, and itself."""
    first, sizes = index, function.sizes
    while (
        first > max(0, index - LOOK_BACK)
        and function.kinds[first - 1] not in (x86.JMP, x86.INDIRECT_JMP, x86.RET)
        and function.addresses[first - 1] + sizes[first - 1] == function.addresses[first]
    ):
        first -= 1
    start = function.addresses[first]
    code = program.binary.read(start, function.addresses[index] + sizes[index] - start)
    lines = []
    for _, _, mnemonic, operands in disassemble(code, start):
        head, _, rest = operands.partition(", ")
        lines.append((mnemonic, head, rest))
    return lines


def _registers(operands: str) -> list[int]:
    return [REGISTERS[word] for word in re.findall(r"\b\w+", operands) if word in REGISTERS]


def _summands(lines: list[Line]) -> list[int] | None:
    """The registers from which the target was computed, or None if it is a stored pointer."""
    register = REGISTERS.get(lines[-1][1])
    for mnemonic, head, rest in reversed(lines[:-1]):
        if register is None or mnemonic == "call":
            break
        if REGISTERS.get(head) != register or mnemonic in ("cmp", "test", "push"):
            continue
        if mnemonic in ("mov", "pop", "movabs", "movq") or mnemonic.startswith("cmov"):
            register = REGISTERS.get(rest)
        elif mnemonic == "lea":
            return None if "rip" in rest else _registers(rest)
        else:
            return [register, *_registers(rest)]
    return None


def _choose_tables(
    function: Function,
    jump: int,
    bases: list[tuple[int, int]],
    registers: list[int],
    tables: dict[int, Table],
) -> list[int]:
    """The table whose address was put in one of `registers` just before, else all that were."""
    found = []
    for base, row in bases:
        if base in tables and row >= 0 and function.registers[row] in registers:
            found.append((row, base))
    for row, base in reversed(found):
        between_kinds = function.kinds[row:jump]
        if 0 < jump - row <= LOOK_BACK and max(between_kinds) < x86.JMP:
            return [base]
    return sorted({base for _, base in found})


def _bound(lines: list[Line]) -> int:
    """The number of entries that a check of the index allows, or 0 if none is seen."""
    index, guard = None, ""
    for mnemonic, head, rest in reversed(lines):
        if index is None:
            if scaled := re.search(r"(\w+)\*4\b", rest):
                index = REGISTERS.get(scaled[1], scaled[1])
        elif mnemonic in ("ja", "jae"):
            guard = mnemonic
        elif REGISTERS.get(head, head) != index:
            guard = guard if mnemonic.startswith(("mov", "lea")) else ""
        elif re.fullmatch(r"0x[0-9a-f]+|\d+", rest) and mnemonic in ("cmp", "and"):
            if guard or mnemonic == "and":
                return int(rest, 0) + (guard != "jae" or mnemonic == "and")
        elif mnemonic in ("mov", "movzx", "movsxd"):
            index = REGISTERS.get(rest, rest)
        elif mnemonic not in ("cmp", "test"):
            break
    return 0
