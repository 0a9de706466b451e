"""Adding up the samples of a recording, whether they come from perf.data or from text."""

import numpy as np

from bolt_py.arrays import Bools
from bolt_py.profile.model import Recording, sum_rows
from bolt_py.profile.perf.counts import (
    NO_TRACE,
    BranchCounter,
    CodeSpace,
    RowCounter,
    encode,
)
from bolt_py.profile.perf.events import Event
from bolt_py.profile.perf.maps import AddressSpaces
from bolt_py.profile.perf.samples import USER_SPACE_END, Samples, Words
from bolt_py.profile.perf.stacks import ChainReceiver, StackReader, Stacks, with_chains


class Tally:
    """The counts so far. Addresses are counted too until a branch entry turns up."""

    def __init__(
        self,
        spaces: AddressSpaces,
        basic_events: bool,
        pid: int | None,
        on_chains: ChainReceiver | None,
    ) -> None:
        self.on_chains = on_chains
        self.spaces = spaces
        self.pid = pid
        self.pid_seen = False
        self.samples = 0
        self.decoded = 0
        self.ignored = 0
        self.in_kernel = 0  # Of the samples whose addresses were counted.
        self.stacks = 0  # Samples of the binary's processes that should have a branch stack.
        self.empty_stacks = 0
        self.entries = 0
        self.events: dict[Event, None] = {}  # Those with samples in the binary's processes.
        self._basic_events = basic_events
        self._codes = CodeSpace(spaces.target)
        self._stack_reader = StackReader(spaces.target, self._codes)
        self._ips = RowCounter(1)
        self._branches = BranchCounter(self._codes)

    def add(self, samples: Samples) -> None:
        views = self.spaces.views_of(samples.pids, samples.times)
        chosen = views != 0
        if self.pid is not None:
            wanted = samples.pids == self.pid
            self.pid_seen |= bool(wanted.any())
            chosen &= wanted
        self.decoded += samples.count(views >= 0)
        self.ignored += samples.count(~chosen)
        if not chosen.any():
            return
        self.events[samples.event] = None
        distinct, columns = np.unique(views[chosen], return_inverse=True)
        windows = self._codes.window_table([self.spaces.views[view] for view in distinct.tolist()])
        if len(distinct) > 1:
            windows = windows[:, :, columns]
        if samples.event.records_branches and not self._basic_events:
            self.stacks += samples.count(chosen)
            self.empty_stacks += samples.count(chosen & (samples.depths == 0))
            stacks = self._stack_reader.read(samples, chosen, windows)
            self._add_stacks(samples, chosen, stacks)
            if self.on_chains and not samples.event.filters_branches:
                self.on_chains(with_chains(samples, chosen, windows, stacks))
        if not self.entries:
            self._add_addresses(samples, chosen, windows)

    def _add_addresses(self, samples: Samples, chosen: Bools, windows: Words) -> None:
        weights = None if samples.weights is None else samples.weights[chosen]
        ips = encode(samples.ips[chosen], windows)
        self.in_kernel += samples.count(chosen & (samples.ips >= USER_SPACE_END))
        self._ips.count([ips], weights)

    def _add_stacks(self, samples: Samples, chosen: Bools, stacks: Stacks) -> None:
        if not len(stacks.sources):
            return
        depths, weights = stacks.depths, samples.weights
        weights = None if weights is None else np.repeat(weights[chosen], depths)
        self.entries += len(stacks.sources) if weights is None else int(weights.sum())
        # A stack lists the newest entry first, so a trace ends at the source of the entry before.
        ends = np.append(NO_TRACE, stacks.sources[:-1])
        newest = (depths.cumsum() - depths)[depths > 0]
        ends[slice(None) if samples.event.filters_branches else newest] = NO_TRACE
        self._branches.add(stacks.sources, stacks.targets, ends, stacks.mispredicted, weights)

    def recording(self) -> Recording:
        recording = Recording(samples=self.samples, ignored=self.ignored, entries=self.entries)
        events = list(self.events)
        if self.entries:
            recording.has_branches = True
            recording.empty_stacks = self.empty_stacks
            recording.branches, recording.traces = self._branches.result()
            events = [event for event in events if event.records_branches]
        else:
            ips = self._ips.result()
            ips[:, 0] = self._codes.addresses(ips[:, 0])
            recording.ips = sum_rows([ips], 1)
        recording.events = list(dict.fromkeys(f"{event.name}:" for event in events if event.name))
        return recording
