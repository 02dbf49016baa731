"""Worked numbers for SFT, reward models and the DPO family."""

import math
from types import SimpleNamespace

import pytest
import torch

from alignlib.core.batch import Batch, Row
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.losses.kto import KTOLoss
from alignlib.losses.language import cross_entropy, perplexity
from alignlib.losses.preference import IPO, ORPO, Hinge, Sigmoid, SimPO
from alignlib.losses.ranking import BradleyTerry, RankingHinge


def near(value):
    return pytest.approx(value, abs=1e-5)


def batch_of(*lengths, group=1, **per_row):
    rows = [Row([0], [0] * length) for length in lengths]
    return Batch(rows, group=group).with_rows(**{name: torch.tensor(values) for name, values in per_row.items()})


def test_cross_entropy_is_a_token_mean_however_the_rows_are_batched():
    batch = batch_of(2, 1).with_tokens(log_probs=torch.tensor([0.5, 0.25, 0.125]).log())
    for split in ([[0, 1]], [[0], [1]]):
        parts = [batch.part(indices, "cpu") for indices in split]
        loss = sum(cross_entropy(SimpleNamespace(log_probs=part["log_probs"]), part)["loss"].item() for part in parts)
        assert (loss, perplexity(loss)) == (near(1.386294), near(4))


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
def test_reward_losses(loss, column, expected):
    terms = loss(
        SimpleNamespace(scores=torch.tensor([1, 0, 0, 0.5])), batch_of(1, 1, 1, 1, group=2, margin=[column] * 4)
    )
    assert [terms[name].item() for name in ("loss", "accuracy", "margin")] == near([expected, 0.5, 0.25])


@pytest.mark.parametrize(
    ("name", "halfway"), [("linear", 0.55), ("cosine", 0.55), ("noam", 0.1 + 0.9 * 0.5**0.5), ("exponential", 0.1**0.5)]
)
def test_a_schedule_warms_up_and_decays_to_its_floor(name, halfway):
    share = OptimizerSettings(lr=1, min_lr=0.1, schedule=name, warmup_steps=2).shares(12)
    assert list(map(share, (0, 1, 2, 7, 12))) == near([0, 0.5, 1, halfway, 0.1])


def test_a_tie_is_wrong():
    terms = BradleyTerry()(SimpleNamespace(scores=torch.ones(2)), batch_of(1, 1, group=2, margin=[0.0, 0.0]))
    assert terms["accuracy"] == 0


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
def test_preference_losses(loss, references, expected):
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
def test_kto(loss, good, expected):
    batch = batch_of(1, label=[good], baseline=[0.5], reference_log_probs=[-4.0 if good else -2.0])
    assert loss(SimpleNamespace(log_probs=torch.tensor([-3.0])), batch)["loss"].item() == near(expected)
