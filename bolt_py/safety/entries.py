"""Whether a jump may replace a function's first bytes: nothing may land in them or read them."""

from bolt_py.arch.x86 import decode as x86
from bolt_py.arch.x86.encode import JUMP_SIZE, TRAP
from bolt_py.arrays import between
from bolt_py.ir.function import Function
from bolt_py.lift.regions import FILLER
from bolt_py.safety.permits import Permits

LONGEST_READ = 8  # How far before a patch a read of code may start and still be noticed.


def find_entry_site(permits: Permits, function: Function) -> int:
    """Where the jump may go, which is after any mark for indirect branches; or 0."""
    site = function.start + len(x86.ENDBR64) * function.code.startswith(x86.ENDBR64)
    return 0 if any(rule(permits, function, site) for rule in RULES) else site


def something_lands_inside(permits: Permits, function: Function, site: int) -> bool:
    """A branch, a table, a symbol or the unwinder would enter the middle of the jump."""
    inside = range(site + 1, site + JUMP_SIZE)
    entered = function.landing_pads.union(*(table.targets for table in function.tables))
    landings = between(permits.landings, inside.start, inside.stop)
    return bool(landings) or not entered.isdisjoint(inside)


def something_reads_it(permits: Permits, function: Function, site: int) -> bool:
    """The program would see the jump's bytes."""
    first = max(function.start, site - LONGEST_READ)
    return bool(between(permits.program.read_addresses, first, site + 1))


def computed_jump_may_land(permits: Permits, function: Function, site: int) -> bool:
    """A jump that is not understood may lead to any instruction that has the same frame."""
    sources = [address for address, jump in function.jumps.items() if jump.unresolved]
    inner = [at for at in range(site + 1, site + JUMP_SIZE) if at in function.positions]
    if not sources or not inner or not (unwind := function.unwind):
        return bool(sources and inner)
    frames = {unwind.row_at(address)[:3] for address in sources}
    return any(unwind.row_at(address)[:3] in frames for address in inner)


def it_overruns_the_function(permits: Permits, function: Function, site: int) -> bool:
    """Past the end, only filler that nothing runs into may be covered."""
    program, part = permits.program, function.parts[0]
    if site + JUMP_SIZE <= part.end:
        return False
    limit = int(program.regions.padded_ends[function.index])
    last = next(block for block in function.blocks if block.end == part.end)
    if site + JUMP_SIZE > limit or last.falls_through or between(permits.landings, part.end, limit):
        return True
    gap = program.binary.read(part.end, limit - part.end)
    return not gap.strip(b"\0") or not FILLER.fullmatch(gap.strip(TRAP))


RULES = (
    something_lands_inside,
    something_reads_it,
    computed_jump_may_land,
    it_overruns_the_function,
)
