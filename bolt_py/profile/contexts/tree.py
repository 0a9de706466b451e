"""Calling contexts as the nodes of a tree, with recursion compressed as they grow.

A context is a path of call sites, and never holds the same run of sites twice in a row: entering
`b` from `a b a` leads back to `a b`. So a recursive program has few contexts, however deep it goes.
"""

import numpy as np

from bolt_py.arrays import Ints, ints

ROOT = 0  # The context of code whose caller is unknown.
UNKNOWN_SITE = 0  # Entering it leads to the root. All other sites are positive.


class ContextTree:
    def __init__(self) -> None:
        self.parents = [ROOT]  # A parent comes before its children.
        self.sites = [UNKNOWN_SITE]
        self._steps: dict[tuple[int, int], int] = {}

    def enter(self, context: int, site: int) -> int:
        """The context of what is called from `site`."""
        found = self._steps.get((context, site))
        if found is None:
            found = self._steps[context, site] = self._add(context, site)
        return found

    def enter_all(self, contexts: Ints, sites: Ints) -> Ints:
        width = int(sites.max(initial=0)) + 1
        pairs, inverse = np.unique(contexts * width + sites, return_inverse=True)
        steps = (column.tolist() for column in np.divmod(pairs, width))
        return ints(list(map(self.enter, *steps)))[inverse]

    def path(self, context: int) -> list[int]:
        """The nodes from `context` outwards, without the root."""
        nodes = []
        while context != ROOT:
            nodes.append(context)
            context = self.parents[context]
        return nodes

    def _add(self, context: int, site: int) -> int:
        if site == UNKNOWN_SITE:
            return ROOT
        nodes = self.path(context)
        sites = [site, *(self.sites[node] for node in nodes)]
        for length in range(1, len(sites) // 2 + 1):
            if sites[length] == site and sites[:length] == sites[length : 2 * length]:
                return nodes[length - 1]
        self.parents.append(context)
        self.sites.append(site)
        return len(self.sites) - 1
