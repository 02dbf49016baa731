"""A trainer or loss refuses settings that cannot hold together, with a problem that carries their keys."""

import pytest

from alignlib import Problem, UserError, compose
from alignlib.core.errors import separate


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        ("algorithm=grpo loss.kl_bias_correction=true", ("loss.kl_bias_correction", "loss.beta")),
        ("algorithm=ppo algorithm.kl.horizon=5", ("algorithm.kl.horizon", "algorithm.kl.controller")),
        ("algorithm=distillm2 algorithm.gap_steps=3", ("algorithm.gap_steps", "algorithm.adaptive_skew")),
        ("algorithm=minillm-kd sampling.top_k=5", ("sampling.top_k", "sampling.top_p")),
        ("algorithm=minillm-kd sampling.top_p=0.9", ("sampling.top_p",)),
        ("algorithm=minillm-kd algorithm.kd_ratio=0.1", ("algorithm.kd_ratio", "pretrain.path")),
    ],
)
def test_a_setting_that_cannot_act_is_one_problem_with_its_keys(arguments, keys):
    with pytest.raises(UserError) as refusal:
        compose(arguments.split())
    (problem,) = separate(refusal.value)
    assert isinstance(problem, Problem)
    assert problem.keys == keys
