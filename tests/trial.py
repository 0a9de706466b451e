"""One program through bolt-py, in this process: instrumented once, then optimized in many ways.

The program is a directory as tests/hazards/run.py builds them. A difference raises `runner.Stop`.
"""

import importlib
import importlib.util
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import made_up_profiles

from bolt_py import pipeline
from bolt_py.ir.reasons import Reason
from bolt_py.options import InstrumentOptions, OptimizeOptions

HAZARDS = Path(__file__).resolve().parent / "hazards"
spec = importlib.util.spec_from_file_location("hazard_runner", HAZARDS / "run.py")
runner = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(runner)

PROFILES = ("counted", "sampled", "random", "random-samples")
# Module, constant and value.
INLINE_ALL = [("bolt_py.optimizer.passes.inline_hot_calls", "MIN_GAIN", 0)]
COLD_BLOCKS_STAY = [
    ("bolt_py.optimizer.budget", "WHOLE_BYTES", 0),
    ("bolt_py.optimizer.budget", "NEGLIGIBLE_SHARE", 0),
]


@dataclass(frozen=True)
class Treatment:
    profile: str
    inline_all: bool = False  # Wherever it is permitted, whether it pays or not.
    cold_blocks_stay: bool = False  # As in a large program: only what ran is copied.
    options: dict = field(default_factory=dict)

    @property
    def name(self):
        marks = ["inlined"] * self.inline_all + ["partial"] * self.cold_blocks_stay
        return "-".join([self.profile, *marks, *self.options])

    def applied(self):
        stack = ExitStack()
        changes = INLINE_ALL * self.inline_all + COLD_BLOCKS_STAY * self.cold_blocks_stay
        for module, name, value in changes:
            stack.enter_context(patch.object(importlib.import_module(module), name, value))
        return stack


class Trial:
    def __init__(self, original, work, files=(runner.PROGRAM,), seed=0, counted=None):
        self.counted = counted or Treatment("counted")
        self.original, self.work, self.files, self.seed = original, work, files, seed
        self.expected = runner.run_original(original)
        self.listings = {}

    @cached_property
    def counts(self):
        """Each file's counts from the training run, after checking the instrumented program."""
        stage = shutil.copytree(self.original, self.work / "instrumented", dirs_exist_ok=True)
        for file in self.files:
            options = InstrumentOptions(counter_file=self.work / f"{file}.live", thread_count=1)
            pipeline.instrument(self.original / file, stage / file, options)
        runner.compare("instrumented", stage, "training", self.expected["training"])
        counts = {
            file: (self.work / f"{file}.live").replace(self.work / f"{file}.counted")
            for file in self.files
        }
        runner.compare("instrumented", stage, "eval", self.expected["eval"])
        return counts

    @cached_property
    def counted_results(self):
        """They also tell what ran, which the made-up profiles start from."""
        return self.optimize(self.counted, describe_functions=(".*",))

    def optimize(self, treatment, after=(), **options):
        """Compare the output with the original, and return each file's result."""
        stage = shutil.copytree(self.original, self.stage(treatment), dirs_exist_ok=True)
        options = OptimizeOptions(thread_count=1, **treatment.options, **options)
        profiles = {file: self.profile(treatment.profile, file) for file in self.files}
        with treatment.applied():
            results = {
                file: pipeline.optimize(self.original / file, profile, stage / file, options)
                for file, profile in profiles.items()
            }
        if after:
            subprocess.run([*after, stage / runner.PROGRAM], check=True)
        for mode, outcome in self.expected.items():
            runner.compare(treatment.name, stage, mode, outcome)
        return results

    def stage(self, treatment):
        return self.work / treatment.name

    def profile(self, kind, file):
        if kind == "counted":
            return self.counts[file]
        chance = random.Random(f"{self.seed} {kind}")
        functions = self.counted_results[file].functions
        if file not in self.listings:
            ran, choice = {function.address for function in functions}, random.Random(self.seed)
            self.listings[file] = made_up_profiles.list_code(self.original / file, ran, choice)
        listing = self.listings[file]
        if kind == "sampled":
            text = made_up_profiles.timer_samples(listing, _blocks(functions), chance)
        elif kind == "random":
            text = made_up_profiles.random_branches(listing, chance)
        else:
            text = made_up_profiles.random_samples(listing, chance)
        path = self.work / f"{file}.{kind}.fdata"
        path.write_text(text)
        return path


def _blocks(functions):
    """Address, size and count. A function that was left alone has no graph, and is one block."""
    for function in functions:
        whole = [(function.address, function.size, 1000)]
        yield from function.graph.blocks if function.graph else whole


class HazardTrial(Trial):
    """A case is built with symbols and stripped afterwards, so that its addresses are known."""

    def __init__(self, case, variant, cache, work, seed=0):
        keep = "norelocs" if variant.keep == "stripped" else variant.keep
        named = runner.Variant(variant.compiler, variant.opt, variant.link, keep, variant.linker)
        original = shutil.copytree(runner.build(case, named, cache), work / "original")
        lines = subprocess.check_output(["nm", "-C", original / runner.PROGRAM], text=True)
        self.addresses = {
            line[19:].partition("(")[0]: int(line[:16], 16)
            for line in lines.splitlines()
            if line[17] in "tT" and ".cold" not in line
        }
        if variant.keep == "stripped":
            subprocess.run(["strip", *case.rewritten_files()], cwd=original, check=True)
        self.case, self.must_move = case, case.words("moves")
        if not variant.link.startswith("static"):
            self.must_move += case.words("dynamic-moves")
        super().__init__(original, work, case.rewritten_files(), f"{seed} {variant.name}")

    def check(self, treatment):
        """Whatever the profile says, the functions that the case names must move or be inlined."""
        if treatment == self.counted and not self.case.words("after"):
            results = self.counted_results
        else:
            results = self.optimize(treatment, self.case.words("after"))
        functions = {function.address: function for function in results[runner.PROGRAM].functions}
        for name in self.must_move:
            function = functions.get(self.addresses[name])
            if function is None and treatment.profile != "counted":
                continue  # No sample fell on it.
            if function is None or function.reason not in ("", Reason.INLINED.value):
                why = function.reason if function else "it has no counts"
                raise runner.Stop(runner.Verdict.UNCHANGED, f"{treatment.name}: {name}: {why}")
