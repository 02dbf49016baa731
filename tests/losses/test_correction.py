from types import SimpleNamespace

import pytest
import torch
from support.worked import batch_of
from torch.testing import assert_close

from alignlib.losses.correction import WEIGHTS, Correction
from alignlib.losses.group import GSPO, GRPOLoss, RLOOLoss
from alignlib.losses.ppo import ClippedPolicyLoss

LOG_RHO = torch.tensor([-1.0, -0.2]) - torch.tensor([-1.5, -1.4])  # the trainer's, less the sampler's


@pytest.mark.parametrize(
    ("settings", "weights", "truncated", "masked"),
    [
        ({"kind": "truncate"}, [1.649, 3], 0.5, 0),
        ({"kind": "mask"}, [1.649, 0], 0, 0.5),
        ({"kind": "mask", "low": 2, "high": 4}, [0, 3.320], 0, 0.5),
        ({"kind": "truncate", "level": "sequence", "high": 6}, [5.474, 5.474], 0, 0),
        ({"kind": "truncate", "level": "sequence"}, [3, 3], 1, 0),
        ({"kind": "mask", "level": "sequence"}, [0, 0], 0, 1),
        ({"kind": "none"}, [1, 1], 0, 0),
    ],
)
def test_the_worked_numbers(settings, weights, truncated, masked):
    correction, batch = Correction(**{"low": 0.5, "high": 3} | settings), batch_of(2)
    assert correction.weights(batch, LOG_RHO).tolist() == pytest.approx(weights, abs=1e-3)
    expected = {"gap": 0.85, "kl": (0.149 + 1.120) / 2, "truncated": truncated, "masked": masked}
    found = correction.mismatch(batch, LOG_RHO)
    assert found == pytest.approx({f"mismatch/{name}": value for name, value in expected.items()}, abs=1e-3)


@pytest.mark.parametrize("kind", ["truncate", "mask"])
def test_a_product_that_overflows_gives_a_finite_weight(kind):
    weights = Correction(kind, "sequence").weights(batch_of(200, 200), torch.tensor([1.0, -1.0]).repeat_interleave(200))
    assert weights[[0, -1]].tolist() == [2 if kind == "truncate" else 0, 0]


@pytest.mark.parametrize(
    "loss", [ClippedPolicyLoss(), GRPOLoss(beta=0.1), GSPO(epsilon=0.5, epsilon_high=0.5), RLOOLoss()]
)
def test_each_tokens_gradient_is_multiplied_by_its_weight(loss):
    old, weights = torch.tensor([-1.0, -2.0, -0.5, -1.5, -0.7]), torch.tensor([1.5, 0.0, 0.7, 2.0, 1.0])
    batch = batch_of(2, 3).with_tokens(old_log_probs=old, reference_log_probs=old - 0.3)
    advantages = torch.tensor([1.0, -2.0])
    if isinstance(loss, ClippedPolicyLoss):
        batch = batch.with_tokens(advantages=batch.spread(advantages))
    else:
        batch = batch.with_rows(advantages=advantages)

    def gradient(batch):
        log_probs = (old + 0.03).requires_grad_()
        return torch.autograd.grad(loss(SimpleNamespace(log_probs=log_probs), batch)["loss"], log_probs)[0]

    assert gradient(batch).all()
    assert_close(gradient(batch.with_tokens(**{WEIGHTS: weights})), weights * gradient(batch))
