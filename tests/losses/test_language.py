"""Worked numbers for the cross-entropy."""

from types import SimpleNamespace

import torch
from support.worked import batch_of, near

from alignlib.losses.language import cross_entropy, perplexity


def test_cross_entropy_is_a_token_mean_however_the_rows_are_batched():
    batch = batch_of(2, 1).with_tokens(log_probs=torch.tensor([0.5, 0.25, 0.125]).log())
    for split in ([[0, 1]], [[0], [1]]):
        parts = [batch.part(indices, "cpu") for indices in split]
        loss = sum(cross_entropy(SimpleNamespace(log_probs=part["log_probs"]), part)["loss"].item() for part in parts)
        assert (loss, perplexity(loss)) == (near(1.386294), near(4))
