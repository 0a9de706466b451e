"""The hazard matrix without the command line's start-up, and with every kind of profile."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

from many_trials import make_parser, run_all
from trial import HAZARDS, PROFILES, HazardTrial, Treatment, runner


def attempt(case, variant, treatments, cache: Path, seed: int, work: Path) -> Counter[str]:
    trial = HazardTrial(case, variant, cache, work, seed)
    for treatment in treatments:
        trial.check(treatment)
    return Counter(treatment.name for treatment in treatments)


def main() -> int:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--cache", metavar="DIR", type=Path, required=True, help="for the built originals")
    add("--cases", metavar="DIR", type=Path, default=HAZARDS, help="where the sources are")
    add("--only", metavar="NAME", action="append", help="case name or glob; repeatable")
    add("--variant", metavar="NAME", action="append", help="variant name or glob; repeatable")
    add("--profiles", nargs="+", choices=PROFILES, default=PROFILES)
    add("--inline-all", action="store_true", help="inline wherever it is permitted")
    add("--cold-blocks-stay", action="store_true", help="copy only what ran, as in large programs")
    add("--seed", type=int, default=0, help="of the made-up profiles")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    treatments = [Treatment(name, args.inline_all, args.cold_blocks_stay) for name in args.profiles]
    attempts = [
        (
            f"{case.name}.{variant.name}",
            partial(attempt, case, variant, treatments, args.cache.resolve(), args.seed),
        )
        for case in runner.load_cases(args.cases)
        for variant in runner.FULL
        if runner.selected(case.name, args.only)
        and runner.selected(variant.name, args.variant)
        and case.applies_to(variant)
    ]
    if not attempts:
        parser.error("nothing to run: no case and variant match")
    return run_all(attempts, args)


if __name__ == "__main__":
    sys.exit(main())
