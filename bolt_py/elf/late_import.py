"""Importing LIEF in the middle of a run."""

import signal
from functools import cache
from importlib import import_module


@cache
def load_lief() -> None:
    """Before `import lief`, which aborts the process if a signal's handler raises meanwhile."""
    held = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        import_module("lief")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, held)
