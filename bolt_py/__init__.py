"""A post-link layout optimizer for x86-64 Linux ELF files. See docs/python-api.md.

The operations are imported on first use, since they bring in NumPy and capstone.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from bolt_py.errors import (
    BadInputError,
    BoltError,
    OutputError,
    TrainingError,
    UnsupportedError,
    VerificationError,
)
from bolt_py.options import AggregateOptions, InstrumentOptions, OptimizeOptions
from bolt_py.results import (
    AggregateResult,
    BlockGraph,
    BranchStatistics,
    CheckResult,
    Footprint,
    FunctionResult,
    InstrumentResult,
    MergeResult,
    OptimizeResult,
)

__all__ = [
    "AggregateOptions",
    "AggregateResult",
    "BadInputError",
    "BlockGraph",
    "BoltError",
    "BranchStatistics",
    "CheckResult",
    "Footprint",
    "FunctionResult",
    "InstrumentOptions",
    "InstrumentResult",
    "MeasureResult",
    "MergeResult",
    "OptimizeOptions",
    "OptimizeResult",
    "OutputError",
    "TrainingError",
    "UnsupportedError",
    "VerificationError",
    "aggregate",
    "check",
    "instrument",
    "measure",
    "merge",
    "optimize",
    "train_and_optimize",
]

_LAZY = {
    **dict.fromkeys(["aggregate", "check", "instrument", "merge", "optimize"], "pipeline"),
    **dict.fromkeys(["MeasureResult", "measure"], "training.speedup"),
    "train_and_optimize": "training.train",
}

if TYPE_CHECKING:
    from bolt_py.pipeline import aggregate, check, instrument, merge, optimize
    from bolt_py.training.speedup import MeasureResult, measure
    from bolt_py.training.train import train_and_optimize
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
