"""Fuzz each parser with atheris, starting from sound inputs."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["bolt_py"], exclude=["bolt_py.layout"]):
    from damage import FORMATS, Samples

    from bolt_py.errors import BoltError

PARSERS = [name for name in FORMATS if name != "elf"]
LIMITS = ["-timeout=60", "-rss_limit_mb=2048", "-max_len=8192"]


def fuzz(parse: Callable[[bytes], object], corpus: Path, flags: list[str]) -> bool:
    """libFuzzer ends its process, so each run gets its own."""

    def test_one_input(data: bytes) -> None:
        with contextlib.suppress(BoltError):
            parse(data)

    if not (child := os.fork()):
        try:
            atheris.Setup([sys.argv[0], str(corpus), *flags], test_one_input)
            atheris.Fuzz()
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/fuzz parsers", description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(PARSERS))
    parser.add_argument("--seconds", type=int, default=300, help="for each parser")
    parser.add_argument("--keep", type=Path, required=True, help="for corpora and failing inputs")
    options = parser.parse_args()
    if unknown := set(options.formats) - set(PARSERS):
        parser.error(f"unknown format {unknown.pop()}")
    failed = False
    with tempfile.TemporaryDirectory() as directory:
        samples = Samples(Path(directory))
        for name in options.formats or PARSERS:
            form, corpus = samples.formats[name], options.keep / f"{name}-corpus"
            corpus.mkdir(parents=True, exist_ok=True)
            for number, seed in enumerate(form.seeds):
                (corpus / f"seed-{number}").write_bytes(seed)
            flags = [*LIMITS, f"-max_total_time={options.seconds}"]
            clean = fuzz(form.parse, corpus, [*flags, f"-artifact_prefix={options.keep}/{name}-"])
            print(f"{name}: {'clean' if clean else 'failed'}", flush=True)
            failed |= not clean
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
