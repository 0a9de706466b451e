"""Random functions in assembly, with what compilers seldom write.

A function is a shuffled list of blocks, each of which leads only to later ones. The value is in
%rax. Some blocks lie in a split-off part.
"""

from generator.draft import Function

CONDITIONS = ("c", "nc", "z", "nz", "s", "ns", "o", "p", "l", "a")
# Adds the word that follows its call to %rax, and returns past it.
ADD_INLINE_WORD = """
.type add_inline_word, @function
add_inline_word: .cfi_startproc
mov (%rsp), %rcx
mov (%rcx), %ecx
add %rcx, %rax
addq $4, (%rsp)
ret
.cfi_endproc
.size add_inline_word, .-add_inline_word
"""


class Writer:
    def __init__(self, draft):
        self.draft, self.chance = draft, draft.chance
        self.function = Function(draft.name("a"), is_global=True)
        self.has_frame = self.chance.random() < 0.5
        self.labels = [draft.name(".Lblock") for _ in range(self.chance.choice([1, 2, 4, 6, 9]))]
        self.data = []

    def write(self):
        name, chance = self.function.name, self.chance
        self.function.cost += 2 * len(self.labels)
        first, *others = (self.block(number) for number in range(len(self.labels)))
        chance.shuffle(others)
        split = chance.choice([len(others), chance.randint(0, len(others))])
        frame = [".cfi_def_cfa_offset 16", ".cfi_offset %rbx, -16"] * self.has_frame
        prologue = [*["push %rbx"] * self.has_frame, *frame, "mov %rdi, %rax"]
        lines = [".text", chance.choice(["", ".p2align 4"]), f".globl {name}"]
        lines += _part(name, prologue + _joined([first, *others[:split]]))
        if cold := others[split:]:
            lines += ['.section .text.unlikely, "ax", @progbits']
            lines += _part(f"{name}.cold", frame + _joined(cold))
        self.draft.assembly += lines + self.data
        return self.function

    def block(self, number):
        later = self.labels[number + 1 :]
        steps = [
            (6, self.arithmetic),
            (4 * self.has_frame, self.call),
            (1 * self.has_frame, self.inline_word, "return addresses"),
            (2 * (not self.has_frame), self.red_zone),
            (1, self.short_loop),
            (1, self.lock_prefix),
            (0.5, self.export_label, "label values"),
        ]
        exits = [
            (1, lambda _: self.leave()),
            (1, self.jump),
            (4, self.branch),
            (2 * (not self.has_frame), self.conditional_tail_call, "tail calls"),
            (2, lambda later: self.dispatch(later, checked=True), "switches"),
            (2, lambda later: self.dispatch(later, checked=False), "unchecked switches"),
        ]
        lines = [f"{self.labels[number]}:"]
        for _ in range(self.chance.randrange(3)):
            lines += self.draft.choose(steps)()
        return lines + (self.draft.choose(exits)(later) if later else self.leave())

    def arithmetic(self):
        number = self.draft.number()
        return self.chance.choice(
            [
                [f"add ${number}, %rax"],
                [f"imul ${number | 1}, %rax, %rax", "rol $17, %rax"],
                [f"xorl ${number}, cells+8(%rip)", "add cells+8(%rip), %rax"],
                ["nop"],
            ]
        )

    def callee(self):
        callees = self.draft.callees(self.function)
        for callee in callees:
            callee.is_global = True
        return callees[0].name if callees else "identity"

    def call(self):
        callee = self.callee()
        ways = [
            (2, [f"call {callee}"]),
            (1, [f"lea {callee}(%rip), %r11", "call *%r11"], "indirect calls"),
        ]
        return ["mov %rax, %rbx", "mov %rax, %rdi", *self.draft.choose(ways), "add %rbx, %rax"]

    def inline_word(self):
        if ADD_INLINE_WORD not in self.draft.assembly:
            self.draft.assembly += [".text", ADD_INLINE_WORD]
        word = self.chance.choice([0x90909090, 0x00EB9090, self.draft.number()])
        return ["call add_inline_word", f".long {word}"]

    def red_zone(self):
        slot = f"-{8 * self.chance.randint(1, 16)}(%rsp)"
        return [f"mov %rax, {slot}", "test $2, %al", "jz 1f", "not %rax", f"1: add {slot}, %rax"]

    def short_loop(self):
        return ["mov %eax, %ecx", "and $3, %ecx", "jrcxz 2f", "1: rol $5, %rax", "loop 1b", "2:"]

    def lock_prefix(self):
        return ["cmpq $0, rare(%rip)", "je 1f", "lock", "1: add %rax, cells(%rip)"]

    def export_label(self):
        label = self.draft.name("inner")
        self.draft.declarations.append(f"extern const char {label}[] HIDDEN;")
        self.draft.expressions.append(f"opaque((u64){label}) - (u64){self.function.name}")
        return [f".globl {label}", f"{label}:"]

    def leave(self):
        ending = ["ret"]
        if "tail calls" in self.draft.features and self.chance.random() < 0.4:
            ending = ["mov %rax, %rdi", f"jmp {self.callee()}"]
        if not self.has_frame:
            return ending
        popped = [".cfi_remember_state", "pop %rbx", ".cfi_def_cfa_offset 8", ".cfi_restore %rbx"]
        return [*popped, *ending, ".cfi_restore_state"]

    def jump(self, later):
        return [f"jmp {self.chance.choice(later)}"]

    def branch(self, later):
        """The flags may serve a second branch, and an instruction after that."""
        test = self.chance.choice(["cmp $100, %al", "add %ah, %al", "test %al, rare(%rip)"])
        branches = [
            f"j{self.chance.choice(CONDITIONS)} {self.chance.choice(later)}"
            for _ in range(self.chance.randint(1, 2))
        ]
        return [test, *branches, *["adc $3, %rax"] * self.chance.randrange(2), f"jmp {later[0]}"]

    def conditional_tail_call(self, later):
        return ["mov %rax, %rdi", "test $3, %al", f"jz {self.callee()}", f"jmp {later[0]}"]

    def dispatch(self, later, checked):
        """Training sees the first two entries. Constants that read as entries may follow."""
        table, count = self.draft.name(".Ltable"), self.chance.choice([2, 4, 5, 7])
        lines = ["mov rare(%rip), %ecx", f"imul ${count - 2 + checked}, %ecx", "add $2, %ecx"]
        lines += ["movzbl %al, %edx", "imul %edx, %ecx", "shr $8, %ecx"]
        if checked:
            lines += [f"cmp ${count - 1}, %ecx", f"ja {self.chance.choice(later)}"]
        elif self.chance.random() < 0.3:
            lines += ["and $7, %ecx"]
        lines += [f"lea {table}(%rip), %rdx"]
        if self.chance.random() < 0.7:
            section, entry = ".rodata", f".long {{}} - {table}"
            lines += ["movslq (%rdx,%rcx,4), %rcx", "add %rdx, %rcx", "jmp *%rcx"]
        else:
            section, entry = '.data.rel.ro, "aw"', ".quad {}"
            lines += ["jmp *(%rdx,%rcx,8)"]
        self.data += [f".section {section}", ".balign 8", f"{table}:"]
        self.data += [entry.format(label) for label in self.chance.choices(later, k=count)]
        if section == ".rodata" and self.chance.random() < 0.4:
            pointer = self.draft.name("constant")
            self.data += [f"{table}_end:", entry.format(self.chance.choice(self.labels)), ".data"]
            self.data += [".balign 8", f".globl {pointer}", f"{pointer}: .quad {table}_end"]
            self.draft.declarations.append(f"extern const int *{pointer};")
            self.draft.expressions.append(f"*{pointer}")
        return lines


def _joined(blocks):
    """A jump to the next block becomes a fall-through."""
    lines = []
    for block in blocks:
        if lines and lines[-1] == f"jmp {block[0][:-1]}":
            lines.pop()
        lines += block
    return lines


def _part(name, lines):
    start = [f".type {name}, @function", f"{name}:", ".cfi_startproc"]
    return [*start, *lines, ".cfi_endproc", f".size {name}, .-{name}"]
