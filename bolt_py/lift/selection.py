"""Choosing functions by name."""

from collections.abc import Sequence

from bolt_py.lift.program import Program
from bolt_py.options import compile_patterns

SKIPPED = "-skip-funcs names it"


def select_functions(program: Program, patterns: Sequence[str]) -> set[int]:
    """The functions of which some name matches a pattern, with or without a local's `/N`."""
    if not patterns:
        return set()
    expressions = compile_patterns(patterns)
    regions, found = program.regions, set()
    for name, address in [*regions.addresses.items(), *((r.name, r.start) for r in regions.all)]:
        plain = name.partition("/")[0]
        if any(each.fullmatch(name) or each.fullmatch(plain) for each in expressions):
            found.add(regions.index_at(address))
    return {int(program.parents[index]) for index in found if index >= 0}
