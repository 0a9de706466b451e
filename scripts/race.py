"""Print how much faster one program is than another: race.py BASELINE BINARY -- ARGS..."""

import os
import statistics
import subprocess
import sys

ROUNDS = 5


def race(programs: list[str], arguments: list[str]) -> list[float]:
    """CPU seconds of each. Sharing one core, they meet the same noise."""
    running = [subprocess.Popen([path, *arguments], stdout=subprocess.PIPE) for path in programs]
    outputs = {process.stdout.read() for process in running}
    endings = [os.wait4(process.pid, 0) for process in running]
    if len(outputs) > 1 or any(status for _, status, _ in endings):
        sys.exit("the programs behave differently")
    return [usage.ru_utime + usage.ru_stime for _, _, usage in endings]


def main() -> None:
    baseline, binary, _, *arguments = sys.argv[1:]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    times = [race([baseline, binary], arguments) for _ in range(ROUNDS)]
    ratios = sorted(before / after for before, after in times)
    print(f"speedup {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
