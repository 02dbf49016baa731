"""The worked numbers of each formula."""

import math

import pytest
import torch
from torch import tensor

from alignlib.core.batch import Batch, Row
from alignlib.generation.sampler import draw
from alignlib.losses.advantages import RunningMoments, ScoreShaping, gae, whiten
from alignlib.losses.kl import KLPenalty, exact_kl
from alignlib.losses.ppo import clipped_policy_loss, clipped_value_loss
from alignlib.models.head import Head, LogitTransform


def close(values):
    return pytest.approx(values, abs=1e-5)


def batch_of(*lengths):
    return Batch([Row([1], [5] * length) for length in lengths])


@pytest.mark.parametrize(("temperature", "expected"), [(0.5, -0.018150), (1.0, -0.126928)])
def test_log_probs_are_taken_at_the_temperature(temperature, expected):
    head = Head(tensor([[2.0], [0.0]]), None, LogitTransform().tempered(temperature))
    assert head.log_probs(torch.ones(1, 1), tensor([0])).item() == close(expected)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("kl", 0.693147), ("abs", 0.693147), ("mse", 0.240227), ("k3", 0.193147), ("full", 0.143841)],
)
def test_kl_estimators(estimator, expected):
    policy, reference = tensor([[0.5, 0.5]]).log(), tensor([[0.25, 0.75]]).log()
    penalty = KLPenalty(coef=1.0, estimator=estimator)
    assert penalty.rewards((policy - reference)[:, 0], lambda: exact_kl(policy, reference)).item() == close(-expected)


def test_abs_penalises_both_directions():
    assert KLPenalty(coef=1.0, estimator="abs").rewards(tensor([-0.5]), None).item() == -0.5


def test_exact_kl_ignores_impossible_tokens():
    assert exact_kl(tensor([[1.0, 0.0]]).log(), tensor([[0.5, 0.5]]).log()).item() == close(math.log(2))


def test_the_clipped_score_lands_on_the_last_token():
    score = ScoreShaping(clip=5.0)(tensor([7.0]), [True])
    rewards = KLPenalty(coef=0.1).rewards(tensor([0.2, -0.1, 0.3]), None) + batch_of(3).at_last_token(score)
    assert rewards.tolist() == close([-0.02, 0.01, 4.97])
    assert batch_of(1, 3, 2).at_last_token(tensor([1.0, 2.0, 3.0])).tolist() == [1, 0, 0, 2, 0, 3]


def test_scores_are_scaled_then_clipped_then_penalised():
    shaping = ScoreShaping(scaling="mean-std", clip=1.0, missing_eos_penalty=0.5)
    assert shaping(tensor([1.0, 3.0]), [True, True]).tolist() == close([-0.707107, 0.707107])
    # All four scores: mean 4, standard deviation 2.581989.
    assert shaping(tensor([5.0, 7.0]), [True, False]).tolist() == close([0.387298, 0.5])
    assert ScoreShaping(scaling="std")(tensor([1.0, 3.0]), [True, True]).tolist() == close([0.707107, 2.121320])
    assert ScoreShaping(scaling="std")(tensor([2.0, 2.0]), [True, True]).tolist() == [2, 2]


def test_running_moments_match_those_of_all_values():
    values = torch.randn(100, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 1e6
    moments = RunningMoments()
    for chunk in values.split(7):
        moments.add(chunk.tolist())
    assert (moments.mean, moments.std) == close((values.mean().item(), values.std().item()))


@pytest.mark.parametrize(
    ("controller", "kl", "expected"),
    [("adaptive", 12, 0.201024), ("adaptive", 0, 0.198976), ("adaptive", 6.6, 0.200512), ("fixed", 12, 0.2)],
)
def test_controllers(controller, kl, expected):
    penalty = KLPenalty(coef=0.2, controller=controller)
    penalty.adapt(kl, responses=256)
    assert penalty.beta == pytest.approx(expected, abs=1e-7)


def test_gae_returns_and_whitening():
    values = tensor([0.5, 0.2, 0.1])
    advantages = gae(tensor([0.0, 0, 1]), values, [3], gamma=1, lam=0.95)
    assert advantages.tolist() == close([0.41725, 0.755, 0.9])
    assert (advantages + values).tolist() == close([0.91725, 0.955, 1])
    assert whiten(advantages).tolist() == close([-1.104134, 0.259381, 0.844754])


def test_gae_does_not_see_what_follows_a_row():
    advantages = gae(tensor([0.0, 0, 1, 0]), tensor([0.5, 0.6, 0.7, 99]), [3, 1], gamma=1, lam=0.95)
    assert advantages.tolist() == close([0.46575, 0.385, 0.3, -99])


def test_gae_discounts():
    assert gae(tensor([0.0, 1]), tensor([0.5, 0.2]), [2], gamma=0.5, lam=0.5).tolist() == close([-0.2, 0.8])


def test_whitening_is_unbiased_and_takes_a_single_entry():
    assert whiten(tensor([1.0, 2, 3, 4])).tolist() == close([-1.161895, -0.387298, 0.387298, 1.161895])
    assert whiten(tensor([3.0])).tolist() == [0]


def test_clipped_losses():
    assert clipped_policy_loss(tensor([1.5, 0.5, 1.1]), tensor([1.0, -1, 2]), 0.2).mean().item() == close(-0.866667)
    assert clipped_value_loss(tensor(1.0), tensor(0.5), tensor(1.0), 0.2).item() == close(0.045)


def test_a_mean_is_over_the_whole_step_however_it_is_split():
    batch = batch_of(100, 900).with_tokens(loss=tensor([2.0] * 100 + [0.5] * 900))
    parts = [batch.part([index], torch.device("cpu")) for index in (0, 1)]
    assert sum(part.token_mean(part["loss"]) for part in parts).item() == close(0.65)
    assert batch.select([0]).token_mean(batch.select([0])["loss"]).item() == 2
    assert Batch([]).token_mean(tensor([])).item() == 0


def test_half_precision_is_summed_in_fp32():
    values = torch.full((1001,), -1.0, dtype=torch.bfloat16)
    assert batch_of(1001).token_mean(values).item() * 1001 == -1001
    head = Head(torch.ones(3, 2, dtype=torch.bfloat16), None, LogitTransform())
    log_probs = head.log_probs(torch.ones(1, 2, dtype=torch.bfloat16), tensor([0]))
    assert log_probs.dtype == torch.float32
    assert log_probs.item() == close(-math.log(3))


def frequencies(probs, top_k=0, top_p=1.0):
    uniforms = (torch.arange(10_000) + 0.5) / 10_000
    return draw(tensor(probs).expand(10_000, -1), uniforms, top_k, top_p).bincount(minlength=len(probs)) / 10_000


def test_filtering_biases_the_sampled_kl():
    log_ratio = (tensor([0.4, 0.3, 0.3]) / tensor([0.8, 0.1, 0.1])).log()
    assert frequencies([0.4, 0.3, 0.3]) @ log_ratio == close(0.381909)
    assert frequencies([0.4, 0.3, 0.3], top_k=1) @ log_ratio == close(-0.693147)


def test_top_p_keeps_the_smallest_set_that_reaches_it():
    assert frequencies([0.1, 0.5, 0.3, 0.1], top_p=0.7).tolist() == close([0, 0.625, 0.375, 0])
    assert frequencies([0.1, 0.5, 0.3, 0.1], top_k=2, top_p=0.6).tolist() == [0, 1, 0, 0]


def test_an_impossible_token_is_never_drawn():
    probs = tensor([[0.0, 0.5, 0.5, 0.0]]).expand(2, -1)
    assert draw(probs, tensor([0.0, 1 - 2**-24]), 0, 1.0).tolist() == [2, 1]
