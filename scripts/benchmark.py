"""Compare bolt-py with LLVM BOLT 22: profile on `train`, measure on `eval`, print Markdown."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from tool_cost import Cost, measure

SAMPLES = Path(__file__).resolve().parent.parent / "samples"
WORKLOADS = SAMPLES / "workloads"
LLVM = Path("/usr/lib/llvm-22/bin")
LLVM_FLAGS = ["-reorder-blocks=ext-tsp", "-reorder-functions=cdsort", "-split-functions"]
LLVM_FLAGS += ["-split-all-cold", "-split-eh", "-dyno-stats"]
WITH_RELOCATIONS = ("sqlite", "python", "llc", "openssl", "throw")  # LLVM refuses the others.
NAMES = (*WITH_RELOCATIONS, "llc-stripped", "cc1plus", "python-stock", "perl-stock")
PARTS = ("instrumented", "samples", "perf2bolt")
MAX_RACES = 4


@dataclass(frozen=True)
class Workload:
    directory: Path
    name: str

    @property
    def kind(self) -> str:
        return self.name.removesuffix("-stripped")

    def file(self, suffix: str = "") -> Path:
        return self.directory / (self.name + suffix)

    def train(self, suffix: str = "", wrapper: str = "") -> None:
        """`wrapper` is split at spaces, so it names files relative to the directory."""
        command = [WORKLOADS / "run.sh", self.directory, self.kind, self.file(suffix), "train"]
        environment = os.environ | {"WRAP": wrapper}
        subprocess.run(
            command, cwd=self.directory, env=environment, stdout=subprocess.DEVNULL, check=True
        )

    def run_tool(self, tool: object, suffix: str, *arguments: object) -> Cost:
        print(f"writing {self.name}{suffix}", file=sys.stderr)
        command = [tool, self.file(), "-o", self.file(suffix), *arguments]
        return measure(command, self.file(suffix + ".log"))

    def optimize(self, profile: str, suffix: str) -> tuple[Cost, str, str]:
        """The cost, the share of the profile that moved, and the change in taken branches."""
        stats = self.file(suffix + ".json")
        cost = self.run_tool("bolt", suffix, "-data", self.file(profile), "-stats-json", stats)
        found = json.loads(stats.read_text())
        taken = found["after"]["taken"] / found["before"]["taken"] - 1
        return cost, f"{found['coverage']:.1%}", f"{taken:+.0%}"

    def optimize_with_llvm(self, profile: str, suffix: str) -> tuple[Cost, str]:
        cost = self.run_tool(LLVM / "llvm-bolt", suffix, "-data", self.file(profile), *LLVM_FLAGS)
        taken = re.findall(r": taken branches \((.*)%\)", self.file(suffix + ".log").read_text())
        return cost, f"{float(taken[-1]):+.0f}%"

    def growth(self, suffix: str) -> str:
        """Of the stripped file."""
        sizes, stripped = [], self.file(".size")
        for path in self.file(), self.file(suffix):
            subprocess.run(["strip", "-o", stripped, path], capture_output=True, check=True)
            sizes.append(stripped.stat().st_size)
        return f"{sizes[1] / sizes[0] - 1:+.1%}"


@dataclass(frozen=True)
class Race:
    """A cell that is measured last, so that no tool is timed beside it."""

    workload: Workload
    baseline: str
    binary: str
    rounds: int = 0

    def run(self, core: int, rounds: int) -> str:
        workload = self.workload
        command = ["taskset", "-c", core, WORKLOADS / "speedup.py", workload.directory]
        command += [workload.kind, workload.file(self.baseline), workload.file(self.binary)]
        command += ["-n", self.rounds or rounds]
        line = subprocess.check_output([*map(str, command)], text=True)
        print(f"{line.strip()} against {workload.name}{self.baseline}", file=sys.stderr)
        return line.strip().split(maxsplit=2)[2]


Row = dict[str, object]
Tables = dict[str, list[Row]]


def compare_instrumented(workload: Workload) -> dict[str, Row]:
    def instrument(tool: object, suffix: str) -> Cost:
        counts = workload.file(suffix + ".counts")
        counts.unlink(missing_ok=True)
        cost = workload.run_tool(tool, suffix, "-instrument", f"-instrumentation-file={counts}")
        workload.train(suffix)
        counts.replace(workload.file(suffix + ".train"))  # Later runs must not add to it.
        return cost

    instrumenting = instrument("bolt", ".inst")
    optimizing, coverage, taken = workload.optimize(".inst.train", ".bolt")
    speed: Row = {"Against the original": Race(workload, "", ".bolt")}
    layout: Row = {"Profile moved": coverage, "Taken branches": taken}
    layout["Stripped size"] = workload.growth(".bolt")
    optimizer: Row = {"bolt-py": optimizing}
    counting: Row = {"bolt-py": instrumenting}
    slowdown: Row = {"bolt-py": Race(workload, ".inst", "", 2)}
    if workload.name in WITH_RELOCATIONS:
        theirs = instrument(LLVM / "llvm-bolt", ".llvm-inst")
        counting |= {"LLVM": theirs, "Ratios": instrumenting.relative_to(theirs)}
        theirs, taken = workload.optimize_with_llvm(".llvm-inst.train", ".llvm")
        optimizer |= {"LLVM": theirs, "Ratios": optimizing.relative_to(theirs)}
        slowdown["LLVM"] = Race(workload, ".llvm-inst", "", 1)
        speed["Against LLVM's output"] = Race(workload, ".llvm", ".bolt")
        speed["From LLVM's profile, against the original"] = Race(workload, "", ".crossed")
        layout |= {"LLVM: taken branches": taken, "LLVM: stripped size": workload.growth(".llvm")}
        layout["LLVM's profile moved"] = workload.optimize(".llvm-inst.train", ".crossed")[1]
    return {
        "Speedup from instrumentation": speed,
        "Layout and size": layout,
        "Optimizing": optimizer,
        "Instrumenting": counting,
        "Slowdown while instrumented": slowdown,
    }


def compare_samples(workload: Workload) -> dict[str, Row]:
    if workload.name != workload.kind:
        return {}
    workload.train(wrapper=f"perf record -q -N -e cpu-clock:u -F 20000 -o {workload.name}.perf --")
    _, coverage, _ = workload.optimize(".perf", ".sampled")
    row: Row = {"bolt-py": Race(workload, "", ".sampled"), "Profile moved": coverage}
    if workload.name in WITH_RELOCATIONS:
        workload.run_tool(LLVM / "perf2bolt", ".perf.fdata", "-ba", "-p", workload.file(".perf"))
        workload.optimize_with_llvm(".perf.fdata", ".llvm-sampled")
        row["LLVM"] = Race(workload, "", ".llvm-sampled", 2)
    return {"Speedup from timer samples": row}


def compare_perf2bolt(workload: Workload) -> dict[str, Row]:
    if workload.name != "sqlite":
        return {}
    recorder, recording = workload.directory / "softlbr", workload.file(".lbr")
    subprocess.run(["gcc", "-O2", "-o", recorder, SAMPLES / "softlbr.c"], check=True)
    workload.train(wrapper=f"./softlbr -o {recording.name} -i 700 -n 2000 -r 500 --")
    ours = workload.run_tool("perf2bolt", ".lbr.fdata", "-p", recording)
    theirs = workload.run_tool(LLVM / "perf2bolt", ".llvm-lbr.fdata", "-p", recording)
    recording.unlink()
    row: Row = {"bolt-py": ours, "LLVM": theirs, "Ratios": ours.relative_to(theirs)}
    return {"Converting a million branch samples": row}


def run_races(tables: Tables, rounds: int) -> None:
    cores: SimpleQueue[int] = SimpleQueue()
    for core in sorted(os.sched_getaffinity(0))[:MAX_RACES]:
        cores.put(core)

    def settle(row: Row, column: str, race: Race) -> None:
        core = cores.get()
        try:
            row[column] = race.run(core, rounds)
        finally:
            cores.put(core)

    cells = [(row, *cell) for rows in tables.values() for row in rows for cell in row.items()]
    with ThreadPoolExecutor(cores.qsize()) as pool:
        for future in [pool.submit(settle, *cell) for cell in cells if isinstance(cell[2], Race)]:
            future.result()


def print_table(title: str, rows: list[Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] + ["---:"] * (len(columns) - 1)]
    lines += [[str(row.get(column, "")) for column in columns] for row in rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, required=True)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    workloads = [Workload(args.directory.resolve(), name) for name in args.workloads]
    kinds = dict.fromkeys(workload.kind for workload in workloads)
    subprocess.run([WORKLOADS / "build.sh", args.directory, *kinds], stdout=sys.stderr, check=True)
    parts: dict[str, Callable[[Workload], dict[str, Row]]] = dict(
        zip(PARTS, (compare_instrumented, compare_samples, compare_perf2bolt))
    )
    tables: Tables = {}
    for workload in workloads:
        if workload.name != workload.kind:
            source = workload.directory / workload.kind
            subprocess.run(["strip", "-o", workload.file(), source], check=True)
        for part in args.parts:
            for title, row in parts[part](workload).items():
                tables.setdefault(title, []).append({"Workload": f"`{workload.name}`", **row})
    run_races(tables, args.rounds)
    for title, rows in tables.items():
        print_table(title, rows)


if __name__ == "__main__":
    main()
