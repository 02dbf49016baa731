"""Worked numbers for the clipped losses of PPO, GRPO and RLOO."""

import math
from types import SimpleNamespace

import pytest
import torch
from support.worked import near
from torch import tensor

from alignlib.core.batch import Batch, Row
from alignlib.losses.group import GSPO, GRPOLoss, RLOOLoss
from alignlib.losses.ppo import clipped_policy_loss, clipped_value_loss


def test_the_clipped_policy_and_value_losses_give_their_worked_values():
    assert clipped_policy_loss(tensor([1.5, 0.5, 1.1]), tensor([1.0, -1, 2]), 0.2).mean().item() == near(-0.866667)
    assert clipped_value_loss(tensor(1.0), tensor(0.5), tensor(1.0), 0.2).item() == near(0.045)


@pytest.mark.parametrize(("loss", "ratio"), [(GSPO(), 1.051271), (RLOOLoss(), 1.105171)])
def test_gspo_and_rloo_have_one_ratio_for_a_whole_response(loss, ratio):
    # With a negative advantage, a ratio above 1 is never clipped.
    batch = Batch([Row([1], [3, 4])]).with_tokens(old_log_probs=torch.zeros(2)).with_rows(advantages=-torch.ones(1))
    assert loss(SimpleNamespace(log_probs=torch.tensor([0.2, -0.1])), batch)["loss"] == pytest.approx(ratio, abs=1e-6)


def test_the_bias_correction_weighs_the_kl_by_the_ratio():
    batch = Batch([Row([1], [3])]).with_tokens(old_log_probs=-torch.ones(1), reference_log_probs=-2 * torch.ones(1))
    loss = GRPOLoss(beta=2, kl_bias_correction=True)
    terms = loss(SimpleNamespace(log_probs=-torch.ones(1) / 2), batch.with_rows(advantages=torch.zeros(1)))
    assert terms["loss"] == pytest.approx(2 * (math.exp(-1.5) + 1.5 - 1) * math.exp(0.5))
