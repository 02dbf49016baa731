"""Worked numbers for the losses of DPO, KTO and reward models."""

import math
from types import SimpleNamespace

import pytest
import torch
from support.worked import batch_of, near

from alignlib.losses.kto import KTOLoss
from alignlib.losses.preference import IPO, ORPO, Hinge, Sigmoid, SimPO
from alignlib.losses.ranking import BradleyTerry, RankingHinge


@pytest.mark.parametrize(
    ("loss", "references", "expected"),
    [
        (Sigmoid(), [-4.0, -9.0], 0.693147),
        (Sigmoid(), [-5.0, -8.0], 0.598139),
        (Sigmoid(label_smoothing=0.1), [-5.0, -8.0], 0.618139),
        (Sigmoid(sft_coef=0.1), [-5.0, -8.0], 0.798139),
        (Sigmoid(beta=1, length_average=True), [-5.0, -8.0], math.log1p(math.exp(-(1 / 2 + 1 / 3)))),
        (Hinge(), [-5.0, -8.0], 0.8),
        (IPO(), [-5.0, -8.0], 17.361111),
        (SimPO(beta=2, gamma=0.5), [math.nan] * 2, 0.201413),
        (ORPO(), [math.nan] * 2, 2.028875),
    ],
)
def test_each_preference_loss_gives_its_worked_value(loss, references, expected):
    outputs = SimpleNamespace(log_probs=torch.tensor([-1.0, -3, -2, -3, -4]))
    assert loss(outputs, batch_of(2, 3, group=2, reference_log_probs=references))["loss"].item() == near(expected)


def test_orpo_has_a_finite_gradient_at_certainty():
    log_probs = torch.zeros(2, requires_grad=True)
    ORPO()(SimpleNamespace(log_probs=log_probs), batch_of(1, 1, group=2))["loss"].backward()
    assert log_probs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("loss", "good", "expected"),
    [(KTOLoss(), True, 0.487503), (KTOLoss(), False, 0.462570), (KTOLoss(bad_weight=2), False, 0.925140)],
)
def test_kto_gives_its_worked_values(loss, good, expected):
    batch = batch_of(1, label=[good], baseline=[0.5], reference_log_probs=[-4.0 if good else -2.0])
    assert loss(SimpleNamespace(log_probs=torch.tensor([-3.0])), batch)["loss"].item() == near(expected)


@pytest.mark.parametrize(
    ("loss", "column", "expected"),
    [
        (BradleyTerry(), math.nan, 0.643669),
        (BradleyTerry(margin=0.5), math.nan, 0.893669),
        (BradleyTerry(), 0.5, 0.893669),
        (BradleyTerry(margin=0), 0.5, 0.643669),
        (RankingHinge(), math.nan, 0.75),
        (BradleyTerry(centring=0.01), math.nan, 0.643669 + 0.00625),
    ],
)
def test_each_ranking_loss_gives_its_worked_value(loss, column, expected):
    terms = loss(
        SimpleNamespace(scores=torch.tensor([1, 0, 0, 0.5])), batch_of(1, 1, 1, 1, group=2, margin=[column] * 4)
    )
    assert [terms[name].item() for name in ("loss", "accuracy", "margin")] == near([expected, 0.5, 0.25])


def test_a_tie_counts_as_wrong_in_a_reward_models_accuracy():
    terms = BradleyTerry()(SimpleNamespace(scores=torch.ones(2)), batch_of(1, 1, group=2, margin=[0.0, 0.0]))
    assert terms["accuracy"] == 0
