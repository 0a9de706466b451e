"""Compare our sample profiles with llvm-profgen's, and rebuild a program with GCC's.

Programs and recordings that the directory already holds are used again.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from profgen import (
    CONTEXT_FLAGS,
    CORRELATIONS,
    FRAME_POINTERS,
    overlap,
    perf_script,
    profgen,
    with_frame_addresses,
)
from toolchain import PROGRAMS, ROOT, build, run, tool, train

JAVASCRIPT, DUKTAPE = ROOT / "samples" / "javascript", Path("/usr/share/duktape")
# A program's compiler, its main source, other inputs, and its arguments for training.
SUBJECTS = {
    "duktape": (
        "clang",
        DUKTAPE / "duktape.c",
        [JAVASCRIPT / "main.c", f"-I{DUKTAPE}", "-lm"],
        [JAVASCRIPT / "train.js", 2],
    ),
    "throw": ("clang++", ROOT / "samples/workloads/drivers/throw.cpp", [], ["train"]),
    "contexts": ("clang", PROGRAMS / "contexts.c", [], [6_000_000]),
}
SAMPLES = 1500
FLAT = ["--profile-format=llvm-sample"]
CONTEXTS = [*FLAT, "-context-sensitive"]


def compiled(name: str, output: Path, *flags: object, compiler: str = "") -> Path:
    own, source, others, _ = SUBJECTS[name]
    if not output.exists():
        run(tool(compiler or own), "-O2", *flags, source, *others, "-o", output)
    return output


def clang_flags(kind: str) -> list[str]:
    return ["-g", *FRAME_POINTERS, CORRELATIONS[kind]]


def recorded(name: str, app: Path, suffix: str, *flags: object) -> Path:
    data, softlbr = app.with_suffix(suffix), app.with_name("softlbr")
    if not softlbr.exists():
        build(ROOT / "samples" / "softlbr.c", softlbr)
    if not data.exists():
        one_core = ["taskset", "-c", max(os.sched_getaffinity(0))]
        run(*one_core, softlbr, "-o", data, "-i", 400, *flags, "--", app, *SUBJECTS[name][3])
    return data


def converted(app: Path, data: Path, suffix: str, *flags: str) -> Path:
    run(tool("perf2bolt"), app, "-p", data, "-o", app.with_suffix(suffix), *flags)
    return app.with_suffix(suffix)


def compare_profiles(directory: Path) -> None:
    print("| Program | By | Contexts | Similarity, overlap | Flat | From text | Clang applies |")
    for name, (compiler, source, _, _) in SUBJECTS.items():
        for kind in CORRELATIONS:
            app = compiled(name, directory / f"{name}-{kind}", *clang_flags(kind))
            data = recorded(name, app, ".data", "-g", "-n", SAMPLES)
            ours = converted(app, data, ".contexts", *CONTEXTS)
            text = with_frame_addresses(data)
            theirs = profgen(app, text, app.with_suffix(".theirs"), *CONTEXT_FLAGS)
            flat = profgen(app, perf_script(data, "-G"), app.with_suffix(".other"), "--format=text")
            figures = overlap(theirs, ours), overlap(flat, converted(app, data, ".flat", *FLAT))
            (script := app.with_suffix(".text")).write_text(perf_script(data))
            same = converted(app, script, ".again", *CONTEXTS).read_text() == ours.read_text()
            use = [f"-fprofile-sample-use={ours}", "-Rpass-analysis=sample-profile", "-emit-llvm"]
            said = run(
                tool(compiler), "-O1", *clang_flags(kind), *use, "-c", source, "-o", os.devnull
            )
            row = [name, kind, len(re.findall(r"^\[", ours.read_text(), re.M))]
            row += [", ".join(f"{figure:.1f}%" for figure in pair) for pair in figures]
            row += ["the same" if same else "differs"]
            row += [f"{len(re.findall('Applied [1-9]', said.stderr))} counts"]
            print("|", " | ".join(map(str, row)), "|", flush=True)


def cost(*command: object) -> str:
    """CPU time with that of children; the process's own peak memory, and the largest of any."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, own = subprocess.Popen([*map(str, command)], **quiet), 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with suppress(OSError, TypeError):  # It has just ended.
            status = Path(f"/proc/{process.pid}/status").read_text()
            own = int(re.search(r"VmHWM:\s+(\d+)", status)[1])
        time.sleep(0.02)
    if ended[1]:
        sys.exit(f"{command[0]} failed")
    seconds, largest = ended[2].ru_utime + ended[2].ru_stime, ended[2].ru_maxrss
    return f"{seconds:.1f} s | {own / 1024:.0f} MiB | {largest / 1024:.0f} MiB"


def compare_costs(directory: Path) -> None:
    print("| A million samples | CPU time | Its own memory | With its children's |")
    for kind in CORRELATIONS:
        app = compiled("duktape", directory / f"duktape-{kind}", *clang_flags(kind))
        data, output = recorded("duktape", app, ".large", "-g", "-n", 1000, "-r", 1000), os.devnull
        ours = cost(tool("perf2bolt"), app, "-p", data, "-o", output, *CONTEXTS, "-thread-count=1")
        print(f"| `perf2bolt`, by {kind} | {ours} |", flush=True)
        theirs = [tool("llvm-profgen"), "--binary", app, "--perfdata", data, *CONTEXT_FLAGS]
        print(f"| `llvm-profgen`, by {kind} | {cost(*theirs, '-o', output)} |", flush=True)
        data.unlink()


def rebuild_with_gcc(directory: Path) -> None:
    def gcc(name: str, *flags: object) -> Path:
        return compiled("duktape", directory / name, *flags, compiler="gcc")

    def with_bolt(app: Path) -> Path:
        run(tool("bolt"), app, "-o", f"{app}-bolt", "--", app, *training)
        return Path(f"{app}-bolt")

    def with_profile(name: str, source: Path) -> Path:
        profile = converted(plain, source, f".{name}", "--profile-format=gcov")
        return gcc(name, f"-fauto-profile={profile}")

    plain, training = gcc("plain", "-g"), SUBJECTS["duktape"][3]
    sampled = with_profile("sampled", recorded("duktape", plain, ".data", "-n", 2 * SAMPLES))
    exact = with_profile("exact", train(plain, *training))
    names = ["-dumpbase", directory / "counts"]  # So that both builds agree on the counts' file.
    if not (directory / "counted").exists():
        run(gcc("counting", "-fprofile-generate", *names), *training)
    counted = gcc("counted", "-fprofile-use", "-Werror=missing-profile", *names)
    for label, app in {
        "bolt-py alone": with_bolt(plain),
        "`-fauto-profile`": sampled,
        "`-fauto-profile`, then bolt-py": with_bolt(sampled),
        "`-fauto-profile` from a counter file": exact,
        "`-fprofile-use`": counted,
        "`-fprofile-use`, then bolt-py": with_bolt(counted),
    }.items():
        race = [sys.executable, ROOT / "scripts" / "race.py", plain, app]
        print(
            f"| {label} | {run(*race, '--', JAVASCRIPT / 'eval.js').stdout.strip()} |", flush=True
        )


def main() -> None:
    parts = {"overlap": compare_profiles, "cost": compare_costs, "gcc": rebuild_with_gcc}
    parser = argparse.ArgumentParser(prog="scripts/compiler-profiles", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--directory", type=Path, default=ROOT / "build" / "compiler-profiles")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    options.directory.mkdir(parents=True, exist_ok=True)
    for name in options.parts or parts:
        parts[name](options.directory.resolve())


if __name__ == "__main__":
    main()
