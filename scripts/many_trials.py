"""Run many trials in a few processes, print those that fail, and keep their files."""

import argparse
import multiprocessing
import resource
import shutil
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from trial import runner

from bolt_py.errors import BoltError

Attempt = Callable[[Path], Counter[str]]
"""Works in the directory that it is given. It raises if it fails, and returns what it covered."""


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--jobs", metavar="N", type=int, default=1)
    parser.add_argument("--keep", metavar="DIR", type=Path, help="for the files of failed trials")
    return parser


def run_all(attempts: Sequence[tuple[str, Attempt]], args: argparse.Namespace) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    covered: Counter[str] = Counter()
    failed = 0
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        for (name, _), found in zip(attempts, pool.map(partial(_attempt, args.keep), attempts)):
            if isinstance(found, str):
                failed += 1
                print(f"{name}: {found}", flush=True)
            else:
                covered += found
    print(*(f"{what}={count}" for what, count in sorted(covered.items())))
    print(f"total={len(attempts)} failed={failed}")
    return 1 if failed else 0


def _attempt(keep: Path | None, named: tuple[str, Attempt]) -> Counter[str] | str:
    name, attempt = named
    with tempfile.TemporaryDirectory(prefix="trial-") as work:
        try:
            return attempt(Path(work))
        except runner.Stop as stop:
            failure = f"{stop.verdict.value}: {stop}"
        except BoltError as error:
            failure = f"refused: {error}"
        except Exception:
            failure = f"crashed: {traceback.format_exc(limit=-3)}"
        if keep:
            shutil.copytree(work, keep / name, dirs_exist_ok=True)
        return failure
