"""Splitting a batch's rows among ranks and micro-batches."""

import random

import pytest

from alignlib.engines.micro_batches import plan


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_runs_every_row_once_within_the_budget(seed):
    generator = random.Random(seed)
    tokens = [generator.randint(1, 60) for _ in range(generator.randint(1, 40))]
    ranks, budget, padded = generator.randint(1, 5), generator.randint(20, 200), seed % 2
    shares = plan(tokens, ranks, budget, padded)
    assert sorted(index for share in shares for run in share for index in run) == list(range(len(tokens)))
    assert len({len(share) for share in shares}) == 1
    for sizes in ([tokens[index] for index in run] for share in shares for run in share if len(run) > 1):
        assert (len(sizes) * max(sizes) if padded else sum(sizes)) <= budget
    loads = [sum(tokens[index] for run in share for index in run) for share in shares]
    assert max(loads) - min(loads) <= max(tokens)
