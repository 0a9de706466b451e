"""What each operation reports. Later releases may add fields."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class AggregateResult:
    samples: int
    entries: int
    """Branch entries in the binary's processes."""
    ignored: int
    """Samples of other processes."""
    traces: int
    mismatching: int
    """Traces that do not fit the binary's code."""
    out_of_range: int
    """Traces, or samples without branch stacks, that lie outside its functions."""
    has_branches: bool
    records: int
    """Lines of fdata, or functions or contexts of a sample profile."""
    wrapped_share: float | None = None
    """Of a sample profile's counts, the share on line offsets that wrapped around."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class BlockGraph:
    """A function's blocks. Edges and the new order refer to them by index."""

    blocks: tuple[tuple[int, int, int], ...]
    """Address, size and count."""
    edges: tuple[tuple[int, int, int], ...]
    """Source, target and count."""
    hot_order: tuple[int, ...]
    cold_order: tuple[int, ...]
    """Blocks that are in neither order stay in the old body."""


@dataclass(frozen=True, kw_only=True)
class FunctionResult:
    name: str
    address: int
    size: int
    share: float = 0.0
    """Of the profile's counts."""
    moved_bytes: int = 0
    new_address: int | None = None
    reason: str = ""
    """Why it was left alone; empty if it moved."""
    graph: BlockGraph | None = None


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    instructions: int
    patches: int


@dataclass(frozen=True, kw_only=True)
class InstrumentResult:
    functions: int
    counters: int
    counter_file: str
    left_alone: tuple[FunctionResult, ...]
    checked: CheckResult | None = None
    uncounted_share: float = 0.0
    """The share of the code's bytes that is not counted."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class MergeResult:
    files: int
    records: int
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class BranchStatistics:
    """What the profiled run executes in the functions that were lifted. Calls are not branches."""

    instructions: int
    conditional: int
    taken_conditional: int
    unconditional: int
    indirect: int
    calls: int

    @property
    def taken(self) -> int:
        return self.taken_conditional + self.unconditional + self.indirect


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """How many of each hold 99% of the executed bytes."""

    cache_lines: int
    pages: int


@dataclass(frozen=True, kw_only=True)
class FileTime:
    path: str
    share: float | None
    """Of the command's CPU time. None for a library where the kernel allows no samples."""
    is_input: bool = False
    """It is the binary that was given, or a file of the tree or the wheel."""


@dataclass(frozen=True, kw_only=True)
class TimeResult:
    """Where the CPU time of a command went, with that of every process that it started."""

    cpu_seconds: float
    samples: int
    refusal: str
    """Why the kernel gave no samples. A program's share then includes its libraries'."""
    files: tuple[FileTime, ...]
    """All that were loaded, hottest first."""
    kernel_share: float
    jit_share: float
    input_share: float | None = None
    commands: tuple[tuple[str, ...], ...] = ()
    """From `find_hot_files`: the commands that would optimize the files that are worth it."""
    notes: tuple[str, ...] = ()
    """Likewise: why a hot file is not among those, or will gain little."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class OptimizeResult:
    functions: tuple[FunctionResult, ...]
    """All that have a profile, hottest first."""
    functions_moved: int
    bytes_moved: int
    coverage: float
    """The share of the profile's counts that lies in moved functions."""
    stale_share: float
    """The share that does not fit this binary."""
    estimated: bool
    """The counts were inferred from samples without branch stacks."""
    before: BranchStatistics
    after: BranchStatistics
    footprint_before: Footprint
    footprint_after: Footprint
    input_size: int
    output_size: int
    checked: CheckResult
    calls_inlined: int = 0
    """The number of call sites that now hold their callee's code."""
    stripped_growth: float = 0.0
    """The share by which the output is larger than the input, with both stripped."""
    exact_share: float | None = None
    """With `profiled_binary`, the share of the profile's counts in code that is the same."""
    loose_share: float | None = None
    """The share in code that is alike."""
    lost_share: float | None = None
    """The share in code that has no counterpart."""
    uncounted_share: float = 0.0
    """The share of the code's bytes that had no counters, and so is missing from the profile."""
    uncounted_time: float | None = None
    """After a training run, the share of the file's time that was spent in that code."""
    time: TimeResult | None = None
    """Of the training run, in which this file was slowed down by its counters."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FileResult:
    name: str
    """Its path within the tree or the wheel."""
    share: float | None = None
    """Of the training command's CPU time, if that was sampled."""
    result: OptimizeResult | None = None
    reason: str = ""
    """Why it was only copied; empty if it was optimized."""


@dataclass(frozen=True, kw_only=True)
class ApplicationResult:
    output: str
    files: tuple[FileResult, ...]
    """The ELF files that ran or have a profile, hottest first."""
    files_unused: int
    """The number of the others."""
    time: TimeResult | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class MeasureResult:
    speedup: float
    """The median, over pairs of runs, of the original's CPU time divided by the copy's."""
    low: float
    """With `high`, a 95% confidence interval. There is a gain if this is above 1."""
    high: float
    pairs: int
    seconds_before: float
    seconds_after: float
    output_compared: bool
    """False if the original's own output differs from run to run."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class OriginalPlace:
    address: int
    """In the original file."""
    function: str
    """Empty if neither a symbol nor an FDE covers the address."""
    offset: int
    moved: bool
    """The address that was asked for lies in new code."""
    as_return_address: "OriginalPlace | None" = None
    """Where the original returns to, if the address follows a call and that is another place."""
