"""Putting back the frames that tail calls took out of a context.

If a call led to one function and the next frame is of another, the frames between them were
replaced. They are known if the recorded tail calls give only one way from the first to the second.
"""

from collections import defaultdict
from functools import cache

import networkx as nx
import numpy as np

from bolt_py.arch.x86 import decode as x86
from bolt_py.arrays import Ints, ints
from bolt_py.lift.program import Program
from bolt_py.origin.instructions import decode_at


class TailCalls:
    def __init__(self, program: Program, calls: Ints) -> None:
        """`calls` has rows of source and target."""
        self._program = program
        self._callees: dict[int, set[int]] = defaultdict(set)
        self._graph: nx.MultiDiGraph[int] = nx.MultiDiGraph()  # Edges are keyed by their jumps.
        self.between = cache(self._between)
        sources, targets = np.unique(calls, axis=0).T
        is_call = np.isin(decode_at(program.binary, sources).kind, (x86.CALL, x86.INDIRECT_CALL))
        columns = sources, program.owners_of(sources), program.owners_of(targets), is_call
        for site, caller, callee, opens_frame in zip(*(column.tolist() for column in columns)):
            if opens_frame:
                self._callees[site].add(callee)
            elif caller not in (-1, callee):
                self._graph.add_edge(caller, callee, site)

    def _between(self, site: int, address: int) -> tuple[int, ...]:
        """The jumps that lead from the call at `site` to the function that holds `address`."""
        goal, callees = int(self._program.owners_of(ints([address]))[0]), self._callees[site]
        if goal in callees or goal not in self._graph:
            return ()
        graph = self._graph
        starts = [each for each in callees if each in graph and nx.has_path(graph, each, goal)]
        if len(starts) != 1:
            return ()
        function, jumps, left = starts[0], [], set[int]()
        while function != goal:
            left.add(function)
            rest = nx.restricted_view(graph, left, [])
            edges = [
                (callee, jump)
                for _, callee, jump in graph.out_edges(function, keys=True)
                if callee not in left and nx.has_path(rest, callee, goal)
            ]
            if len(edges) != 1:
                return ()
            function, jump = edges[0]
            jumps.append(jump)
        return tuple(jumps)
