"""Compare bolt-py with LLVM BOLT 22 and with its own last release, and print Markdown.

Every workload is profiled on `train` and measured on `eval`.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from benchmark_files import KEPT, LLVM, RELEASE, ROOT, WORKLOADS, Workload
from growth import SHAPES, measure_growth

WITH_RELOCATIONS = ("sqlite", "python", "llc", "openssl", "throw")  # LLVM refuses the others.
NAMES = (*WITH_RELOCATIONS, "llc-stripped", "cc1plus", "python-stock", "perl-stock", "ruff")
MAX_RACES = 4
STARTS = 1000
BASELINES = {
    ".llvm-fastest": "LLVM's fastest",
    ".llvm-smallest": "LLVM's smallest",
    ".release": f"the output of commit {RELEASE}",
    ".release-sampled": "the same, from the same recording",
}
# Workload, what is special about the run, baseline, output, least speed, most growth.
GOALS = (
    ("llc", "", ".llvm-fastest", ".bolt", 1.03, 0.15),
    ("sqlite", "", ".llvm-fastest", ".bolt", 1.005, 0.45),
    ("llc", ", `-max-growth=10`", ".llvm-smallest", ".bolt-10", 1.0, 0.10),
    ("sqlite", ", `-max-growth=15`", ".llvm-smallest", ".bolt-15", 0.98, 0.15),
    ("cc1plus", "", ".release", ".bolt", 1.025, 0.15),
    ("ruff", "", ".release", ".bolt", 1.02, 0.15),
    ("llc", ", timer samples", ".release-sampled", ".sampled", 1.04, None),
    ("cc1plus", ", timer samples", ".release-sampled", ".sampled", 1.025, None),
)
LEAST_SPEED = 0.997  # Against the original, of every output that has no goal of its own.
LLVM_BEST = ("sqlite", "llc")
AGAINST_RELEASE = ("sqlite", "python", "llc", "cc1plus", "ruff")


@dataclass(frozen=True)
class Race:
    """A cell that is measured last, so that no tool is timed beside it."""

    workload: Workload
    baseline: Path
    binary: Path
    rounds: int = 0

    def run(self, core: int, rounds: int) -> str:
        command = ["taskset", "-c", core, WORKLOADS / "speedup.py", self.workload.directory]
        command += [self.workload.kind, self.baseline, self.binary, "-n", self.rounds or rounds]
        line = subprocess.check_output([*map(str, command)], text=True)
        print(f"{line.strip()} against {self.baseline.name}", file=sys.stderr)
        return line.strip().split(maxsplit=2)[2]


def race(workload: Workload, baseline: str, binary: str, rounds: int = 0) -> Race:
    return Race(workload, workload.file(baseline), workload.file(binary), rounds)


Row = dict[str, object]  # A list of races stands for the slowest of them.
Rows = Iterator[tuple[str, Row]]  # Each with the title of its table.
Workloads = dict[str, Workload]


def goals(workloads: Workloads) -> Rows:
    for name, remark, baseline, output, speed, growth in GOALS:
        if workload := workloads.get(name):
            row: Row = {"Workload": f"`{name}`{remark}", "Baseline": BASELINES[baseline]}
            row["Speed"] = race(workload, baseline, output)
            row["Growth, stripped"] = f"{workload.growth(output):.1%}"
            yield "Goals", row | {"Goal": f"{speed:.3f}" + (f", {growth:.0%}" if growth else "")}


def other_goals(workloads: Workloads) -> Rows:
    listed = {(name, output) for name, _, _, output, _, _ in GOALS}
    races = [
        race(workload, "", output)
        for name, workload in workloads.items()
        for output in (".bolt", ".sampled")[: 1 + (name == workload.kind)]
        if (name, output) not in listed
    ]
    if races:
        row: Row = {"Workload": "Every other workload, either profile", "Baseline": "the original"}
        yield "Goals", row | {"Speed": races, "Goal": LEAST_SPEED}


def for_each(rows_of: Callable[[Workload], Rows]) -> Callable[[Workloads], Rows]:
    def part(workloads: Workloads) -> Rows:
        for name, workload in workloads.items():
            for title, row in rows_of(workload):
                yield title, {"Workload": f"`{name}`", **row}

    return part


def counted(workload: Workload) -> Rows:
    speed: Row = {"Against the original": race(workload, "", ".bolt")}
    layout: Row = {"Profile moved": f"{workload.statistics('.bolt')['coverage']:.1%}"}
    layout["Taken branches"] = f"{workload.taken_branches('.bolt'):+.0%}"
    layout["Stripped size"] = f"{workload.growth('.bolt'):+.1%}"
    if workload.name in AGAINST_RELEASE:
        speed[f"Against commit {RELEASE}"] = race(workload, ".release", ".bolt")
    if workload.name in WITH_RELOCATIONS:
        speed["Against LLVM's basic"] = race(workload, ".llvm", ".bolt")
        speed["From LLVM's profile, against the original"] = race(workload, "", ".crossed")
        layout["LLVM: taken branches"] = f"{workload.taken_branches('.llvm'):+.0%}"
        layout["LLVM's basic: size"] = f"{workload.growth('.llvm'):+.1%}"
    if workload.name in LLVM_BEST:
        for suffix in (".llvm-fastest", ".llvm-smallest"):
            layout[f"{BASELINES[suffix]}: size"] = f"{workload.growth(suffix):+.1%}"
    yield "Speedup from instrumentation", speed
    yield "Layout and size", layout


def sampled(workload: Workload) -> Rows:
    if workload.name == workload.kind:
        row: Row = {"bolt-py": race(workload, "", ".sampled")}
        row["Profile moved"] = f"{workload.statistics('.sampled')['coverage']:.1%}"
        if workload.name in WITH_RELOCATIONS:
            row["LLVM"] = race(workload, "", ".llvm-sampled", 2)
        yield "Speedup from timer samples", row


def optimizing(workload: Workload) -> Rows:
    ours = workload.cost(".bolt")
    row: Row = {"bolt-py": ours}
    if workload.name in WITH_RELOCATIONS:
        theirs = workload.cost(".llvm")
        row |= {"LLVM's basic": theirs, "Ratios to LLVM": ours.relative_to(theirs)}
    if workload.name in AGAINST_RELEASE:
        theirs = workload.cost(".release")
        row |= {f"Commit {RELEASE}": theirs, "Ratios to that commit": ours.relative_to(theirs)}
    yield "Optimizing", row


def instrumenting(workload: Workload) -> Rows:
    ours = workload.cost(".inst")
    cost: Row = {"bolt-py": ours}
    slowdown: Row = {"bolt-py": race(workload, ".inst", "", 2)}
    if workload.name in WITH_RELOCATIONS:
        theirs = workload.cost(".llvm-inst")
        cost |= {"LLVM": theirs, "Ratios": ours.relative_to(theirs)}
        slowdown["LLVM"] = race(workload, ".llvm-inst", "", 1)
    yield "Instrumenting", cost
    yield "Slowdown while instrumented", slowdown


def start_up(workload: Workload) -> Rows:
    """Medians of CPU time over many starts, taken in turns."""
    if workload.name != "ruff":
        return
    columns = {"Original": "", f"Commit {RELEASE}": ".release", "bolt-py": ".bolt"}
    times: dict[str, list[float]] = {column: [] for column in columns}
    for _ in range(STARTS):
        for column, suffix in columns.items():
            command = [workload.file(suffix), "--version"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{command[0]} --version failed")
            times[column].append(usage.ru_utime + usage.ru_stime)
    row: Row = {column: f"{1000 * statistics.median(times[column]):.3f} ms" for column in columns}
    yield "Start-up, with `--version`", row


def converting(workload: Workload) -> Rows:
    if workload.name != "sqlite":
        return
    recorder, recording = workload.directory / "softlbr", workload.path(".lbr")
    subprocess.run(["gcc", "-O2", "-o", recorder, ROOT / "samples" / "softlbr.c"], check=True)
    workload.train(wrapper=f"./softlbr -o {recording.name} -i 700 -n 2000 -r 500 --")
    ours = workload.run_tool(["perf2bolt"], ".lbr.fdata", "-p", recording)
    theirs = workload.run_tool([LLVM / "perf2bolt"], ".lbr.llvm-fdata", "-p", recording)
    recording.unlink()
    row: Row = {"bolt-py": ours, "LLVM": theirs, "Ratios": ours.relative_to(theirs)}
    yield "Converting a million branch samples", row


def baselines(workloads: Workloads) -> Rows:
    """Only makes the files that the goals are measured against, for later runs."""
    for name, _, baseline, _, _, _ in GOALS:
        if workload := workloads.get(name):
            growth = f"{workload.growth(baseline):.1%}"
            yield "Baselines", {"File": f"`{name}{baseline}`", "Growth, stripped": growth}


# The tools are timed first, so that the other parts find their outputs.
PARTS: dict[str, Callable[[Workloads], Rows]] = {
    "instrumenting": for_each(instrumenting),
    "optimizing": for_each(optimizing),
    "baselines": baselines,
    "goals": goals,
    "other-goals": other_goals,
    "counted": for_each(counted),
    "sampled": for_each(sampled),
    "start-up": for_each(start_up),
    "converting": for_each(converting),
}
ALL_PARTS = [*PARTS, "growth"]


def run_races(rows: list[Row], rounds: int) -> None:
    """Put the results in the place of the races, running each race once."""
    cores: SimpleQueue[int] = SimpleQueue()
    for core in sorted(os.sched_getaffinity(0))[:MAX_RACES]:
        cores.put(core)

    def run(race: Race) -> str:
        core = cores.get()
        try:
            return race.run(core, rounds)
        finally:
            cores.put(core)

    cells = [
        (row, column, cell if isinstance(cell, list) else [cell])
        for row in rows
        for column, cell in row.items()
        if isinstance(cell, Race | list)
    ]
    races = list(dict.fromkeys(race for _, _, own in cells for race in own))
    with ThreadPoolExecutor(cores.qsize()) as pool:
        results = dict(zip(races, pool.map(run, races)))
    for row, column, own in cells:
        slowest = min(own, key=lambda race: float(results[race].split()[0]))
        which = f", `{slowest.binary.name}`" if isinstance(row[column], list) else ""
        row[column] = results[slowest] + which


def print_table(title: str, rows: list[Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] + ["---:"] * (len(columns) - 1)]
    lines += [[str(row.get(column, "")) for column in columns] for row in rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--directory", type=Path, required=True, help="for all files; later runs reuse some")
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--parts", nargs="+", choices=ALL_PARTS, default=[p for p in ALL_PARTS if p != "baselines"])
    add("--shapes", nargs="+", choices=SHAPES, default=SHAPES, help="for the part `growth`")
    add("--rounds", type=int, default=6)
    add("--keep-counts", action="store_true", help="reuse bolt-py's counts from an earlier run")
    return parser


def main() -> None:
    args = make_parser().parse_args()
    directory, workloads = args.directory.resolve(), {}
    if parts := [part for name, part in PARTS.items() if name in args.parts]:
        kinds = dict.fromkeys(name.removesuffix("-stripped") for name in args.workloads)
        subprocess.run([WORKLOADS / "build.sh", directory, *kinds], stdout=sys.stderr, check=True)
        kept = (*KEPT, ".counts") if args.keep_counts else KEPT
        workloads = {name: Workload(directory, name, kept) for name in args.workloads}
    rows = [row for part in parts for row in part(workloads)]
    if "growth" in args.parts:
        rows += [("Ten times the input", measure_growth(shape)) for shape in args.shapes]
    run_races([row for _, row in rows], args.rounds)
    for title in dict.fromkeys(title for title, _ in rows):
        print_table(title, [row for own, row in rows if own == title])


if __name__ == "__main__":
    main()
