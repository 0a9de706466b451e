"""Every flag: its spellings, its value, and the jobs in which it has an effect."""

import enum
from collections.abc import Mapping
from typing import NamedTuple


class Job(enum.Flag):
    NONE = 0
    OPTIMIZE = enum.auto()
    TRAIN = enum.auto()
    INSTRUMENT = enum.auto()
    AGGREGATE = enum.auto()
    CHECK = enum.auto()
    MERGE = enum.auto()
    WATCH = enum.auto()
    TRANSLATE = enum.auto()
    LAYOUT = OPTIMIZE | TRAIN
    ON_CODE = LAYOUT | INSTRUMENT | AGGREGATE | CHECK
    ALL = ON_CODE | MERGE | WATCH | TRANSLATE


class Flag(NamedTuple):
    spelling: str
    """Its names, then `=VALUE` if it needs a value. One that does not is a switch."""
    jobs: Job = Job.NONE
    meaning: str = ""
    choices: Mapping[str, str] | None = None
    """What each accepted value stands for."""

    @property
    def names(self) -> list[str]:
        return self.spelling.partition("=")[0].split()

    @property
    def placeholder(self) -> str:
        return self.spelling.partition("=")[2]


def _choices(*groups: str) -> dict[str, str]:
    """In each group, all words stand for the first."""
    return {word: group.split()[0] for group in groups for word in group.split()}


_OFF, _ON = "0 false False FALSE", "1 true True TRUE"
BOOLEAN = _choices(_OFF, _ON)
_LEVEL = _choices(_OFF, f"{_ON} 2 3")

FLAGS = (
    Flag("o=FILE", Job.ON_CODE & ~Job.CHECK | Job.MERGE, "The output"),
    Flag(
        "data b=FILE",
        Job.OPTIMIZE,
        "The profile: fdata, a counter file, perf.data, or a tree's saved one",
    ),
    Flag(
        "save-profile=FILE",
        Job.TRAIN,
        "Keep the training run's profile: fdata, or a ZIP file of fdata for a tree or a wheel",
    ),
    Flag("measure", Job.TRAIN, "Then time the command on the input and on the output"),
    Flag(
        "reorder-blocks=ORDER",
        Job.LAYOUT,
        "`ext-tsp` (the default) or `none`. `cache`, `cache+`, `normal` and `branch-predictor` "
        "mean `ext-tsp`",
        _choices("ext-tsp cache cache+ normal branch-predictor", "none"),
    ),
    Flag(
        "reorder-functions=ORDER",
        Job.LAYOUT,
        "`cdsort` (the default, also `hfsort+`), `c3` (also `hfsort`), `exec-count` or `none`",
        _choices("cdsort hfsort+", "c3 hfsort", "exec-count", "none"),
    ),
    Flag("split-functions", Job.LAYOUT, "Keep blocks that never ran apart. On by default", _LEVEL),
    Flag("split-all-cold", Job.LAYOUT, "Even the smallest of them. On by default"),
    Flag("split-eh", Job.LAYOUT, "Landing pads too. On by default"),
    Flag("inline", Job.LAYOUT, "Inline hot calls, unless from timer samples. On by default"),
    Flag("max-growth=PERCENT", Job.LAYOUT, "Let the stripped file grow by at most this much"),
    Flag("profiled-binary=FILE", Job.OPTIMIZE, "The earlier build that the profile was taken on"),
    Flag("update-debug-sections", Job.LAYOUT, "Give moved code lines, scopes and variables"),
    Flag(
        "skip-funcs=PATTERNS",
        Job.LAYOUT | Job.INSTRUMENT,
        "Leave these functions alone: regular expressions for whole names, with commas between",
    ),
    Flag("skip-funcs-file=FILE", Job.LAYOUT | Job.INSTRUMENT, "The same, one pattern a line"),
    Flag("funcs=PATTERNS", Job.LAYOUT | Job.INSTRUMENT, "Leave all other functions alone"),
    Flag("funcs-file=FILE", Job.LAYOUT | Job.INSTRUMENT, "The same, one pattern a line"),
    Flag(
        "ignore-build-id",
        Job.OPTIMIZE | Job.AGGREGATE | Job.MERGE,
        "Use a profile of another build",
    ),
    Flag("report=FILE", Job.LAYOUT, "Write an HTML report"),
    Flag("dyno-stats", Job.LAYOUT, "Print executed instructions and branches, before and after"),
    Flag("print-cfg", Job.LAYOUT, "Print each moved function's blocks, counts and new order"),
    Flag("dump-dot-all", Job.LAYOUT, "Write the same as `NAME-ADDRESS.dot` files for Graphviz"),
    Flag("print-only=PATTERNS", Job.LAYOUT, "Narrow the two flags above to these functions"),
    Flag("instrument", Job.INSTRUMENT, "Write a copy that counts its branches"),
    Flag(
        "instrumentation-file=FILE", Job.INSTRUMENT, "Where it counts. Default: `/tmp/prof.fdata`"
    ),
    Flag("instrumentation-file-append-pid", Job.INSTRUMENT, "Count in `FILE.PID.fdata`"),
    Flag("aggregate-only", Job.AGGREGATE, "Make `bolt` act as `perf2bolt`"),
    Flag(
        "p perfdata=FILE",
        Job.AGGREGATE | Job.OPTIMIZE,
        "A recording; several add up. When optimizing, the same as `-data`",
    ),
    Flag("pa", Job.AGGREGATE, "The recordings are pre-aggregated text"),
    Flag("ba basic-events nl", Job.AGGREGATE, "Use sampled addresses, not branch stacks"),
    Flag(
        "profile-format=FORMAT",
        Job.AGGREGATE,
        "`fdata` (the default), `llvm-sample` for clang or `gcov` for GCC. `yaml` gives fdata too",
        _choices("fdata", "llvm-sample", "gcov", "yaml"),
    ),
    Flag("context-sensitive", Job.AGGREGATE, "With `llvm-sample`, keep each calling context apart"),
    Flag("gcov-version=N", Job.AGGREGATE, "With `gcov`, the version of the format"),
    Flag("w=FILE", Job.AGGREGATE, "Write the profile here too: fdata, where LLVM writes YAML"),
    Flag("pid=N", Job.AGGREGATE, "Use only this process's samples"),
    Flag("max-samples=N", Job.AGGREGATE, "Use only the first N samples"),
    Flag("weighted-input=W,FILE", Job.MERGE, "An input whose counts are multiplied by `W`"),
    Flag("reset", Job.MERGE, "Then let the counter files start from zero, while programs run"),
    Flag("check=FILE", Job.CHECK, "Verify this output against the input"),
    Flag(
        "translate",
        Job.TRANSLATE,
        "Print where the original has the addresses that follow, or those of a "
        "[crash log](debugging.md#addresses-from-crash-logs) on stdin",
    ),
    Flag("thread-count=N", Job.ON_CODE, "Worker processes. Default: one a processor"),
    Flag("no-threads", Job.ON_CODE, "The same as `-thread-count=1`"),
    Flag("stats-json=FILE", Job.ALL & ~Job.TRANSLATE, "Write the result as JSON"),
    Flag("q quiet", Job.ALL, "Print only warnings, errors and what a flag asks for"),
    Flag("v verbose", Job.ALL, "Also list every phase, and every function left alone", _LEVEL),
    Flag("help h", Job.ALL, "Print a short help"),
    Flag("version", Job.ALL, "Print the version"),
    # LLVM BOLT's flags that are accepted without effect, so that build scripts need no change.
    Flag("align-blocks"),
    Flag("align-functions=N"),
    Flag("align-functions-max-bytes=N"),
    Flag("allow-stripped"),
    Flag("bolt-info"),
    Flag("eliminate-unreachable"),
    Flag("enable-bat"),
    Flag("filter-mem-profile"),
    Flag("frame-opt=MODE"),
    Flag("hot-text"),
    Flag("hugify"),
    Flag("icf", choices=_choices(f"{_OFF} none", f"{_ON} all safe")),
    Flag("indirect-call-promotion icp=MODE"),
    Flag("inline-all"),
    Flag("inline-ap"),
    Flag("inline-small-functions"),
    Flag("instrumentation-binpath=FILE"),
    Flag("instrumentation-no-counters-clear"),
    Flag("instrumentation-sleep-time=N"),
    Flag("instrumentation-wait-forks"),
    Flag("jump-tables=MODE"),
    Flag("lite"),
    Flag("no-huge-pages"),
    Flag("peepholes=MODE"),
    Flag("plt=MODE"),
    Flag("relocs"),
    Flag("reorder-functions-use-hot-size"),
    Flag("runtime-instrumentation-lib=FILE"),
    Flag("simplify-rodata-loads"),
    Flag("split-strategy=MODE"),
    Flag("strict"),
    Flag("time-aggr"),
    Flag("use-gnu-stack"),
    Flag("use-old-text"),
)
