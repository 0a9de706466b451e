"""The files that the benchmark compares, each made when it is first asked for.

What LLVM, the last release and perf make of a workload does not depend on this checkout, so it
is kept until the workload's bytes change. What this checkout makes is made once in each run.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from tool_cost import Cost, measure

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ROOT / "samples" / "workloads"
RELEASE = "50c0d72"
LLVM = Path("/usr/lib/llvm-22/bin")
LLVM_BASIC = ["-reorder-blocks=ext-tsp", "-reorder-functions=cdsort", "-split-functions"]
LLVM_BASIC += ["-split-all-cold", "-split-eh", "-dyno-stats"]
LLVM_FASTEST = [*LLVM_BASIC, "-icf=1", "-inline-all", "-inline-ap", "-peepholes=all"]
LLVM_FASTEST += ["-indirect-call-promotion=all", "-jump-tables=aggressive"]
LLVM_SMALLEST = [*LLVM_BASIC, "-use-old-text", "-no-huge-pages"]

# An output's suffix: the tool that writes it, the suffix of its profile, and its flags.
OUTPUTS: dict[str, tuple[str, str, list[str]]] = {
    ".bolt": ("ours", ".counts", []),
    ".bolt-10": ("ours", ".counts", ["-max-growth=10"]),
    ".bolt-15": ("ours", ".counts", ["-max-growth=15"]),
    ".sampled": ("ours", ".perf", []),
    ".crossed": ("ours", ".llvm-counts", []),
    ".release": ("release", ".release-counts", []),
    ".release-sampled": ("release", ".perf", []),
    ".llvm": ("llvm", ".llvm-counts", LLVM_BASIC),
    ".llvm-fastest": ("llvm", ".llvm-counts", LLVM_FASTEST),
    ".llvm-smallest": ("llvm", ".llvm-counts", LLVM_SMALLEST),
    ".llvm-sampled": ("llvm", ".llvm-samples", LLVM_BASIC),
}
INSTRUMENTED = {".inst": "ours", ".release-inst": "release", ".llvm-inst": "llvm"}
COUNTS = {".counts": ".inst", ".release-counts": ".release-inst", ".llvm-counts": ".llvm-inst"}
KEPT = (".release", ".llvm", ".perf")  # How the suffixes of the kept files start.


@cache
def bolt_command(tool: str, directory: Path) -> list[object]:
    if tool != "release":
        return ["bolt" if tool == "ours" else LLVM / "llvm-bolt"]
    source = directory / RELEASE
    if not source.is_dir():
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "bolt_py"])
        source.mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
    start = "from bolt_py.cli.bolt import main; raise SystemExit(main())"
    return ["env", f"PYTHONPATH={source}", sys.executable, "-P", "-c", start]


class Workload:
    def __init__(self, directory: Path, name: str, kept: tuple[str, ...] = KEPT) -> None:
        self.directory, self.name, self.kept = directory, name, kept
        self.kind = name.removesuffix("-stripped")
        self.made = {""}
        self.costs: dict[str, Cost] = {}
        if self.name != self.kind:
            subprocess.run(["strip", "-o", self.path(), directory / self.kind], check=True)
        self._forget_other_builds()

    def path(self, suffix: str = "") -> Path:
        return self.directory / (self.name + suffix)

    def file(self, suffix: str = "") -> Path:
        """The path, once the file is there."""
        path = self.path(suffix)
        if suffix not in self.made and not (suffix.startswith(self.kept) and path.exists()):
            self._make(suffix)
        return path

    def cost(self, suffix: str) -> Cost:
        """Always measured in this run, since times of different runs cannot be compared."""
        if suffix not in self.costs:
            self._make(suffix)
        return self.costs[suffix]

    def statistics(self, suffix: str) -> dict:
        self.file(suffix)
        return json.loads(self.path(suffix + ".json").read_text())

    def taken_branches(self, suffix: str) -> float:
        """Their change, as the tool itself reports it."""
        if OUTPUTS[suffix][0] != "llvm":
            found = self.statistics(suffix)
            return found["after"]["taken"] / found["before"]["taken"] - 1
        self.file(suffix)
        log = self.path(suffix + ".log").read_text()
        return float(re.findall(r": taken branches \((.*)%\)", log)[-1]) / 100

    def growth(self, suffix: str) -> float:
        """Of the stripped file."""
        sizes, stripped = [], self.path(".size")
        for path in self.file(), self.file(suffix):
            subprocess.run(["strip", "-o", stripped, path], capture_output=True, check=True)
            sizes.append(stripped.stat().st_size)
        stripped.unlink()
        return sizes[1] / sizes[0] - 1

    def train(self, suffix: str = "", wrapper: str = "") -> None:
        """`wrapper` is split at spaces, so it names files relative to the directory."""
        command = [WORKLOADS / "run.sh", self.directory, self.kind, self.file(suffix), "train"]
        environment = os.environ | {"WRAP": wrapper}
        subprocess.run(
            command, cwd=self.directory, env=environment, stdout=subprocess.DEVNULL, check=True
        )

    def run_tool(self, command: list[object], suffix: str, *arguments: object) -> Cost:
        """The output gets its name last, so that an interrupted run leaves none to be kept."""
        print(f"writing {self.name}{suffix}", file=sys.stderr)
        unfinished = self.path(suffix + ".unfinished")
        command = [*command, self.path(), "-o", unfinished, *arguments]
        self.costs[suffix] = measure(command, self.path(suffix + ".log"))
        unfinished.replace(self.path(suffix))
        return self.costs[suffix]

    def _make(self, suffix: str) -> None:
        if suffix in OUTPUTS:
            tool, profile, flags = OUTPUTS[suffix]
            if tool != "llvm":
                flags = [*flags, f"-stats-json={self.path(suffix + '.json')}"]
            command = bolt_command(tool, self.directory)
            self.run_tool(command, suffix, "-data", self.file(profile), *flags)
        elif suffix in INSTRUMENTED:
            command = bolt_command(INSTRUMENTED[suffix], self.directory)
            live = self.path(suffix + ".live")
            live.unlink(missing_ok=True)
            self.run_tool(command, suffix, "-instrument", f"-instrumentation-file={live}")
        elif suffix in COUNTS:
            live = self.path(COUNTS[suffix] + ".live")
            live.unlink(missing_ok=True)
            self.train(COUNTS[suffix])
            live.replace(self.path(suffix))  # Later runs must not add to it.
        elif suffix == ".perf":
            unfinished = self.path(".perf.unfinished")
            self.train(wrapper=f"perf record -q -N -e cpu-clock:u -F 20000 -o {unfinished.name} --")
            unfinished.replace(self.path(suffix))
        else:
            assert suffix == ".llvm-samples", suffix
            self.run_tool([LLVM / "perf2bolt"], suffix, "-ba", "-p", self.file(".perf"))
        self.made.add(suffix)

    def _forget_other_builds(self) -> None:
        stamp = self.path(".sha256")
        digest = hashlib.sha256(self.path().read_bytes()).hexdigest()
        if not stamp.exists() or stamp.read_text() != digest:
            for path in self.directory.glob(f"{self.name}.*"):
                path.unlink()
            stamp.write_text(digest)
