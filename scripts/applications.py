"""Optimize clang, PostgreSQL and three wheels with one command each, and check the outputs."""

import argparse
import json
import os
import re
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tool_cost

SAMPLES = Path(__file__).resolve().parent.parent / "samples"
LLVM, LIBRARIES = Path("/usr/lib/llvm-22"), Path("/usr/lib/x86_64-linux-gnu")
WHEELS = ("lxml", "pillow", "pydantic_core")
ROUNDS, TRANSACTIONS = 5, 10_000
# PostgreSQL refuses to run as root.
AS_SERVER: dict[str, Any] = {} if os.geteuid() else {"user": "nobody"}
Words = Sequence[object]


def run(*words: object, **options: Any) -> str:
    return subprocess.check_output([*map(str, words)], text=True, **options)


def optimize(source: Path, output: Path, *command: object) -> None:
    log, before = Path(f"{source.name}.log"), resource.getrusage(resource.RUSAGE_CHILDREN)
    flags = ["-o", output, "-report", f"{source.name}.html", "-stats-json", f"{source.name}.json"]
    cost = tool_cost.measure(["bolt", source, *flags, "--", *command], log)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    summary = log.read_text()
    print(f"{summary[summary.index('optimized   ') :]}cost: {cost}, {cpu_seconds:.0f} s of CPU")


def on_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def start(words: Words, **options: Any) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([*map(str, words)], preexec_fn=on_one_core, **options)


def cpu_seconds(process: "subprocess.Popen[bytes]") -> float:
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{process.args!r} failed")
    return usage.ru_utime + usage.ru_stime


def race(commands: Sequence[Words]) -> list[float]:
    """Sharing one core, the commands meet the same noise. They must print the same."""
    outputs = [tempfile.TemporaryFile() for _ in commands]  # noqa: SIM115
    running = [start(words, stdout=output) for words, output in zip(commands, outputs)]
    seconds = list(map(cpu_seconds, running))
    if len({os.pread(output.fileno(), 1 << 30, 0) for output in outputs}) > 1:
        sys.exit(f"the outputs differ: {commands}")
    return seconds


def print_speedup(name: str, time_both: Callable[[list[Any]], list[float]], *sides: Any) -> None:
    ratios = []
    for turn in range(ROUNDS):
        step = -1 if turn % 2 else 1
        before, after = time_both(list(sides)[::step])[::step]
        ratios.append(before / after)
    print(
        f"{name}: speedup {statistics.median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})\n"
    )


def compile_with(tree: Path, source: str, output: str = "-") -> list[object]:
    path = SAMPLES / "workloads" / "inputs" / source
    return [tree / "bin/clang++", "-std=c++17", "-O2", "-w", "-c", path, "-o", output]


def shares() -> None:
    command = compile_with(LLVM, "train.cpp", "/dev/null")
    recorder = "perf", "record", "-q", "-e", "cpu-clock", "-o", "perf.data", "--"
    print(run(*recorder, "bolt", "-stats-json=shares.json", "--", *command))  # One run for both.
    ours = json.loads(Path("shares.json").read_text())["files"]
    only = "--sort=comm,dso", "--comms=clang++", "--percentage=relative"
    report = run("perf", "report", "-q", "--stdio", *only, "-i", "perf.data")
    theirs = {name: share for share, name in re.findall(r"(\S+%) +(\S+)", report)}
    for file in ours[:3]:
        name = Path(file["path"]).name
        print(f"{name}: bolt {file['share']:.2%}, perf {theirs[name]}")


def clang() -> None:
    tree, fast = Path("clang").absolute(), Path("clang.bolt").absolute()
    shutil.copytree(LLVM / "lib/clang/22/include", tree / "lib/clang/22/include")
    (tree / "bin").mkdir()
    shutil.copy2(LLVM / "bin/clang", tree / "bin")
    for name in ("libclang-cpp.so.22.1", "libLLVM.so.22.1"):
        shutil.copy2(LIBRARIES / name, tree / "lib")
    (tree / "bin/clang++").symlink_to("clang")
    optimize(tree, fast, *compile_with(tree, "train.cpp", "/dev/null"))
    print_speedup("clang", race, compile_with(tree, "eval.cpp"), compile_with(fast, "eval.cpp"))


def postgresql() -> None:
    tree, fast = max(Path("/usr/lib/postgresql").iterdir()), Path("postgresql.bolt").absolute()
    optimize(tree, fast, SAMPLES / "applications/pgbench.sh", tree / "bin", TRANSACTIONS)
    print_speedup("postgresql", lambda trees: time_servers(trees, tree), tree, fast)
    run_regression_tests(fast, tree.name)


def server_directory(name: str) -> Path:
    directory = Path(tempfile.mkdtemp(prefix=name, dir=".")).absolute()
    if AS_SERVER:
        shutil.chown(directory, AS_SERVER["user"])
    return directory


def time_servers(trees: list[Path], original: Path) -> list[float]:
    """The CPU time of each server alone, for the same transactions from the original client."""
    places = [server_directory("cluster") for _ in trees]
    pgbench, quiet = original / "bin/pgbench", {"stderr": subprocess.DEVNULL, **AS_SERVER}

    def serve(tree: Path, place: Path) -> "subprocess.Popen[bytes]":
        words = [tree / "bin/postgres", "-D", place, "-k", place, "-h", "", "-F"]
        server = start(words, stderr=subprocess.PIPE, env={"LC_ALL": "C"}, **AS_SERVER)
        assert server.stderr and any(b"ready to accept" in line for line in server.stderr)
        return server

    def stop(server: "subprocess.Popen[bytes]") -> float:
        os.kill(server.pid, signal.SIGINT)
        return cpu_seconds(server)

    for place in places:
        run(original / "bin/initdb", "-D", place, "--no-sync", "--auth=trust", **quiet)
        server = serve(original, place)
        try:
            run(pgbench, "-h", place, "-i", "postgres", **quiet)
        finally:
            stop(server)
    servers = list(map(serve, trees, places))
    try:
        clients = [[pgbench, "-h", place, "-t", TRANSACTIONS, "postgres"] for place in places]
        for client in [start(words, stdout=subprocess.DEVNULL, **quiet) for words in clients]:
            cpu_seconds(client)
    finally:
        seconds = list(map(stop, servers))
    for place in places:
        shutil.rmtree(place)
    return seconds


def run_regression_tests(tree: Path, major: str) -> None:
    """The tests come from Debian's source package, and need one module built against headers."""
    place = server_directory("regress")
    version = run("dpkg-query", "-W", "-f=${Version}", f"postgresql-{major}")
    fetch_source(f"postgresql-{major}={version}", place)
    run("tar", "xf", *place.glob("*.orig.tar.*"), "--strip-components=1", "--wildcards",
        "*/src/test/regress", cwd=place)  # fmt: skip
    run("apt-get", "-qq", "download", f"postgresql-server-dev-{major}={version}", cwd=place)
    run("dpkg", "-x", *place.glob("*.deb"), place / "dev")
    tests = place / "src/test/regress"
    headers = place / f"dev/usr/include/postgresql/{major}/server"
    run("gcc", "-shared", "-fPIC", f"-I{headers}", tests / "regress.c", "-o", place / "regress.so")
    for module in ("autoinc.so", "refint.so"):
        shutil.copy(tree / "lib" / module, place)
    words = [f"--bindir={tree}/bin", f"--inputdir={tests}", f"--dlpath={place}"]
    words += [f"--schedule={tests}/parallel_schedule", f"--temp-instance={place}/instance"]
    pg_regress = tree / "lib/pgxs/src/test/regress/pg_regress"
    print(run(pg_regress, *words, cwd=place, **AS_SERVER).strip("=\n").splitlines()[-1])


def fetch_source(package: str, place: Path) -> None:
    """With lists of its own, since few systems have deb-src lines."""
    targets = run("apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE)", "Origin: Debian")
    lines = {f"deb-src {target} main\n" for target in targets.splitlines()}
    (place / "sources.list").write_text("".join(lines))
    (place / "lists/partial").mkdir(parents=True)
    settings = [f"Dir::Etc::SourceList={place}/sources.list", "Dir::Etc::SourceParts=-"]
    settings += [
        f"Dir::State::Lists={place}/lists",
        f"Dir::Cache={place}",
        "APT::Sandbox::User=root",
    ]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    run(*apt, "update")
    run(*apt, "source", "--download-only", package, cwd=place)


def wheels() -> None:
    pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    run(*pip, "install", "--target=tools", "uv", "typing_extensions")
    for name in WHEELS:
        run(*pip, "download", "--no-deps", "--only-binary=:all:", "-d", "wheels", name)
        (wheel,) = Path("wheels").glob(f"{name}-*.whl")
        fast, script = Path("dist", wheel.name), SAMPLES / f"applications/use_{name}.py"
        sites = [f"{name}-{kind}" for kind in ("original", "pip", "uv")]
        uses = [["env", f"PYTHONPATH={site}:tools", sys.executable, "-S", script] for site in sites]
        run(*pip, "install", "--no-deps", f"--target={sites[0]}", wheel)
        optimize(wheel, fast, *uses[0], "train")
        run(*pip, "install", "--no-deps", f"--target={sites[1]}", fast)
        uv = ["tools/bin/uv", "pip", "install", "-q", "--no-cache", "--python", sys.executable]
        run(*uv, "--no-deps", f"--target={sites[2]}", fast)
        race([[*use, "check"] for use in uses])
        print_speedup(name, race, [*uses[0], "eval"], [*uses[1], "eval"])


def main() -> None:
    parts = {part.__name__: part for part in (shares, clang, postgresql, wheels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {unknown.pop()}")
    directory = Path(tempfile.mkdtemp(prefix="applications-"))
    directory.chmod(0o755)  # For the server's user.
    os.chdir(directory)
    print(f"Outputs, logs and reports stay in {directory}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
