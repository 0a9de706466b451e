"""A few generated programs. scripts/generated tries many."""

import random

import pytest
from generator.program import write_program
from generator.trials import try_seed


@pytest.mark.parametrize("seed", [*range(16), 755, 773, 1454])
def test_original_instrumented_and_optimized_agree(seed, tmp_path):
    assert try_seed(seed, tmp_path)["functions-moved"] > 0


def test_a_seed_gives_one_program():
    first, again, other = (write_program(random.Random(seed), True) for seed in (1, 1, 2))
    assert first == again != other
