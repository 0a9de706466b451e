"""Many small functions, assembled into one program that is read and never run."""

from toolchain import build, symbols

from bolt_py.elf.binary import read_binary
from bolt_py.ir.reasons import Doubt
from bolt_py.lift.cfg import lift_functions
from bolt_py.lift.program import read_program
from bolt_py.safety.permits import find_permits
from bolt_py.workers import Workers

# Labels that are numbers or start with .L have no symbol. Tables of distances count from label 8.
MACROS = r"""
.macro distances labels:vararg
    .pushsection .rodata; .balign 8
    8: .irp label, \labels; .long \label - 8b; .endr; .quad 1 << 62
    .popsection
.endm
.macro addresses section, labels:vararg
    .pushsection \section; .balign 8; 8: .quad \labels, 1 << 62; .popsection
.endm
.macro dispatch
    lea 8f(%rip), %rdx; movslq (%rdx,%rdi,4), %rax; add %rdx, %rax; jmp *%rax
.endm
.macro lsda fields:vararg
    .cfi_personality 0x1b, personality; .cfi_lsda 0x1b, 91f
    .pushsection .gcc_except_table, "a"
    91: .byte 0xff, 0xff, 1; .uleb128 93f - 92f; 92: .uleb128 \fields; 93:
    .popsection
.endm
.macro no_action
    .pushsection .gcc_except_table, "a"; .byte 0, 0; .popsection
.endm
.section .note.GNU-stack, "", @progbits
.text
.globl main, personality, other_personality
"""
PIE, FIXED = ("-pie",), ("-no-pie",)


def function_text(name, lines):
    """A name that starts with `bare_` gets no FDE, and one that starts with `tight_` no padding."""
    body = lines if name.startswith("bare_") else f".cfi_startproc\n{lines}\n.cfi_endproc"
    padding = "" if name.startswith("tight_") else ".balign 16, 0xcc"
    return f".type {name}, @function\n{name}:\n{body}\n.size {name}, . - {name}\n{padding}\n"


class Assembled:
    def __init__(self, directory, functions, *flags, rest=""):
        functions = {"main": "ret", "personality": "ret", "other_personality": "ret"} | functions
        source = directory / "app.s"
        source.write_text(
            MACROS + "".join(map(function_text, functions, functions.values())) + rest
        )
        self.path = build(source, directory / "app", *flags)
        self.symbols = symbols(self.path)
        self.program = read_program(read_binary(self.path), Workers(1))
        self.permits = find_permits(self.program)

    def index(self, name):
        return self.program.regions.index_at(self.symbols[name])

    def name_at(self, address):
        return self.program.regions.at(address).name.partition("/")[0]

    def lift(self, name, seen=()):
        index = self.index(name)
        ((_, function),) = lift_functions(self.program, [index], {index: seen})
        if isinstance(function, Doubt):
            raise function
        return function
