"""What the old profile says about each block of the new build."""

import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Bools, Ints, find
from bolt_py.profile.matching.flow import Evidence
from bolt_py.profile.matching.graph import Graph, count_blocks
from bolt_py.profile.matching.odds import Predictor, matched_shares
from bolt_py.profile.matching.pairing import Pairing
from bolt_py.profile.matching.tables import NONE, look_up, total
from bolt_py.profile.model import no_rows, sum_rows

LOOSE_CONFIDENCE, COLD_CONFIDENCE = 0.4, 0.7


class Witness:
    def __init__(self, pairing: Pairing, branches: Ints) -> None:
        self._pairing, self._branches = pairing, branches
        self._counts = count_blocks(pairing.old, branches)
        self._predictor = Predictor(pairing.old, self._counts)
        self._olds = np.flatnonzero(pairing.block_partners >= 0)
        self._news = pairing.block_partners[self._olds]
        self._runs = np.full(pairing.new.size, NONE)
        self._runs[self._news] = self._counts.runs[self._olds]
        self._is_cold = self._find_cold_callees()

    def of_matched(self) -> Evidence:
        """For the functions that have partners."""
        pairing, counts, olds, news = self._pairing, self._counts, self._olds, self._news
        old, new = pairing.old, pairing.new
        runs, confidence = self._runs.copy(), np.full(new.size, LOOSE_CONFIDENCE)
        confidence[news[old.tight[olds] == new.tight[news]]] = 1
        old_starts = pairing.old_build.regions.starts[pairing.new_ids[pairing.changed]]
        old_entry = find(old.blocks.start, old_starts)
        new_entry = find(new.blocks.start, pairing.new_build.regions.starts[pairing.changed])
        is_open = (old_entry >= 0) & (new_entry >= 0) & (look_up(runs, new_entry) == NONE)
        runs[new_entry[is_open]] = counts.entered[old_entry[is_open]]
        shares = self._predictor.predict(new)
        told, told_shares = matched_shares(old, new, counts, pairing.block_partners)
        shares[told] = told_shares
        is_entry, is_exit = np.zeros(new.size, bool), np.zeros(new.size, bool)
        is_entry[news] = (counts.entered[olds] > 0) & (new.predecessor[news] < 0)
        is_exit[news] = 2 * counts.left[olds] < counts.runs[olds]
        jumps = self._match_indirect_jumps()
        return self._expect_cold(Evidence(new, runs, confidence, shares, is_entry, is_exit, jumps))

    def of_called(self, graph: Graph, calls: Ints) -> Evidence:
        """For functions of which only the number of calls is known, by region."""
        runs = look_up(calls, find(self._pairing.new_build.regions.starts, graph.blocks.start))
        shares, no = self._predictor.predict(graph), np.zeros(graph.size, bool)
        evidence = Evidence(graph, runs, np.ones(graph.size), shares, no, no, no_rows(3))
        return self._expect_cold(evidence)

    def _match_indirect_jumps(self) -> Ints:
        old, new, partners = self._pairing.old, self._pairing.new, self._pairing.block_partners
        jumps = old.blocks.last[old.blocks.exit == x86.INDIRECT_JMP]
        rows = self._branches[find(jumps, self._branches[:, 0]) >= 0]
        source = look_up(partners, old.locate(rows[:, 0]))
        target = look_up(partners, find(old.blocks.start, rows[:, 1]))
        fits = (look_up(new.blocks.exit, source) == x86.INDIRECT_JMP) & (rows[:, 2] > 0)
        fits &= look_up(new.blocks.region, source) == look_up(new.blocks.region, target)
        fits &= find(self._pairing.changed, look_up(new.blocks.region, source)) >= 0
        return sum_rows([np.column_stack([source, target, rows[:, 2]])[fits]], 2)

    def _find_cold_callees(self) -> Bools:
        """For each new region, whether matched blocks call it, and none of those ran."""
        pairing, references = self._pairing, self._pairing.new.code.references
        runs, size = self._runs[pairing.new.locate(references.site)], len(pairing.new_ids)
        cold, hot = (total(references.callee, 1 * rows, size) for rows in (runs == 0, runs > 0))
        hot[pairing.changed] = hot[pairing.unchanged] = 1
        return np.asarray((cold > 0) & (hot == 0))

    def _expect_cold(self, evidence: Evidence) -> Evidence:
        """An unmatched block is unlikely to run if it calls a cold function."""
        references = evidence.graph.code.references
        sites = references.site[np.append(self._is_cold, False)[references.callee]]
        blocks = evidence.graph.locate(sites)
        blocks = blocks[evidence.runs[blocks] == NONE]
        evidence.runs[blocks], evidence.confidence[blocks] = 0, COLD_CONFIDENCE
        return evidence
