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
    ApplicationResult,
    BlockGraph,
    BranchStatistics,
    CheckResult,
    FileResult,
    FileTime,
    Footprint,
    FunctionResult,
    InstrumentResult,
    MeasureResult,
    MergeResult,
    OptimizeResult,
    OriginalPlace,
    TimeResult,
)

__all__ = [
    "AggregateOptions",
    "AggregateResult",
    "ApplicationResult",
    "BadInputError",
    "BlockGraph",
    "BoltError",
    "BranchStatistics",
    "CheckResult",
    "FileResult",
    "FileTime",
    "Footprint",
    "FunctionResult",
    "InstrumentOptions",
    "InstrumentResult",
    "MeasureResult",
    "MergeResult",
    "OptimizeOptions",
    "OptimizeResult",
    "OriginalPlace",
    "OutputError",
    "TimeResult",
    "TrainingError",
    "UnsupportedError",
    "VerificationError",
    "aggregate",
    "check",
    "find_hot_files",
    "instrument",
    "measure",
    "merge",
    "optimize",
    "optimize_application",
    "train_and_optimize",
    "translate",
]

_LAZY = {
    **dict.fromkeys(["instrument", "optimize"], "pipeline"),
    **dict.fromkeys(["check", "optimize_application"], "application.packages"),
    "find_hot_files": "application.hot_files",
    "aggregate": "conversion",
    "merge": "merging",
    "translate": "lookup",
    "measure": "application.speedup",
    "train_and_optimize": "application.train",
}

if TYPE_CHECKING:
    from bolt_py.application.hot_files import find_hot_files
    from bolt_py.application.packages import check, optimize_application
    from bolt_py.application.speedup import measure
    from bolt_py.application.train import train_and_optimize
    from bolt_py.conversion import aggregate
    from bolt_py.lookup import translate
    from bolt_py.merging import merge
    from bolt_py.pipeline import instrument, optimize
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
