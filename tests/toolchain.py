"""Building, profiling, rewriting and running real programs."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from bolt_py import pipeline
from bolt_py.elf.binary import read_binary
from bolt_py.options import InstrumentOptions, OptimizeOptions
from bolt_py.origin.new_code import read_new_code

ROOT = Path(__file__).resolve().parent.parent
HAZARDS = ROOT / "tests" / "hazards"
PROGRAMS = ROOT / "tests" / "programs"
SHARED = ROOT.parent / "shared"
LLVM = Path("/usr/lib/llvm-22/bin")


def tool(name):
    """The path of one of our commands, or of a system tool. scripts/test installs them all."""
    places = [str(Path(sys.executable).parent), str(LLVM), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(places)) or pytest.fail(f"needs {name}")


def run(*command, check=True, **options):
    """Run to the end, with text output. With `check`, a failure shows the output."""
    options = {"timeout": 300, "stdin": subprocess.DEVNULL} | options
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", **options
    )
    assert not check or done.returncode == 0, (
        f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
    )
    return done


def build(source, output, *flags, compiler="gcc", linker=None):
    """Compile C or C++ at -O2. `source` is a path, or C text if it is a str."""
    if isinstance(source, str):
        text, source = source, output.with_name(output.name + ".c")
        source.write_text(text)
    if source.suffix == ".cpp":
        compiler = {"gcc": "g++", "clang": "clang++"}[compiler]
    if linker:
        flags += (f"-B{Path(tool(f'ld.{linker}')).parent}", f"-fuse-ld={linker}")
    run(tool(compiler), "-O2", "-pthread", f"-I{HAZARDS}", source, "-o", output, *flags)
    return output


def instrument(program, **options):
    """Returns the instrumented program and its counter file."""
    output, counters = Path(f"{program}.inst"), Path(f"{program}.counts")
    pipeline.instrument(program, output, InstrumentOptions(counter_file=counters, **options))
    return output, counters


def train(program, *arguments):
    """Returns the counter file of one run."""
    instrumented, counters = instrument(program)
    run(instrumented, *arguments)
    return counters


@dataclass
class Optimized:
    original: Path
    profile: Path
    path: Path
    result: object

    def function(self, name):
        return next(f for f in self.result.functions if f.name.partition("/")[0] == name)

    def address_map(self):
        return read_new_code(read_binary(self.path)).map

    def assert_same(self, *arguments):
        assert run(self.path, *arguments).stdout == run(self.original, *arguments).stdout


def optimize(program, profile=None, **options):
    """Optimize, by default with the profile of a run without arguments."""
    profile, output = profile or train(program), Path(f"{program}.bolt")
    result = pipeline.optimize(program, profile, output, OptimizeOptions(**options))
    return Optimized(program, profile, output, result)


def symbols(path):
    """Each defined symbol's address, by `nm`."""
    lines = run(tool("nm"), "--defined-only", path).stdout.splitlines()
    return {line.split()[2]: int(line.split()[0], 16) for line in lines}
