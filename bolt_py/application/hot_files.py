"""Where a command's time goes, and which `bolt` commands would shorten it."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from bolt_py.application.launch import Command, Launch, as_words
from bolt_py.application.usage import Usage, observe
from bolt_py.elf.refusals import read_input
from bolt_py.errors import BoltError, TrainingError
from bolt_py.results import TimeResult
from bolt_py.workers import Progress, Workers

WORTHWHILE_SHARE = 0.05
MIN_SAMPLES = 200
LOOP_LINES, LOOP_SHARE, LINE_BITS = 32, 0.95, 6
# Directories that many applications share. Nobody wants a copy of one.
SHARED = re.compile(
    r"/[^/]*|/home/[^/]+|/var/tmp|(/usr(/local)?)?(/s?bin|/lib\w*(/.*-linux-\w+)?)?"
)
SYSTEM_RUNTIME = re.compile(
    r"(/usr)?/lib\w*(/.*-linux-\w+)?/(ld-.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)[-.].*)"
)


def find_hot_files(command: Command, *, progress: Progress | None = None) -> TimeResult:
    """Run `command` once, as it is, and give each file's share of its CPU time."""
    words = as_words(command)
    workers = Workers(1, progress)
    workers.report("Running", 0, 1)
    usage = observe(Launch(words))
    workers.report("Running", 1, 1)
    if usage.ending.status:
        raise TrainingError(f"the command {usage.ending}")
    time, chosen, notes = usage.summarize(), [], []
    for file in time.files:
        if file.share is None and SYSTEM_RUNTIME.fullmatch(file.path):
            continue
        if file.share is None or file.share >= WORTHWHILE_SHARE:
            if objection := _find_objection(file.path):
                notes.append(objection)
            elif file.share is not None or not SHARED.fullmatch(os.path.dirname(file.path)):
                chosen.append(Path(file.path))
    notes += [
        f"{path}: its time is in a few small loops, so expect little or no gain"
        for path in chosen
        if _lives_in_loops(usage, path)
    ]
    if not time.refusal and time.samples < MIN_SAMPLES:
        notes.append("the command is too short for these shares to mean much")
    commands = tuple(
        ("bolt", _shorten(path), "-o", f"{path.name}.bolt", "--", *words) for path in _group(chosen)
    )
    return replace(time, commands=commands, notes=tuple(notes), warnings=usage.warnings)


def _find_objection(path: str) -> str:
    if SYSTEM_RUNTIME.fullmatch(path):
        return f"{path}: the system's own runtime, which an application does not ship"
    try:
        read_input(path)
    except BoltError as error:
        return str(error)
    return ""


def _lives_in_loops(usage: Usage, path: Path) -> bool:
    lines = Counter[int]()
    for offset, count in usage.samples_in([path]).items():
        lines[offset >> LINE_BITS] += count
    hottest = sum(count for _, count in lines.most_common(LOOP_LINES))
    return lines.total() >= MIN_SAMPLES and hottest >= LOOP_SHARE * lines.total()


def _group(files: list[Path]) -> list[Path]:
    """The one tree that holds those which are installed together, and the other files."""
    loose = [file for file in files if SHARED.fullmatch(str(file.parent))]
    together = [file for file in files if file not in loose]
    if len(together) < 2:
        return files
    tree = Path(os.path.commonpath(together))
    if re.fullmatch(r"s?bin|lib\w*", tree.name) and _is_own_directory(tree.parent):
        tree = tree.parent  # What finds them is likely to be next door.
    return [tree, *loose] if _is_own_directory(tree) else files


def _is_own_directory(path: Path) -> bool:
    return not SHARED.fullmatch(str(path)) and not Path.cwd().is_relative_to(path)


def _shorten(path: Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-", "@")) else relative
