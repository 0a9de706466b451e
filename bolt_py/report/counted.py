"""Which functions a profile could see."""

from bolt_py.arrays import distinct
from bolt_py.profile.fitting import Fitted
from bolt_py.safety.permits import Permits


def find_counted(permits: Permits, fitted: Fitted) -> list[int] | None:
    """The functions that had counters, or None if nothing shows that any went without.

    A counter file lists them. fdata does not, but one that came from counters has no branch in the
    functions that cannot be instrumented, although it calls them, or they are most of the program.
    """
    program, records = permits.program, fitted.records
    if fitted.counted is not None:
        return list(program.owners_of(fitted.counted).tolist())
    if records.are_samples:
        return None
    regions, parents = program.regions.all, program.parents.tolist()
    own = [index for index, region in enumerate(regions) if not region.is_stub]
    blind = {parents[index] for index in own if regions[index].pin or index in permits.pins}
    if blind.intersection(distinct(program.owners_of(records.rows[:, 0])).tolist()):
        return None
    if blind.isdisjoint(records.weights) and 2 * len(blind) < len(own):
        return None
    return [parents[index] for index in own if parents[index] not in blind]
