"""Which code of the new build stands for which of the old."""

import numpy as np

from bolt_py.arrays import Bools, Ints, distinct, find
from bolt_py.lift.program import Program
from bolt_py.profile.matching.blocks import match_blocks
from bolt_py.profile.matching.code import Build, join_code, read_code
from bolt_py.profile.matching.functions import identities, match_functions
from bolt_py.profile.matching.graph import Graph
from bolt_py.profile.matching.identical import Identical
from bolt_py.profile.matching.names import match_names
from bolt_py.profile.matching.tables import NONE, look_up
from bolt_py.profile.model import EXTERNAL
from bolt_py.workers import Workers

EXACT, LOOSE, LOST = range(3)


class Pairing:
    """A function is *unchanged* if its partner has the same operations and branches."""

    def __init__(self, old: Build, program: Program, profiled: Ints, workers: Workers) -> None:
        """Pairs the sorted regions `profiled`, and then the blocks of those that changed."""
        new = Build(program.binary, program.regions)
        named = match_names(old.regions, new.regions)
        identical = Identical(old, new, program.survey, profiled, named)
        others = np.setdiff1d(profiled, identical.regions, assume_unique=True)
        old_code = read_code(old, others, workers)
        new_code = read_code(new, np.sort(named[others][named[others] >= 0]), workers)
        partners = match_functions(old, new, old_code, new_code, identical, named, workers)
        nameless = np.sort(partners[partners != named])
        new_code = join_code([new_code, read_code(new, nameless, workers)])
        index = find(new_code.functions.region, partners[others])
        is_same = look_up(new_code.functions.shape, index) == old_code.functions.shape

        self.old_build, self.new_build, self._partners = old, new, partners
        old_ids, self.new_ids = identities(partners, len(new.regions.all))
        self.old, self.new = Graph(old_code, old_ids), Graph(new_code, self.new_ids)
        self.block_partners = match_blocks(self.old, self.new, others[is_same])
        self._identical, self._unchanged = identical, distinct(others[is_same], identical.regions)
        # Sorted regions of the new build.
        self.changed = np.sort(partners[others[(index >= 0) & ~is_same]])
        self.unchanged = np.sort(partners[self._unchanged])

    def is_unchanged(self, addresses: Ints) -> Bools:
        return find(self._unchanged, self.old_build.regions.locate(addresses)) >= 0

    def grade(self, addresses: Ints) -> Ints:
        """EXACT, LOOSE or LOST, for the code at each old address."""
        olds = self.old.skip_empty(self.old.locate(addresses))
        news = look_up(self.block_partners, olds)
        is_exact = look_up(self.old.tight, olds) == look_up(self.new.tight, news)
        grades = np.where(news < 0, LOST, np.where(is_exact, EXACT, LOOSE))
        return np.where(self.is_unchanged(addresses), EXACT, grades)

    def move(self, addresses: Ints) -> Ints:
        """The new instruction that has each old one's place in its function or block, or NONE."""
        moved = self._identical.move(addresses)
        moved[moved < 0] = self._move_decoded(addresses[moved < 0])
        return moved

    def move_targets(self, addresses: Ints) -> Ints:
        """A function's entry goes to its partner's. Other places must be in unchanged code."""
        region = look_up(self._partners, find(self.old_build.regions.starts, addresses))
        inner = np.where(self.is_unchanged(addresses), self.move(addresses), EXTERNAL)
        return np.where(region >= 0, look_up(self.new_build.regions.starts, region), inner)

    def direct_targets(self, sources: Ints, targets: Ints) -> Ints:
        """Where each call or jump of unchanged code that names its target now leads, or NONE."""
        old, new = self.old.code.steps, self.new.code.steps
        found, step = self._identical.direct_targets(sources, targets), find(old.address, sources)
        rows = np.flatnonzero((look_up(old.target, step) == targets) & (step >= 0) & (targets >= 0))
        found[rows] = look_up(new.target, find(new.address, self._move_decoded(sources[rows])))
        return found

    def _move_decoded(self, addresses: Ints) -> Ints:
        old, new = self.old, self.new
        old_steps, new_steps = old.code.steps.address, new.code.steps.address
        step, block = find(old_steps, addresses), old.locate(addresses)
        region, partner = look_up(old.blocks.region, block), look_up(self.block_partners, block)
        start = look_up(self.old_build.regions.starts, region)
        new_start = look_up(self.new_build.regions.starts, look_up(self._partners, region))
        same = step - find(old_steps, start) + find(new_steps, new_start)
        (first, last), (new_first, new_last) = (
            [find(steps, look_up(edge, index)) for edge in (graph.blocks.start, graph.blocks.last)]
            for steps, graph, index in ((old_steps, old, block), (new_steps, new, partner))
        )
        scaled = new_first + (step - first) * (new_last - new_first) // np.maximum(last - first, 1)
        index = np.select(
            [step < 0, find(self._unchanged, region) >= 0, partner >= 0], [NONE, same, scaled], NONE
        )
        return look_up(new_steps, index)
