"""Worked numbers for advantages, returns and the shaping of scores."""

import pytest
import torch
from support.worked import batch_of, near
from torch import tensor

from alignlib.losses.advantages import (
    RunningMoments,
    ScoreShaping,
    discounted_returns,
    gae,
    group_relative,
    leave_one_out,
    whiten,
)
from alignlib.losses.kl import KLPenalty

SCORES, ONE_GROUP = torch.tensor([1, 0, 0, 0.5]), torch.zeros(4, dtype=torch.long)


def test_gae_gives_the_worked_advantages_and_returns():
    values = tensor([0.5, 0.2, 0.1])
    advantages = gae(tensor([0.0, 0, 1]), values, [3], gamma=1, lam=0.95)
    assert advantages.tolist() == near([0.41725, 0.755, 0.9])
    assert (advantages + values).tolist() == near([0.91725, 0.955, 1])
    assert whiten(advantages).tolist() == near([-1.104134, 0.259381, 0.844754])


def test_gae_does_not_see_what_follows_a_row():
    advantages = gae(tensor([0.0, 0, 1, 0]), tensor([0.5, 0.6, 0.7, 99]), [3, 1], gamma=1, lam=0.95)
    assert advantages.tolist() == near([0.46575, 0.385, 0.3, -99])


def test_gae_discounts_by_gamma_and_lambda():
    assert gae(tensor([0.0, 1]), tensor([0.5, 0.2]), [2], gamma=0.5, lam=0.5).tolist() == near([-0.2, 0.8])


def test_whitening_is_unbiased_and_takes_a_single_entry():
    assert whiten(tensor([1.0, 2, 3, 4])).tolist() == near([-1.161895, -0.387298, 0.387298, 1.161895])
    assert whiten(tensor([3.0])).tolist() == [0]


def test_minillm_returns_are_discounted_from_the_current_token():
    def returns(gamma, normalised, lengths=(3,)):
        return discounted_returns(torch.ones(sum(lengths)), lengths, gamma, normalised).tolist()

    assert (returns(0.9, False), returns(0.9, True)) == (near([2.71, 1.9, 1]), near([0.903333, 0.95, 1]))
    assert (returns(0.5, False), returns(0.5, True)) == (near([1.75, 1.5, 1]), near([0.583333, 0.75, 1]))
    beside_a_long_row = returns(0.5, False, (3, 2000))
    assert beside_a_long_row[:4] == near([1.75, 1.5, 1, 2])


def test_group_advantages_give_their_worked_values():
    assert group_relative(SCORES, ONE_GROUP, True).tolist() == pytest.approx(
        [1.305310, -0.783186, -0.783186, 0.261062], abs=1e-6
    )
    assert group_relative(SCORES, ONE_GROUP, False).tolist() == [0.625, -0.375, -0.375, 0.125]
    assert leave_one_out(SCORES, ONE_GROUP).tolist() == pytest.approx([0.833333, -0.5, -0.5, 0.166667], abs=1e-6)


def test_equal_scores_and_a_group_of_one_have_no_advantage():
    scores, groups = torch.tensor([0.1, 0.1, 0.1, 7.0]), torch.tensor([0, 0, 0, 1])
    assert not group_relative(scores, groups, True).any()
    assert not leave_one_out(scores, groups).any()


def test_the_clipped_score_lands_on_the_last_token():
    score = ScoreShaping(clip=5.0)(tensor([7.0]), [True])
    rewards = KLPenalty(coef=0.1).rewards(tensor([0.2, -0.1, 0.3]), None) + batch_of(3).at_last_token(score)
    assert rewards.tolist() == near([-0.02, 0.01, 4.97])
    assert batch_of(1, 3, 2).at_last_token(tensor([1.0, 2.0, 3.0])).tolist() == [1, 0, 0, 2, 0, 3]


def test_scores_are_scaled_then_clipped_then_penalised():
    shaping = ScoreShaping(scaling="mean-std", clip=1.0, missing_eos_penalty=0.5)
    assert shaping(tensor([1.0, 3.0]), [True, True]).tolist() == near([-0.707107, 0.707107])
    # All four scores: mean 4, standard deviation 2.581989.
    assert shaping(tensor([5.0, 7.0]), [True, False]).tolist() == near([0.387298, 0.5])
    assert ScoreShaping(scaling="std")(tensor([1.0, 3.0]), [True, True]).tolist() == near([0.707107, 2.121320])
    assert ScoreShaping(scaling="std")(tensor([2.0, 2.0]), [True, True]).tolist() == [2, 2]


def test_running_moments_match_those_of_all_values():
    values = torch.randn(100, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 1e6
    moments = RunningMoments()
    for chunk in values.split(7):
        moments.add(chunk.tolist())
    assert (moments.mean, moments.std) == near((values.mean().item(), values.std().item()))
