"""How much of a fresh profile's gain does the profile of an earlier release keep?"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

WORKLOADS = Path(__file__).resolve().parent.parent / "samples" / "workloads"
LLVM_BOLT = "/usr/lib/llvm-22/bin/llvm-bolt"
LLVM_FLAGS = ["-reorder-blocks=ext-tsp", "-split-functions", "-split-all-cold", "-split-eh"]
# The workload, and where its two releases come from.
PAIRS = {
    "sqlite-minor": ("sqlite", "libsqlite=3.53.4", "libsqlite=3.54.1"),
    "sqlite-major": ("sqlite", "libsqlite=3.45.3", "libsqlite=3.54.1"),
    "gcc-minor": ("cc1plus", "gxx_impl_linux-64=12.2.0", "gxx_impl_linux-64=12.4.0"),
    "gcc-major": ("cc1plus", "g++=11", "g++=12"),
    "ruff-minor": ("ruff", "ruff=0.17.0", "ruff=0.17.8"),
    "ruff-major": ("ruff", "ruff=0.12.0", "ruff=0.17.8"),
}


def run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Release:
    directory: Path
    workload: str
    source: str

    def file(self, suffix: str = "") -> Path:
        return self.directory / (self.source.replace("=", "-") + suffix)

    def fetch(self) -> None:
        package, _, version = self.source.partition("=")
        root, pattern = self.file(".package"), "cc1plus"
        if package == "g++":
            root = Path("/usr/lib/gcc/x86_64-linux-gnu", version)
        elif package == "ruff":
            pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary", ":all:")
            run(*pip, "--target", root, f"ruff=={version}")
            pattern = "bin/ruff"
        else:
            run("micromamba", "create", "-yp", root, "-c", "conda-forge", "--no-deps", self.source)
            pattern = "libsqlite3.so.0" if package == "libsqlite" else pattern
        shutil.copy(next(root.rglob(pattern)), self.file())

    def program(self, suffix: str) -> Path:
        """What to run. SQLite comes as a library, which a script loads into the driver."""
        if self.workload != "sqlite":
            return self.file(suffix)
        driver, script = self.directory / "sqlite-driver", self.file(suffix + ".sh")
        if not driver.exists():
            run("gcc", "-O2", WORKLOADS / "drivers" / "sqlite.c", "-lsqlite3", "-o", driver)
        library, program = (shlex.quote(str(path)) for path in (self.file(suffix), driver))
        script.write_text(f'#!/bin/sh\nLD_PRELOAD={library} exec {program} "$@"\n')
        script.chmod(0o755)
        return script

    def profile(self) -> Path:
        """Of the training input. The release and its profile are kept for the next time."""
        counts = self.file(".counts")
        if not self.file().exists():
            self.fetch()
        if not counts.exists():
            flags = "-instrument", f"-instrumentation-file={counts}"
            run("bolt", self.file(), *flags, "-o", self.file(".inst"))
            run(WORKLOADS / "run.sh", self.directory, self.workload, self.program(".inst"), "train")
        return counts

    def optimize(self, suffix: str, *flags: object) -> dict[str, float]:
        stats = self.file(suffix + ".json")
        run("bolt", self.file(), "-o", self.file(suffix), "-stats-json", stats, *flags)
        found: dict[str, float] = json.loads(stats.read_text())
        return found

    def llvm_profile(self) -> Path:
        """LLVM matches by the hashes in its YAML format, which it makes from our counts."""
        fdata, yaml = self.file(".fdata"), self.file(".yaml")
        run("merge-fdata", self.profile(), "-o", fdata)
        run(LLVM_BOLT, self.file(), "-data", fdata, "-w", yaml, "-o", os.devnull)
        return yaml

    def speedups(self, suffixes: list[str], rounds: int) -> list[float]:
        """The input and all outputs run at once on one core, and so meet the same noise."""
        from speedup import race

        allowed, ratios = os.sched_getaffinity(0), []
        programs = [self.program(suffix) for suffix in ["", *suffixes]]
        for turn in range(rounds):
            step = -1 if turn % 2 else 1
            times = race(self.directory, self.workload, programs[::step], max(allowed))[::step]
            ratios.append([times[0] / time for time in times[1:]])
        os.sched_setaffinity(0, allowed)
        return [statistics.median(column) for column in zip(*ratios)]


def measure(directory: Path, name: str, rounds: int) -> list[str]:
    workload, *sources = PAIRS[name]
    old, new = (Release(directory, workload, source) for source in sources)
    if workload == "cc1plus":
        run(WORKLOADS / "build.sh", directory, workload)
    new.optimize(".fresh", "-data", new.profile())
    shares = new.optimize(".stale", "-data", old.profile(), "-profiled-binary", old.file())
    suffixes = [".fresh", ".stale"]
    if workload == "sqlite":  # LLVM refuses the others, which are stripped.
        for suffix, profiled in ((".llvm-fresh", new), (".llvm-stale", old)):
            flags = "-data", profiled.llvm_profile(), "-infer-stale-profile", *LLVM_FLAGS
            run(LLVM_BOLT, new.file(), "-o", new.file(suffix), *flags)
            suffixes.append(suffix)
    speedups = new.speedups(suffixes, rounds)
    cells = [
        f"`{name}`: {' to '.join(source.partition('=')[2] for source in sources)}",
        ", ".join(f"{shares[f'{kind}_share']:.0%}" for kind in ("exact", "loose", "lost")),
    ]
    for fresh, stale in zip(speedups[::2], speedups[1::2]):
        cells += [f"{fresh:.3f}, {stale:.3f}", f"{(stale - 1) / (fresh - 1):.2f}"]
    return cells + [""] * (6 - len(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", metavar="PAIR", help=f"of {', '.join(PAIRS)}")
    parser.add_argument("--directory", type=Path, required=True)
    parser.add_argument("-n", "--rounds", type=int, default=6)
    arguments = parser.parse_args()
    if unknown := set(arguments.pairs) - PAIRS.keys():
        parser.error(f"no such pair: {', '.join(sorted(unknown))}")
    sys.path.append(str(WORKLOADS))
    arguments.directory.mkdir(parents=True, exist_ok=True)
    print("| Pair | Exact, loose, lost | Fresh, stale | Kept | LLVM: fresh, stale | LLVM: kept |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in arguments.pairs or PAIRS:
        cells = measure(arguments.directory.resolve(), name, arguments.rounds)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
