"""What is worth its bytes. Functions are ranked by their counts for each byte of their size."""

from dataclasses import dataclass

from bolt_py.emit.fragment import Fragment
from bolt_py.lift.program import Program
from bolt_py.profile.counts import Records

NEGLIGIBLE = "it hardly runs"
WHOLE_BYTES = 1 << 20  # The densest functions, up to this size in all, are copied whole.
TIGHT_DIVISOR = 4  # Where room is short, more functions pay better than whole ones.
NEGLIGIBLE_SHARE = 1e-3  # Beyond those, the thinnest up to this share of counts are not lifted.
MAX_GROWTH = 0.2  # Of the loaded part of the file.
FREE_GROWTH = 4 << 20  # Below this, size is no reason to leave anything.
MAX_SHARE_FOR_SIZE = 0.02  # The share of the counts that may stay behind to save bytes.
BYTES_PER_FRAGMENT, BYTES_PER_PIECE = 40, 2  # Alignment, FDE and search table; the map.


@dataclass(frozen=True)
class Ranking:
    order: list[int]  # The densest first.
    whole: set[int]
    negligible: list[int]


def rank_functions(program: Program, records: Records, sampled: bool) -> Ranking:
    """Samples prove nothing cold, so with them every function that has one is copied whole."""
    traffic = records.traffic
    sizes = {index: program.size_of(index) for index in traffic}
    order = sorted(sizes, key=lambda index: -traffic[index] / sizes[index])
    if sampled:
        return Ranking(order, set(order), [])
    is_tight = sum(sizes.values()) > FREE_GROWTH
    whole, room = set(), WHOLE_BYTES // (TIGHT_DIVISOR if is_tight else 1)
    for index in order:
        if room > 0:
            whole.add(index)
        room -= sizes[index]
    negligible, allowance = [], NEGLIGIBLE_SHARE * sum(traffic.values())
    for index in reversed(order[len(whole) :]):
        if (allowance := allowance - traffic[index]) < 0:
            break
        negligible.append(index)
    return Ranking(order, whole, negligible)


def find_excess(
    program: Program, records: Records, ranking: Ranking, copies: dict[int, list[Fragment]]
) -> list[int]:
    """The thinnest functions, without whose copies the file stays within its growth limit."""
    loaded = sum(load.file_size for load in program.binary.loads)
    growth = len(program.frame.data) + 8 * len(program.frame.fdes)  # The old records, again.
    costs = {index: sum(map(_cost, fragments)) for index, fragments in copies.items()}
    over = growth + sum(costs.values()) - max(FREE_GROWTH, MAX_GROWTH * loaded)
    excess, allowance = [], MAX_SHARE_FOR_SIZE * sum(records.traffic.values())
    for index in reversed(ranking.order):
        if index in costs:
            if over <= 0 or (allowance := allowance - records.traffic[index]) < 0:
                break
            excess.append(index)
            over -= costs[index]
    return excess


def _cost(fragment: Fragment) -> int:
    frames = sum(len(frame.program) + 6 * len(frame.sites or ()) for frame in fragment.frames)
    pieces = BYTES_PER_PIECE * len(fragment.pieces) // 3
    return len(fragment.code) + frames + pieces + BYTES_PER_FRAGMENT
