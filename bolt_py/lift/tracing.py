"""Following a table's address, and what is loaded from it, through a function.

A value is followed from register to register and through stack slots, along every path, until it
is overwritten. It may index, be added to its partner, or be jumped to. Any other use is a leak:
the program may then hold a label, and compare it with anything. Jumps gain their targets as tables
reach them, and the values that wait at a jump then go on to those targets.
"""

from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86 import operands as regs
from bolt_py.arch.x86.operands import Memory, Operand, Operation, Register
from bolt_py.ir.function import Function, Table
from bolt_py.lift.program import Program

Holder = int | tuple[int, int]  # A register, or a stack slot's base register and offset.
SERVED = -1
LOOK_BACK = 16  # Instructions.
COPIES = ("mov", "pop", "cmov")
# In a larger function, a switch's address is followed past its dispatch only for a jump in need.
SMALL = 500
MAX_STEPS = 400  # For each instruction of the function. Past that, its tables count as leaked.


class Content(Enum):
    ADDRESS = auto()  # Of the table.
    DISTANCE = auto()
    LABEL = auto()


ADDRESS, DISTANCE, LABEL = Content


class Value(NamedTuple):
    holder: Holder
    content: Content
    table: int  # An index.
    user: int  # The instruction that it came from; SERVED once it has done its job.


def trace_tables(program: Program, function: Function) -> None:
    """Fill in each table's loads and leak, and each jump's targets."""
    if function.tables:
        _Tracer(program, function).run()


class _Tracer:
    def __init__(self, program: Program, function: Function) -> None:
        self._program, self._function = program, function
        self._pending: deque[tuple[int, Value]] = deque()
        self._later: deque[tuple[int, Value]] = deque()  # Switches' addresses that have served.
        self._seen: dict[Value, set[int]] = {}
        self._steps = MAX_STEPS * len(function.addresses)
        self._waiting: dict[int, set[Value]] = {address: set() for address in function.jumps}
        self._reached: dict[int, set[int]] = {address: set() for address in function.jumps}
        self._sums: dict[Content, set[tuple[int, int]]] = {ADDRESS: set(), DISTANCE: set()}
        self._handed_on: dict[Value, int] = {}
        self._useful: set[int] = set()

    def run(self) -> None:
        function = self._function
        for index, table in enumerate(function.tables):
            for row in table.users:
                self._start(row, index)
        self._finish_walks()
        rows = (function.positions[at] for at, jump in function.jumps.items() if not jump.targets)
        if len(function.addresses) <= SMALL or any(is_computed(function, row) for row in rows):
            self._pending = self._later
            self._finish_walks()
        for table in function.tables if self._pending else ():
            table.leak = function.start
        for index, row in self._sums[DISTANCE] - self._sums[ADDRESS]:
            self._leak(index, row)
        for value, row in self._handed_on.items():
            # Compilers load a switch's address early, and leave it behind for the default.
            is_stale = value.content is ADDRESS and value.user in self._useful
            if not is_stale or not self._is_switch(value):
                self._leak(value.table, row)

    def _finish_walks(self) -> None:
        while self._pending and self._steps > 0:
            row, value = self._pending.popleft()
            is_done = value.user in self._useful and value.content is ADDRESS
            may_wait = is_done and self._later is not self._pending and self._is_switch(value)
            if may_wait and self._function.tables[value.table].jumps:
                self._later.append((row, value))
            else:
                self._walk(row, value)

    def _is_switch(self, value: Value) -> bool:
        return self._function.tables[value.table].entry_size == 4

    def _leak(self, index: int, row: int) -> None:
        table = self._function.tables[index]
        table.leak = table.leak or self._function.addresses[row]

    def _start(self, row: int, index: int) -> None:
        operation = self._function.operation(row)
        target, *sources = operation.operands
        is_number = operation.mnemonic in ("mov", "movabs", "add") and isinstance(sources[0], int)
        if operation.mnemonic == "lea" or is_number:
            self._put(row, target, Value(0, ADDRESS, index, row))
        elif not self._load(row, operation, Value(0, ADDRESS, index, row)):
            self._leak(index, row)

    def _put(self, row: int, target: Operand, value: Value) -> None:
        """The instruction leaves the value in `target`."""
        if (holder := _holder_of(target)) is not None:
            self._pending.append((row + 1, value._replace(holder=holder)))
        else:
            self._leak(value.table, row)

    def _load(self, row: int, operation: Operation, value: Value) -> bool:
        """Whether the instruction, which has the table in its memory operand, loads an entry."""
        table, (target, *sources) = self._function.tables[value.table], operation.operands
        if operation.mnemonic == "jmp" and table.entry_size == 8:
            self._dispatch(row, value.table)
        elif operation.mnemonic in ("mov", "movsxd") and isinstance(sources[0], Memory):
            is_indexed = sources[0].indexer != regs.NO_REGISTER or table.entry_size == 8
            if sources[0].size != table.entry_size or not is_indexed:
                return False
            content = LABEL if table.entry_size == 8 else DISTANCE
            self._put(row, target, Value(0, content, value.table, row))
        else:
            return False
        table.loads[row] = table.loads.get(row, False) or value.user != SERVED
        self._useful.add(value.user)
        return True

    def _dispatch(self, row: int, index: int) -> None:
        function, address = self._function, self._function.addresses[row]
        if index not in self._reached[address]:
            self._reached[address].add(index)
            table, jump = function.tables[index], function.jumps[address]
            table.jumps.add(row)
            jump.targets = sorted({*jump.targets, *table.labels(function)})
            for value in self._waiting[address]:
                self._go_to_cases(address, value)

    def _go_to_cases(self, jump: int, value: Value) -> None:
        positions, seen = self._function.positions, self._seen.get(value, ())
        rows = map(positions.__getitem__, self._function.jumps[jump].targets)
        self._pending += [(row, value) for row in rows if row not in seen]

    def _walk(self, row: int, value: Value) -> None:
        function, seen = self._function, self._seen.setdefault(value, set())
        kinds, operation_at, holder = function.kinds, function.operation, value.holder
        bit, before = 1 << (holder if isinstance(holder, int) else holder[0]), len(seen)
        while row not in seen and row < len(kinds):
            seen.add(row)
            if (kind := kinds[row]) == x86.PLAIN:
                operation = operation_at(row)
                if (operation.reads | operation.writes) & bit:
                    if not self._use(row, operation, value):
                        break
                elif operation.mnemonic in x86.TRAPS:
                    break
            elif kind != x86.NOP and not self._transfer(row, value):
                break
            row += 1
        self._steps -= len(seen) - before

    def _transfer(self, row: int, value: Value) -> bool:
        """Whether the value goes on, as it is, to the next instruction."""
        function, kind, holder = self._function, self._function.kinds[row], value.holder
        if kind in (x86.JCC, x86.JMP):
            if (target := function.targets[row]) in function.positions:
                self._pending.append((function.positions[target], value))
            elif holder in regs.ARGUMENTS:
                self._hand_on(row, value)
            return kind == x86.JCC
        if kind == x86.INDIRECT_JMP:
            self._jump(row, value)
        elif kind == x86.RET and holder == regs.RAX:
            self._hand_on(row, value)
        elif kind in (x86.CALL, x86.INDIRECT_CALL):
            is_slot = isinstance(holder, tuple) and value.content is not ADDRESS
            is_callee = kind == x86.INDIRECT_CALL and _names(function.operation(row), holder)
            if holder in regs.ARGUMENTS or is_slot or is_callee:
                self._hand_on(row, value)
            if function.targets[row] in self._program.dead_ends:
                return False
            if holder not in regs.SCRATCH:
                return True
            if kind == x86.CALL and holder not in regs.RESULTS and value.content is ADDRESS:
                # The compiler may know that the callee spares the register.
                self._pending.append((row + 1, value))
        return kind == x86.XBEGIN

    def _hand_on(self, row: int, value: Value) -> None:
        is_first_argument = value.holder == regs.RDI and value.content is LABEL
        if value.user != SERVED or (is_first_argument and not self._is_switch(value)):
            self._handed_on.setdefault(value, row)

    def _serve(self, row: int, value: Value) -> None:
        is_switch = value.content is ADDRESS and self._is_switch(value)
        queue = self._later if is_switch and value.user != SERVED else self._pending
        queue.append((row + 1, value._replace(user=SERVED)))

    def _jump(self, row: int, value: Value) -> None:
        operation, address = self._function.operation(row), self._function.addresses[row]
        if _names(operation, value.holder):
            if _holder_of(operation.operands[0]) == value.holder and value.content is LABEL:
                self._dispatch(row, value.table)
            elif value.content is not ADDRESS or not self._load(row, operation, value):
                self._leak(value.table, row)
            value = value._replace(user=SERVED)
        if value not in self._waiting[address]:
            self._waiting[address].add(value)
            self._go_to_cases(address, value)

    def _use(self, row: int, operation: Operation, value: Value) -> bool:
        """Whether the value goes on as it is. The instruction names it, or its slot's base."""
        holder, (target, source, *_) = value.holder, (*operation.operands, None, None)
        is_written = _holder_of(target, whole=False) == holder and operation.mnemonic != "cmp"
        if isinstance(holder, tuple):
            is_read = _names(operation, holder) and operation.mnemonic != "lea"
            is_read &= not (is_written and "mov" in operation.mnemonic)
        else:
            is_read = bool(operation.reads >> holder & 1)
            is_written = bool(operation.writes >> holder & 1)
        if not is_read:
            return not is_written
        table = self._function.tables[value.table]
        if operation.mnemonic in ("mov", "movsxd") and _holder_of(source) == holder:
            if value.user != SERVED or isinstance(target, Register):
                self._put(row, target, value)
            elif _holder_of(target) is not None:
                if value.content is ADDRESS:
                    self._put(row, target, value)
            elif _is_whole(operation, holder) and (value.content is LABEL or table.entry_size == 8):
                self._leak(value.table, row)
            return not is_written
        if value.user == SERVED and value.content is not ADDRESS:
            if _measures(operation, holder):  # All else is a compiler's use of a dead register.
                self._leak(value.table, row)
            return not is_written
        if operation.mnemonic == "cdqe" and value.content is DISTANCE:
            return True
        if self._add(row, operation, value, table):
            if value.content is DISTANCE:
                return False
        elif value.content is not ADDRESS:
            self._leak(value.table, row)
        elif not _indexes(source, holder) or not self._load(row, operation, value):
            self._misuse(row, operation, value)
            return False
        elif table.entry_size == 4:
            return not is_written  # It has yet to be added.
        if not is_written:
            self._serve(row, value)
        return False

    def _misuse(self, row: int, operation: Operation, value: Value) -> None:
        self._hand_on(row, value)
        if not self._is_switch(value) and _is_whole(operation, value.holder):
            self._leak(value.table, row)

    def _add(self, row: int, operation: Operation, value: Value, table: Table) -> bool:
        target, source, *_ = (*operation.operands, None, None)
        is_sum = operation.mnemonic == "add" and _holder_of(source) is not None
        is_sum |= operation.mnemonic == "lea" and _indexes(source, value.holder)
        if not is_sum or value.content is LABEL:
            return False
        if table.entry_size == 4:
            self._sums[value.content].add((value.table, row))
            self._useful.add(value.user)
        if value.content is DISTANCE:
            self._put(row, target, Value(0, LABEL, value.table, row))
        elif table.entry_size == 8:
            self._put(row, target, value._replace(user=row))  # It now points at an entry.
        return True


def _holder_of(operand: Operand, whole: bool = True) -> Holder | None:
    if isinstance(operand, Register) and (operand.size >= 4 or not whole):
        return operand.number
    is_slot = isinstance(operand, Memory) and operand.indexer == regs.NO_REGISTER
    if is_slot and isinstance(operand, Memory) and operand.base in (regs.RSP, regs.RBP):
        return operand.base, operand.offset
    return None


def _indexes(operand: Operand, holder: Holder) -> bool:
    """Whether the holder is one of the summands of a memory operand."""
    if not isinstance(operand, Memory):
        return False
    return operand.base == holder or (operand.indexer == holder and operand.scale == 1)


def _names(operation: Operation, holder: Holder) -> bool:
    return any(_holder_of(each) == holder or _indexes(each, holder) for each in operation.operands)


def _is_whole(operation: Operation, holder: Holder) -> bool:
    """Whether all of the value is used. Pushing it only keeps the stack aligned."""
    is_narrow = any(isinstance(each, Register) and each.size < 8 for each in operation.operands)
    return operation.mnemonic != "push" and not is_narrow and _names(operation, holder)


def _measures(operation: Operation, holder: Holder) -> bool:
    return operation.mnemonic in ("cmp", "sub", "add", "xor") and _is_whole(operation, holder)


def is_computed(function: Function, jump: int) -> bool:
    """Whether the target comes from arithmetic, and is no pointer that was stored or passed."""
    holder = function.operation(jump).operands[0]
    for row in function.rows_before(jump, LOOK_BACK):
        operation = function.operation(row)
        if not isinstance(holder, Register) or operation.mnemonic == "call":
            break
        if operation.writes >> holder.number & 1:
            source = operation.operands[1] if len(operation.operands) > 1 else None
            if operation.mnemonic == "lea":
                return isinstance(source, Memory) and source.base != regs.RIP
            if not operation.mnemonic.startswith(COPIES):
                return True
            holder = source
    return False
