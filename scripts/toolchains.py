"""Print the table of docs/limits.md for other languages: toolchains.py WORK [NAME...]

A case passes if both outputs print what the original prints, on the training input and on one that
takes other paths, or if bolt refuses the program as unsupported.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "samples/toolchains"
TRAINING, EVALUATION = "-1", "7"
UNSUPPORTED = 3  # bolt's exit code.
SBCL_MAIN = ":toplevel (lambda () (main (second *posix-argv*)))"
CASES = {
    "gdc": ("D", "gdc -O2 hot.d -o hot"),
    "gdc-static": ("D", "gdc -O2 -static-libphobos hot.d -o hot"),
    "ldc": ("D", "ldc2 -O2 hot.d -of=hot"),
    "gccgo": ("Go", "gccgo -O2 -g hot.go -o hot"),
    "gccgo-static": ("Go", "gccgo -O2 -g -static-libgo hot.go -o hot"),
    "crystal": ("Crystal", "CRYSTAL_CACHE_DIR=cache crystal build hot.cr -o hot"),
    "gnat": ("Ada", "gnatmake -O2 hot.adb"),
    "gnat-static": ("Ada", "gnatmake -O2 hot.adb -bargs -static -largs -static"),
    "gfortran": ("Fortran", "gfortran -O2 -static-libgfortran hot.f90 -o hot"),
    "fpc": ("Free Pascal", "fpc -O2 hot.pas"),
    "fpc-g": ("Free Pascal", "fpc -O2 -g hot.pas"),
    "ocamlopt": ("OCaml", "ocamlopt -g hot.ml -o hot"),
    "ghc": ("Haskell", "ghc -O hot.hs -o hot"),
    "sbcl": (
        "Lisp",
        "sbcl --non-interactive --load hot.lisp --eval "
        f"'(save-lisp-and-die \"hot\" :executable t :save-runtime-options t {SBCL_MAIN})'",
    ),
    "ecl": (
        "Lisp",
        "ecl --eval '(compile-file \"hot.lisp\" :system-p t)' "
        "--eval '(c:build-program \"hot\" :lisp-files (list \"hot.o\"))' --eval '(quit)'",
    ),
}


class Ended(Exception):
    """The case's result, before its last step."""


def run(work: Path, *command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=600,
        )
    except subprocess.TimeoutExpired as error:
        raise Ended(f"FAILED: {command[0]} does not end") from error


def bolt(work: Path, *words: str) -> None:
    if (done := run(work, "bolt", "hot", "-q", *words)).returncode:
        cause = done.stderr.strip().splitlines()[-1].removeprefix("bolt: error: hot: ")
        raise Ended(f"{'Refused' if done.returncode == UNSUPPORTED else 'FAILED'}: {cause}")


def compare(work: Path, name: str, argument: str) -> None:
    old, new = (run(work, f"./{program}", argument) for program in ("hot", name))
    if old.returncode or not old.stdout:
        raise Ended(f"FAILED: the original ends with status {old.returncode}")
    if (new.returncode, new.stdout) != (0, old.stdout):
        raise Ended(f"FAILED: `{name} {argument}` differs, with status {new.returncode}")


def try_case(work: Path, command: str) -> str:
    if not (work / "hot").exists():
        shutil.copytree(SOURCES, work, dirs_exist_ok=True)
        if (built := run(work, "sh", "-c", command)).returncode:
            raise Ended(f"FAILED: it cannot be built:\n{built.stdout}{built.stderr}")
    for name in ("counts", "trained"):
        (work / name).unlink(missing_ok=True)
    bolt(work, "-instrument", f"-instrumentation-file={work}/counts", "-o", "counting")
    compare(work, "counting", TRAINING)
    if not (work / "counts").exists():
        raise Ended("FAILED: the instrumented program counts nothing")
    (work / "counts").rename(work / "trained")
    compare(work, "counting", EVALUATION)
    bolt(work, "-data", "trained", "-o", "optimized", "-stats-json", "stats")
    for argument in (TRAINING, EVALUATION):
        compare(work, "optimized", argument)
    return f"Same; {json.loads((work / 'stats').read_text())['functions_moved']} functions move"


def main(work: Path, names: list[str]) -> int:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"no such case: {' '.join(sorted(unknown))}; there are {' '.join(CASES)}")
    print("| Language | Case | Result |\n| --- | --- | --- |")
    results = []
    for name in names or CASES:
        language, command = CASES[name]
        try:
            results.append(try_case(work / name, command))
        except Ended as ending:
            results.append(str(ending))
        print(f"| {language} | `{name}` | {results[-1]} |", flush=True)
    return any(result.startswith("FAILED") for result in results)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
