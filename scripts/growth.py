"""Inputs that can grow in one way each, and what ten times their size costs in CPU time.

A shape writes its files into a directory, and returns the command to time there.
"""

import os
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

MAX_RATIO = 15
GIVE_UP_RATIO = 25
OPTIMIZE = ["bolt", "app", "-data", "fdata", "-o", "out", "-q", "-no-threads"]
INSTRUMENT = ["bolt", "app", "-instrument", "-instrumentation-file=counts", "-o", "inst", "-q"]
INSTRUMENT += ["-no-threads"]
CALLED = "0 [unknown] 0 1 {} 0 0 1000\n"
MANY_PROCESSES = """
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
__attribute__((noipa)) void serve(int ready, int hold) {
    char byte = 0;
    _exit(write(ready, &byte, 1) != 1 || read(hold, &byte, 1));
}
int main(int argc, char **argv) {
    int ready[2], hold[2], failed = pipe(ready) || pipe(hold);
    for (int left = atoi(argv[1]); left && !failed; left--) {
        char byte;
        int child = fork();
        if (child == 0) close(hold[1]), serve(ready[1], hold[0]);
        failed = child < 0 || read(ready[0], &byte, 1) != 1;
    }
    close(hold[1]);
    while (wait(NULL) > 0) {}
    return failed;
}
"""


def function(name: str, body: str) -> str:
    start = f".text\n.globl {name}\n.type {name}, @function\n.p2align 4\n{name}: .cfi_startproc"
    return f"{start}\n{body}\n.cfi_endproc\n.size {name}, .-{name}\n"


def table(name: str, labels: Iterable[str]) -> str:
    entries = "".join(f".long {label} - {name}\n" for label in labels)
    return f".pushsection .rodata\n.p2align 2\n{name}:\n{entries}.popsection\n"


def dispatch(name: str) -> str:
    return f"lea {name}(%rip), %rdx\nmovslq (%rdx,%rcx,4), %rcx\nadd %rdx, %rcx\njmp *%rcx\n"


def assemble(work: Path, body: str, others: str = "") -> None:
    """`body` is that of main, which keeps a value in %eax."""
    frame = "push %rbx\n.cfi_def_cfa_offset 16\nmov %edi, %eax\n"
    ending = "pop %rbx\n.cfi_def_cfa_offset 8\nxor %eax, %eax\nret"
    stack = '.section .note.GNU-stack, "", @progbits\n'
    (work / "app.s").write_text(function("main", frame + body + ending) + others + stack)
    subprocess.run(["g++", "app.s", "-o", "app"], cwd=work, check=True)


def counted(work: Path) -> list[str]:
    subprocess.run(INSTRUMENT, cwd=work, check=True)
    subprocess.run(["./inst"], cwd=work, check=True)
    (work / "counts").replace(work / "fdata")
    return OPTIMIZE


def sampled(work: Path) -> list[str]:
    """A few samples on most instructions of main."""
    command = ["objdump", "--disassemble=main", "--no-show-raw-insn", "app"]
    lines = subprocess.check_output(command, cwd=work, text=True).splitlines()
    places = [int(line.split(":")[0], 16) for line in lines if ":\t" in line]
    counts = random.Random(1).choices([0, 0, 1, 1, 2, 3, 5, 20], k=len(places))
    counts[3:12] = [len(places) // 8] * 9  # The head of the loop, if there is one.
    records = [f"1 main {at - places[0]:x} {count}\n" for at, count in zip(places, counts) if count]
    (work / "fdata").write_text("no_lbr cpu-clock:u:\n" + "".join(records))
    return OPTIMIZE


def repeated(body: str, times: int) -> str:
    return f"mov ${times}, %ebx\n.Lagain:\n{body}dec %ebx\njnz .Lagain\n"


def diamond(number: int) -> str:
    mix = f"imul $1103515245, %eax, %eax\nadd ${number}, %eax\n"
    return f"{mix}test $0x10000, %eax\njz 1f\nrol $3, %eax\n1:\n"


def write_switch(work: Path, size: int) -> None:
    labels = [f".Lcase{i}" for i in range(size)]
    body = f"lea -1(%rbx), %ecx\ncmp ${size - 1}, %ecx\nja .Lnext\n{dispatch('.Ltable')}"
    body += "".join(f"{label}: {diamond(i)}jmp .Lnext\n" for i, label in enumerate(labels))
    assemble(work, repeated(body + ".Lnext:\n", size), table(".Ltable", labels))


def write_tables(work: Path, size: int, checked: bool) -> None:
    body = ""
    for i in range(size):
        labels = [f".Lcase{i}_{k}" for k in range(4)]
        body += "mov %eax, %ecx\nshr $3, %ecx\n"
        body += f"and $7, %ecx\ncmp $3, %ecx\nja .Lnext{i}\n" if checked else "and $3, %ecx\n"
        body += dispatch(f".Ltable{i}") + table(f".Ltable{i}", labels)
        body += "".join(f"{label}: add ${7 * i + 1}, %eax\njmp .Lnext{i}\n" for label in labels)
        body += f".Lnext{i}: lea 11(%rax,%rax,4), %eax\n"
    assemble(work, repeated(body, 20))


def write_diamonds(work: Path, size: int) -> None:
    assemble(work, repeated("".join(map(diamond, range(size))), 100))


def switch_sampled(work: Path, size: int) -> list[str]:
    write_switch(work, size)
    return sampled(work)


def switch_counted(work: Path, size: int) -> list[str]:
    write_switch(work, size)
    return counted(work)


def jump_tables(work: Path, size: int) -> list[str]:
    write_tables(work, size, checked=True)
    (work / "fdata").write_text(CALLED.format("main"))
    return OPTIMIZE


def unchecked_tables(work: Path, size: int) -> list[str]:
    write_tables(work, size, checked=False)
    return counted(work)


def tables_instrumented(work: Path, size: int) -> list[str]:
    write_tables(work, size, checked=True)
    return INSTRUMENT


def branches_counted(work: Path, size: int) -> list[str]:
    write_diamonds(work, size)
    return counted(work)


def branches_sampled(work: Path, size: int) -> list[str]:
    write_diamonds(work, size)
    return sampled(work)


def branches_instrumented(work: Path, size: int) -> list[str]:
    write_diamonds(work, size)
    return INSTRUMENT


def callees(work: Path, size: int) -> list[str]:
    others = "".join(function(f"f{i}", diamond(i) + "ret") for i in range(size))
    assemble(work, repeated("".join(f"call f{i}\n" for i in range(size)), 100), others)
    return counted(work)


def call_chain(work: Path, size: int) -> list[str]:
    """Every other link is a tail call."""
    links = ["jmp f{}", "call f{}\nret"]
    others = "".join(
        function(f"f{i}", diamond(i) + links[i % 2].format(i + 1)) for i in range(size)
    )
    assemble(work, repeated("call f0\n", 100), others + function(f"f{size}", "ret"))
    return counted(work)


def landing_pads(work: Path, size: int) -> list[str]:
    body = ".cfi_personality 0x9b, personality\n.cfi_lsda 0x1b, .Llsda\n"
    calls = "".join(f".Lcall{i}: call leaf\n" for i in range(size))
    pads = "".join(f".Lpad{i}: mov ${i}, %eax\njmp .Ldone\n" for i in range(size))
    sites = "".join(f".uleb128 .Lcall{i} - main, 5, .Lpad{i} - main, 0\n" for i in range(size))
    others = '.section .gcc_except_table, "a"\n.Llsda: .byte 0xff, 0xff, 1\n.uleb128 2f - 1f\n'
    others += f"1:\n{sites}2:\n.data\npersonality: .quad __gxx_personality_v0\n"
    body += f"{repeated(calls, 100)}jmp .Ldone\n{pads}.Ldone:\n"
    assemble(work, body, others + function("leaf", diamond(1) + "ret"))
    return counted(work)


def skip_list(work: Path, size: int) -> list[str]:
    names = [f"function_{i}" for i in range(size)]
    assemble(work, "", "".join(function(name, "lea 1000(%rdi), %rax\nret") for name in names))
    (work / "fdata").write_text("".join(map(CALLED.format, names[1 :: size // 25 + 1])))
    (work / "flags").write_text("".join(f"-skip-funcs={name}\n" for name in names[::2]))
    return [*OPTIMIZE, "@flags"]


def live_processes(work: Path, size: int) -> list[str]:
    (work / "app.c").write_text(MANY_PROCESSES)
    subprocess.run(["gcc", "-O2", "app.c", "-o", "app"], cwd=work, check=True)
    subprocess.run(INSTRUMENT, cwd=work, check=True)
    return ["./inst", str(size)]


# By name: the shape, its smaller size, and what grows.
SHAPES: dict[str, tuple[Callable[[Path, int], list[str]], int, str]] = {
    shape.__name__.replace("_", "-"): (shape, size, text)
    for shape, size, text in (
        (switch_sampled, 600, "Cases of a switch, with timer samples"),
        (switch_counted, 600, "Cases of a switch, with counts"),
        (jump_tables, 1600, "Jump tables in a function"),
        (unchecked_tables, 400, "Jump tables with no bounds check, with counts"),
        (tables_instrumented, 800, "Jump tables in a function, instrumenting"),
        (branches_counted, 1500, "Branches in a function, with counts"),
        (branches_sampled, 1500, "Branches in a function, with timer samples"),
        (branches_instrumented, 1500, "Branches in a function, instrumenting"),
        (callees, 800, "Hot callees of a function"),
        (call_chain, 800, "Functions in a chain of calls"),
        (landing_pads, 1000, "Calls with landing pads in a function"),
        (skip_list, 2000, "Functions, half of them named by `-skip-funcs`"),
        (live_processes, 100, "Live processes of an instrumented program"),
    )
}


def measure_growth(name: str) -> dict[str, object]:
    print(f"growing {name}", file=sys.stderr)
    shape, size, text = SHAPES[name]
    small = _seconds(shape, size, limit=600)
    limit = max(10, int(GIVE_UP_RATIO * small))
    large = _seconds(shape, 10 * size, limit)
    over = "over " * (large >= limit)
    row: dict[str, object] = {"What grows": text, "Size": f"{size:,}"}
    row |= {"CPU time": f"{small:.2f} s", "At ten times the size": f"{over}{large:.2f} s"}
    return row | {f"Ratio (goal: {MAX_RATIO})": f"{over}{large / small:.1f}"}


def _seconds(shape: Callable[[Path, int], list[str]], size: int, limit: int) -> float:
    with tempfile.TemporaryDirectory(prefix="growth-") as work:
        command = shape(Path(work), size)
        with subprocess.Popen(command, cwd=work) as process:
            resource.prlimit(process.pid, resource.RLIMIT_CPU, (limit + 1, limit + 1))
            _, status, usage = os.wait4(process.pid, 0)
    seconds = usage.ru_utime + usage.ru_stime
    if status and seconds < limit:
        sys.exit(f"{shape.__name__} failed at size {size}")
    return seconds
