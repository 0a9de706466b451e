"""What the three commands share: setting up the process, and turning failures into exit codes."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import FrameType

from bolt_py.cli.arguments import Arguments, UsageError, parse_arguments
from bolt_py.cli.console import Console
from bolt_py.cli.flags import Job
from bolt_py.errors import BoltError, TrainingError, UnsupportedError, VerificationError
from bolt_py.files import check_outputs

EXIT_CODES = {UsageError: 2, UnsupportedError: 3, VerificationError: 4, TrainingError: 5}
GC_THRESHOLD = 1_000_000  # The engine makes millions of objects, and hardly any cycles.
STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)
OUTPUT_FLAGS = ("o", "w", "report", "stats-json", "save-profile")
INPUT_FLAGS = ("data", "p", "check", "profiled-binary", "funcs-file", "skip-funcs-file")


class _Stopped(BaseException):
    """Raised by a signal, so that temporary files are removed on the way out."""


def run_command(
    program: str, usage: str, run: Callable[[Arguments, Console], None], words: Sequence[str] | None
) -> int:
    words = sys.argv[1:] if words is None else words
    _open_standard_streams()
    console = Console(program)
    try:
        with _process_settings():
            arguments = parse_arguments(words)
            console.quiet, console.verbose = arguments.switch("q"), arguments.switch("v")
            if arguments.switch("help") or not words:
                console.show(usage.splitlines())
                return 0 if words else EXIT_CODES[UsageError]
            if arguments.switch("version"):
                console.show([f"{program} (bolt-py) {_version()}"])
            else:
                run(arguments, console)
        return 0
    except BoltError as error:
        console.error(str(error))
        return EXIT_CODES.get(type(error), 1)
    except MemoryError:
        console.error("out of memory; -thread-count=1 needs the least")
        return 1
    except OSError as error:
        console.error(f"{error.filename or 'cannot write'}: {error.strerror or error}")
        _drop_unwritten_output()
        return 1
    except _Stopped as stop:
        console.error(f"stopped by {signal.Signals(stop.args[0]).name}")
        return 128 + int(stop.args[0])
    finally:
        console.close()


def begin_job(job: Job, arguments: Arguments, console: Console, with_o: bool = True) -> None:
    """Check the outputs before the long work, and name the flags that this job does not use."""
    unused = arguments.without_effect(job)
    unchecked = unused if with_o else [*unused, "-o"]
    outputs = [
        p for name in OUTPUT_FLAGS if f"-{name}" not in unchecked and (p := arguments.path(name))
    ]
    inputs = [path for name in INPUT_FLAGS for path in arguments.paths(name)]
    check_outputs(outputs, arguments.files + inputs)
    if os.path.realpath("/dev/stdout") in set(map(os.path.realpath, outputs)) - {os.devnull}:
        console.results = sys.stderr
    if unused:
        console.note(f"accepted without effect: {' '.join(unused)}")
    _import_numpy()


def _import_numpy() -> None:
    """OpenBLAS would start threads that we never use. A training command must not inherit this."""
    name = "OPENBLAS_NUM_THREADS"
    before, os.environ[name] = os.environ.get(name), "1"
    import_module("numpy")
    if before is None:
        del os.environ[name]
    else:
        os.environ[name] = before


def _version() -> str:
    from importlib.metadata import version

    return version("bolt-py")


@contextmanager
def _process_settings() -> Iterator[None]:
    def stop(number: int, _: FrameType | None) -> None:
        for each in STOPPING_SIGNALS:  # A second Ctrl-C must not cut the cleaning up short.
            if signal.getsignal(each) is stop:
                signal.signal(each, lambda *_: None)
        raise _Stopped(number)

    with ExitStack() as undo:
        for number in STOPPING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                undo.callback(signal.signal, number, signal.signal(number, stop))
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(GC_THRESHOLD)
        yield


def _open_standard_streams() -> None:
    """Python gives None for a stream that was closed, as by `2>&-`."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w"))


def _drop_unwritten_output() -> None:
    """Otherwise Python would try to write it again at exit, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
