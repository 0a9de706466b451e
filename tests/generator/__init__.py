"""Random programs from a seed, and the trial of each. `trials.try_seed` is the way in."""
