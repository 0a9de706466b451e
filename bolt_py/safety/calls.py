"""Which direct calls and jumps of the old code may be given a new target."""

import numpy as np

from bolt_py.arrays import Ints, find
from bolt_py.lift.survey import TAKEN, References
from bolt_py.safety.permits import Permits


def find_retargetable(permits: Permits, skipped: Ints) -> References:
    """Those that are instructions of a function with known bounds, whose bytes nothing reads.

    `skipped` is sorted, and holds the functions of which the user wants every byte kept.
    """
    program = permits.program
    rows = program.survey.relative
    rows = rows[(rows.use < TAKEN) & (rows.field > 0)]
    regions = program.regions.locate(rows.field)
    is_skipped = find(skipped, np.append(program.parents, -1)[regions]) >= 0
    return rows[permits.is_plain[regions] & ~is_skipped]
