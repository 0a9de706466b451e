"""Try the generated programs of many seeds. Odd seeds inline wherever it is permitted."""

import sys
from functools import partial

from generator.trials import try_seed
from many_trials import make_parser, run_all


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="only these")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    args = parser.parse_args()
    seeds = args.seeds or range(args.first, args.first + args.count)
    return run_all([(f"seed{seed}", partial(try_seed, seed)) for seed in seeds], args)


if __name__ == "__main__":
    sys.exit(main())
