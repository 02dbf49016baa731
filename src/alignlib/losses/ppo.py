"""PPO's clipped objectives (Schulman et al., 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Positive
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import Outputs
from alignlib.losses.correction import corrected


def clipped_policy_loss(
    ratio: torch.Tensor, advantages: torch.Tensor, epsilon: float, high: float | None = None
) -> torch.Tensor:
    """PPO's clipped surrogate loss, with the probability ratio clipped to [1 - epsilon, 1 + high].

    `ratio`, `advantages` and the result have one shape, [targets] or [rows]. `high` is by default `epsilon`.
    """
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - epsilon, 1 + (high or epsilon)))


def clipped_value_loss(values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float) -> torch.Tensor:
    """Half the squared error of `values`, or of `values` clipped to within `clip` of `old`, whichever is larger.

    All the tensors, and the result, are [targets].
    """
    clipped = values.clamp(old - clip, old + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


class PolicyLoss:
    """The base class of the policy's losses in `algorithm=ppo` and `minillm-kd`. A subclass writes `__call__`."""

    family: ClassVar = "policy"

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns `loss` and any statistics, as a `Loss` does.

        The batch has `advantages`, and the `old_log_probs` that a probability ratio divides by. Both are [targets].
        """
        raise NotImplementedError


@register("loss", "ppo-clip")
@dataclass
class ClippedPolicyLoss(PolicyLoss):
    """PPO's clipped surrogate loss, averaged over tokens."""

    term_names: ClassVar = ("loss", "policy_loss", "clip_fraction")
    takes_correction: ClassVar = True

    epsilon: Positive = 0.2  # how far the probability ratio may move from 1 before it is clipped

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        ratio = (outputs.log_probs - batch["old_log_probs"]).exp()
        loss = batch.token_mean(corrected(batch, clipped_policy_loss(ratio, batch["advantages"], self.epsilon)))
        return {"loss": loss, "policy_loss": loss, "clip_fraction": batch.token_mean((ratio - 1).abs() > self.epsilon)}


DRIFT_NAMES = ("ratio", "approx_kl", "log_prob_gap")


def drift(outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
    """Statistics of how far the policy's log-probabilities now are from the batch's `old_log_probs`."""
    log_ratio = (outputs.log_probs - batch["old_log_probs"]).detach()
    return {
        "ratio": batch.token_mean(log_ratio.exp()),
        "approx_kl": batch.token_mean(log_ratio.expm1() - log_ratio),
        "log_prob_gap": batch.token_mean(log_ratio.abs()),
    }
