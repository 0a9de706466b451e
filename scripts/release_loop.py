"""Optimize a workload from a recording of its original, then again and again from a recording of
the last output, and print each output's speed over the first one's.

Outputs are stripped before they are recorded and converted, as if they had been shipped.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import bolt_py

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ROOT / "samples" / "workloads"
TIMER = "perf record -q -N -e cpu-clock:u -F 20000"


def train(args: argparse.Namespace, binary: Path, wrapper: str = "") -> None:
    command = [WORKLOADS / "run.sh", args.directory, args.name, binary, "train"]
    environment = os.environ | {"WRAP": wrapper}
    subprocess.run(command, env=environment, cwd=args.work, stdout=subprocess.DEVNULL, check=True)


def record(args: argparse.Namespace, binary: Path) -> Path:
    """Branch stacks are spread over the whole run, however long that takes."""
    recorder = TIMER
    if not args.timer:
        start = time.monotonic()
        train(args, binary)
        interval = max(1, round(1e6 * (time.monotonic() - start) / args.stacks))
        recorder = f"taskset -c {max(os.sched_getaffinity(0))} ./softlbr -i {interval}"
    train(args, binary, f"{recorder} -o perf.data --")
    return Path(args.work / "perf.data")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the OUTDIR given to workloads/build.sh")
    parser.add_argument("name", help="the workload")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "release-loop")
    parser.add_argument("--timer", action="store_true", help="timer samples, not branch stacks")
    parser.add_argument("--stacks", type=int, default=10_000, help="about how many to record")
    parser.add_argument("--releases", type=int, default=3, help="turns of the loop")
    parser.add_argument("--rounds", type=int, default=6, help="timed runs of each output")
    args = parser.parse_args()
    args.directory, args.work = args.directory.resolve(), args.work.resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    recorder = ROOT / "samples" / "softlbr.c"
    subprocess.run(["gcc", "-O2", recorder, "-o", args.work / "softlbr"], check=True)

    original = shipped = args.directory / args.name
    outputs = [args.work / f"{args.name}.{number}" for number in range(args.releases + 1)]
    for output in outputs:
        profile = Path(f"{output}.fdata")
        converted = bolt_py.aggregate(shipped, [record(args, shipped)], profile)
        result = bolt_py.optimize(original, profile, output)
        subprocess.run(["strip", output], check=True)
        print(
            f"{output.name}: {converted.samples} samples of {shipped.name}, "
            f"{converted.mismatching} traces mismatching, {result.stale_share:.2%} stale, "
            f"{result.functions_moved} functions moved, {result.calls_inlined} calls inlined",
            flush=True,
        )
        shipped = output
    race = [sys.executable, WORKLOADS / "speedup.py", args.directory, args.name, *outputs]
    subprocess.run([*race, "-n", str(args.rounds)], check=True)


if __name__ == "__main__":
    main()
