"""Running a command, and seeing which files it uses and how much time each one takes."""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from bolt_py.application.keeper import Ending
from bolt_py.application.launch import Launch
from bolt_py.application.poller import Poller
from bolt_py.application.sampler import Mapped, Sampler
from bolt_py.report.advice import MIN_SAMPLES
from bolt_py.results import FileTime, TimeResult

NOTED_LOSS = 0.01


@dataclass
class Usage:
    ending: Ending
    samples: dict[str, Counter[int]]  # For each file that was loaded, by file offset.
    shares: dict[str, float] = field(default_factory=dict)  # Those that are known.
    kernel_share: float = 0.0
    jit_share: float = 0.0
    sample_count: int = 0
    refusal: str = ""  # Why there are no samples.
    changed_root: bool = False  # A process had the tree as its root directory.
    warnings: tuple[str, ...] = ()

    def samples_in(self, paths: Iterable[Path]) -> Counter[int]:
        return sum((self.samples.get(str(path), Counter()) for path in paths), Counter())

    def share_of(self, paths: Iterable[Path]) -> float | None:
        if self.sample_count < MIN_SAMPLES:
            return None
        return sum(self.shares.get(str(path), 0.0) for path in paths)

    def summarize(self, inputs: Collection[Path] = ()) -> TimeResult:
        names = set(map(str, inputs))
        paths = sorted(self.samples, key=lambda path: (-self.shares.get(path, 0), path))
        return TimeResult(
            cpu_seconds=self.ending.cpu_seconds,
            samples=self.sample_count,
            refusal=self.refusal,
            files=tuple(
                FileTime(path=path, share=self.shares.get(path), is_input=path in names)
                for path in paths
            ),
            kernel_share=self.kernel_share,
            jit_share=self.jit_share,
            input_share=self.share_of(inputs) if inputs else None,
        )


def observe(launch: Launch, tree: Path | None = None, watched: Iterable[Path] = ()) -> Usage:
    """`watched` are files whose use must not be missed. The command may chroot into `tree`."""
    with ExitStack() as resources:
        try:
            sampler = Sampler(resources)
        except OSError as error:
            resources.close()
            poller = Poller(watched, resources)
            ending = launch.run(tick=poller.look)
            poller.collect()
            return _from_polls(poller, ending, launch, _explain(error))
        ending = launch.run(tick=lambda _: sampler.collect())
        sampler.collect(is_last=True)
    return _from_samples(sampler, ending, launch, tree)


def _from_samples(sampler: Sampler, ending: Ending, launch: Launch, tree: Path | None) -> Usage:
    usage = Usage(ending, {}, warnings=ending.warnings)
    for mapped, samples in sampler.files.items():
        path = launch.originals.get(mapped.path, mapped.path)
        if tree and not _exists(mapped) and _exists(mapped._replace(path=f"{tree}{path}")):
            path, usage.changed_root = f"{tree}{path}", True
        usage.samples.setdefault(path, Counter()).update(samples)
    groups = [*usage.samples.values(), sampler.kernel, sampler.jit, sampler.unknown]
    usage.sample_count = sum(samples.total() for samples in groups)
    unseen = 0.0 if sampler.sees_kernel and usage.sample_count else _kernel_share(ending)
    weight = (1 - unseen) / max(usage.sample_count, 1)
    usage.shares = {path: weight * samples.total() for path, samples in usage.samples.items()}
    usage.kernel_share = unseen + weight * sampler.kernel.total()
    usage.jit_share = weight * sampler.jit.total()
    if sampler.lost > NOTED_LOSS * usage.sample_count:
        usage.warnings += (f"{sampler.lost:,} samples were lost, so the shares of time are rough",)
    return usage


def _from_polls(poller: Poller, ending: Ending, launch: Launch, refusal: str) -> Usage:
    usage = Usage(ending, {}, refusal=refusal, warnings=ending.warnings)
    usage.kernel_share = _kernel_share(ending)
    ticks = max(ending.user_seconds * os.sysconf("SC_CLK_TCK"), poller.ticks.total(), 1)
    for path in poller.files.union(poller.ticks):
        original = launch.originals.get(path, path)
        usage.samples[original] = Counter()
        if path in poller.ticks:
            usage.shares[original] = (1 - usage.kernel_share) * poller.ticks[path] / ticks
    return usage


def _kernel_share(ending: Ending) -> float:
    return ending.kernel_seconds / max(ending.cpu_seconds, 1e-9)


def _exists(mapped: Mapped) -> bool:
    with suppress(OSError):
        return os.stat(mapped.path).st_ino == mapped.inode
    return False


def _explain(error: OSError) -> str:
    remedy = "; it needs kernel.perf_event_paranoid of at most 2, and a container that allows it"
    is_forbidden = isinstance(error, PermissionError)
    return f"the kernel refuses perf_event_open ({error.strerror}){remedy * is_forbidden}"
