"""Worked numbers for the KL estimators and the controller of their weight."""

import math

import pytest
from support.worked import near
from torch import tensor

from alignlib.losses.kl import KLPenalty, exact_kl


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("kl", 0.693147), ("abs", 0.693147), ("mse", 0.240227), ("k3", 0.193147), ("full", 0.143841)],
)
def test_each_kl_estimator_gives_its_worked_value(estimator, expected):
    policy, reference = tensor([[0.5, 0.5]]).log(), tensor([[0.25, 0.75]]).log()
    penalty = KLPenalty(coef=1.0, estimator=estimator)
    assert penalty.rewards((policy - reference)[:, 0], lambda: exact_kl(policy, reference)).item() == near(-expected)


def test_abs_penalises_both_directions():
    assert KLPenalty(coef=1.0, estimator="abs").rewards(tensor([-0.5]), None).item() == -0.5


def test_exact_kl_ignores_impossible_tokens():
    assert exact_kl(tensor([[1.0, 0.0]]).log(), tensor([[0.5, 0.5]]).log()).item() == near(math.log(2))


@pytest.mark.parametrize(
    ("controller", "kl", "expected"),
    [("adaptive", 12, 0.201024), ("adaptive", 0, 0.198976), ("adaptive", 6.6, 0.200512), ("fixed", 12, 0.2)],
)
def test_only_the_adaptive_controller_moves_the_kl_weight(controller, kl, expected):
    penalty = KLPenalty(coef=0.2, controller=controller)
    penalty.adapt(kl, responses=256)
    assert penalty.beta == pytest.approx(expected, abs=1e-7)
