"""Put damaged inputs through whole operations, under a cap on memory and time."""

import argparse
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from damage import FORMATS, Samples

from bolt_py.errors import BoltError

MAX_MEMORY = 2 << 30
MAX_CPU_SECONDS, MAX_WALL_SECONDS = 10, 300
INPUTS_PER_PROCESS = 100
ACCEPTED, REFUSED, TRACEBACK = OUTCOMES = "accepted", "refused", "traceback"


def attempt(use: Callable[[bytes], object], data: bytes) -> str:
    """The timers have no handler, so they also end a loop inside a C library."""
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    signal.alarm(MAX_WALL_SECONDS)
    try:
        use(data)
    except BoltError:
        return REFUSED
    except Exception:
        traceback.print_exc(limit=-4)
        return TRACEBACK
    return ACCEPTED


def attempt_in_child(use: Callable[[bytes], object], inputs: list[bytes]) -> list[str]:
    """The outcomes, up to that of the first input that ends the process."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            warnings.simplefilter("error", RuntimeWarning)  # NumPy's word for an overflow.
            for data in inputs:
                os.write(writing, bytes([OUTCOMES.index(attempt(use, data))]))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        outcomes = [OUTCOMES[number] for number in pipe.read()]
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if len(outcomes) < len(inputs):
        is_hang = -status in (signal.SIGPROF, signal.SIGALRM)
        outcomes.append("hang" if is_hang else f"signal {-status}" if status < 0 else "exit")
    return outcomes


def try_format(samples: Samples, name: str, count: int, seed: int, keep: Path) -> bool:
    form, tally = samples.formats[name], Counter[str]()
    while (done := tally.total()) < count:
        numbers = range(done, min(count, done + INPUTS_PER_PROCESS))
        generators = (random.Random(f"{name} {seed} {number}") for number in numbers)
        inputs = [form.damage(rng.choice(form.seeds), rng) for rng in generators]
        for number, data, outcome in zip(numbers, inputs, attempt_in_child(form.use, inputs)):
            tally[outcome] += 1
            if outcome not in (ACCEPTED, REFUSED):
                path = keep / f"{name}-{seed}-{number}"
                path.write_bytes(data)
                print(f"{path}: {outcome}", flush=True)
    print(f"{name}:", ", ".join(f"{n} {outcome}" for outcome, n in tally.items()), flush=True)
    return tally.keys() <= {ACCEPTED, REFUSED}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/fuzz damaged", description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument("--count", type=int, default=2000, help="inputs for each format")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, required=True, help="where failing inputs go")
    options = parser.parse_args()
    if unknown := set(options.formats) - set(FORMATS):
        parser.error(f"unknown format {unknown.pop()}")
    options.keep.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        samples = Samples(Path(directory))
        clean = [
            try_format(samples, name, options.count, options.seed, options.keep)
            for name in options.formats or FORMATS
        ]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
