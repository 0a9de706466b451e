"""Calling the commands inside the test's process, and a small program to call them on."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from bolt_py.cli import bolt, merge_fdata, perf2bolt

MAINS = {"bolt": bolt.main, "perf2bolt": perf2bolt.main, "merge-fdata": merge_fdata.main}
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#define KEEP __attribute__((noipa))
KEEP unsigned long rare(unsigned long x) { return x * 31 + (x >> 7) + 12345; }
KEEP unsigned long step(unsigned long x) {
    if (__builtin_expect(x % 1000 != 0, 0)) return x * 3 + 1;
    return rare(x) + 2;
}
int main(int argc, char **argv) {
    unsigned long sum = 0, count = argc > 1 ? strtoul(argv[1], 0, 10) : 5000;
    for (unsigned long i = 0; i < count; i++) sum += step(i);
    printf("%lu\n", sum);
    return argc > 2 ? atoi(argv[2]) : 0;
}
"""


class Said(NamedTuple):
    stdout: str
    stderr: str


def call(name, *words, status=0):
    """A failure must end in one line that says so."""
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        returned = MAINS[name]([str(word) for word in words])
    said = Said(*(stream.buffer.getvalue().decode() for stream in streams))
    assert returned == status, said
    if status:
        assert said.stderr.splitlines()[-1].startswith(f"{name}: error: "), said
    return said


def entries(fdata, function):
    """How often the function was called, by the text of a profile."""
    rows = [line.split() for line in fdata.splitlines()]
    return sum(int(row[7]) for row in rows if row[4:6] == [function, "0"])
