"""The loss of SFT and language modelling."""

from __future__ import annotations

import math

from alignlib.core.batch import Batch
from alignlib.core.lazy import torch
from alignlib.losses.base import Outputs


def cross_entropy(outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
    """The `Loss` of SFT: the mean negative log-probability of the batch's target tokens."""
    return {"loss": batch.token_mean(-outputs.log_probs)}


def perplexity(cross_entropy: float) -> float:
    """The perplexity of a cross-entropy in nats per token."""
    return math.exp(min(cross_entropy, 700))  # beyond that a float overflows
