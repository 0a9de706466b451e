"""The new code, cut wherever it passes from one old function to another."""

from typing import NamedTuple

import numpy as np

from bolt_py.arrays import Bools, Ints, ints
from bolt_py.elf import address_map as maps
from bolt_py.emit.linker import Placement
from bolt_py.lift.program import Program


class Stretches(NamedTuple):
    """Parallel arrays, by address. Without inlining, each fragment is one stretch."""

    starts: Ints
    ends: Ints
    functions: Ints  # The index of the function's first region, or -1.
    fragments: Ints  # The index of the fragment that it begins, or -1.
    is_called: Bools  # It begins an inlined call.


def find_stretches(program: Program, placement: Placement) -> Stretches:
    sizes = ints([len(fragment.code) for fragment in placement.fragments])
    filled = np.flatnonzero(sizes)
    hosts = ints([fragment.function for fragment in placement.fragments])[filled]
    starts, ends = placement.addresses[filled], (placement.addresses + sizes)[filled]
    kinds, _, olds, news = placement.pieces[placement.pieces[:, 0] != maps.PADDING].T
    homes = np.searchsorted(starts, news, side="right") - 1
    owners = program.owners_of(olds)
    owners = np.where((owners >= 0) & (hosts[homes] >= 0), owners, hosts[homes])
    is_first = np.diff(homes, prepend=-1) != 0
    previous = np.where(is_first, maps.PADDING, np.roll(kinds, 1))
    changes = np.isin(previous, (maps.ENTER, maps.RETURN)) | (owners != np.roll(owners, 1))
    cuts = np.flatnonzero(is_first | changes)
    homes, is_first = homes[cuts], is_first[cuts]
    begins = np.where(is_first, starts[homes], news[cuts])
    return Stretches(
        begins,
        np.minimum(ends[homes], np.append(begins[1:], placement.end)),
        owners[cuts],
        np.where(is_first, filled[homes], -1),
        previous[cuts] == maps.ENTER,
    )
