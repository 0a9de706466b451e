"""The wall time and peak memory of a command, its worker processes included."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

INTERVAL = 0.1


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:,.0f} MB"

    def relative_to(self, other: "Cost") -> str:
        return f"{self.seconds / other.seconds:.2f}, {self.megabytes / other.megabytes:.2f}"


def measure(command: list[object], log: Path) -> Cost:
    """Memory is the larger of one process's peak and the sampled sum over all of them."""
    sums, ended = [0], threading.Event()

    def watch() -> None:
        while not ended.wait(INTERVAL):
            with suppress(OSError):  # A worker has just ended.
                sums.append(_sum_kilobytes(process.pid))

    with log.open("w") as output:
        start = time.perf_counter()
        process = subprocess.Popen([*map(str, command)], stdout=output, stderr=output)
        threading.Thread(target=watch, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    ended.set()
    if status:
        sys.exit(f"{command[0]} failed; see {log}")
    return Cost(seconds, max(usage.ru_maxrss, *sums) * 1024 / 1e6)


def _sum_kilobytes(pid: int) -> int:
    """A page that forked processes share counts once."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    if not children:
        return 0
    text = "".join(Path(f"/proc/{each}/smaps_rollup").read_text() for each in (pid, *children))
    return sum(map(int, re.findall(r"^Pss: +(\d+)", text, re.M)))
