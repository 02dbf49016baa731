"""The losses of GRPO and RLOO, which have one advantage for each response, and no critic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from alignlib.core.batch import Batch
from alignlib.core.bounds import Natural, NonNegative, Positive
from alignlib.core.errors import Problem
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import Outputs
from alignlib.losses.correction import corrected
from alignlib.losses.kl import ESTIMATORS
from alignlib.losses.ppo import clipped_policy_loss


class GroupLoss:
    """The base class of the losses of `algorithm=grpo`. A subclass writes `__call__`.

    The trainer reads the attributes below when it prepares a batch. A subclass may give them other values, or
    declare them as dataclass fields, which makes them config keys.
    """

    family: ClassVar = "group"

    scale_by_std: bool = True  # divide each advantage by the standard deviation of its group's scores
    ratio: Literal["token", "sequence"] = "token"  # at `sequence`, half-precision `old_log_probs` are recomputed
    reduction: Literal["token", "sequence", "constant"] = "token"  # how `mean` averages
    mask_truncated: bool = False  # a response that was cut off counts in its group's mean, but is not trained on
    resample: int = 0  # the most rounds in which groups whose scores all tie are replaced by other prompts

    @property
    def uses_reference(self) -> bool:
        """Whether a reference is loaded, and the batch has `reference_log_probs`. By default it is false."""
        return False

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns `loss` and any statistics, as a `Loss` does.

        The batch has `advantages` and `scores`, [rows], and `old_log_probs`, [targets].
        If `uses_reference`, it has `reference_log_probs`, [targets], too.
        """
        raise NotImplementedError

    def mean(self, batch: Batch, per_token: torch.Tensor) -> torch.Tensor:
        """Averages `per_token`, [targets], over the whole update, by `reduction`.

        `token` weighs all tokens alike, and `sequence` all responses. `constant` divides each response's sum by
        `sampling.max_new_tokens`.
        """
        if self.reduction == "token":
            return batch.token_mean(per_token)
        share = batch.per_row.get("kept_share", 1)  # a masked response counts as a row whose loss is 0
        if self.reduction == "sequence" and "episode_targets" in batch.per_row:  # some rows are parts of an episode
            return batch.row_mean(share * batch.row_sums(per_token) / batch["episode_targets"])
        if self.reduction == "sequence":
            return batch.row_mean(share * batch.row_means(per_token))
        return batch.row_mean(share * batch.row_sums(per_token) / batch["max_new_tokens"])


@register("loss", "grpo")
@dataclass
class GRPOLoss(GroupLoss):
    """GRPO's clipped loss (Shao et al., 2024). Dr. GRPO, DAPO and GSPO are this loss with other defaults."""

    term_names: ClassVar = ("loss", "policy_loss", "clip_fraction")
    takes_correction: ClassVar = True

    epsilon: Positive = 0.2  # the probability ratio is clipped below 1 - epsilon
    epsilon_high: Positive | None = None  # and above 1 + epsilon_high; by default `epsilon`
    beta: NonNegative = 0.0  # the weight of the KL to the reference; at 0 none is loaded
    kl_bias_correction: bool = False  # weigh that KL by the probability ratio
    scale_by_std: bool = True
    ratio: Literal["token", "sequence"] = "token"  # one ratio for each token, or their geometric mean for all
    reduction: Literal["token", "sequence", "constant"] = "token"  # average over tokens, responses, or max_new_tokens
    mask_truncated: bool = False  # a response that was cut off counts in its group's mean, but is not trained on
    resample: Natural = 0  # the most rounds in which tied groups are replaced

    def __post_init__(self) -> None:
        if self.kl_bias_correction and not self.beta:
            message = "loss.kl_bias_correction acts only with a KL term. Set loss.beta."
            raise Problem("loss.kl_bias_correction", message, also=["loss.beta"])

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        log_ratio = outputs.log_probs - batch["old_log_probs"]
        if self.ratio == "sequence":  # the row's value with each token's own gradient, as in the paper's GSPO-token
            log_ratio = batch.spread(batch.row_means(log_ratio.detach())) + (log_ratio - log_ratio.detach())
        ratio, advantages = log_ratio.exp(), batch.spread(batch["advantages"])
        loss = clipped_policy_loss(ratio, advantages, self.epsilon, self.epsilon_high)
        terms = {
            "policy_loss": self.mean(batch, corrected(batch, loss)),
            "clip_fraction": batch.token_mean(loss > -advantages * ratio),
        }
        if self.beta:
            kl = ESTIMATORS["k3"](outputs.log_probs - batch["reference_log_probs"])
            loss = loss + self.beta * kl * (ratio if self.kl_bias_correction else 1)
        return terms | {"loss": self.mean(batch, corrected(batch, loss))}


@register("loss", "dr-grpo")
@dataclass
class DrGRPO(GRPOLoss):
    """Dr. GRPO (Liu et al., 2025), which divides by neither a group's deviation nor a response's length."""

    scale_by_std: bool = False
    reduction: Literal["token", "sequence", "constant"] = "constant"


@register("loss", "dapo")
@dataclass
class DAPO(GRPOLoss):
    """DAPO (Yu et al., 2025), with a higher upper clip and dynamic sampling."""

    epsilon_high: Positive | None = 0.28
    resample: Natural = 3


@register("loss", "gspo")
@dataclass
class GSPO(GRPOLoss):
    """GSPO (Zheng et al., 2025), which clips one length-normalised ratio for each response."""

    epsilon: Positive = 3e-4
    epsilon_high: Positive | None = 4e-4
    ratio: Literal["token", "sequence"] = "sequence"
    reduction: Literal["token", "sequence", "constant"] = "sequence"


@register("loss", "cispo")
@dataclass
class CISPO(GroupLoss):
    """CISPO (MiniMax, 2025), which clips each token's importance weight, so that no token loses its gradient."""

    term_names: ClassVar = ("loss", "clip_fraction")
    takes_correction: ClassVar = True

    epsilon: Positive = 1.0  # the weight is at least 1 - epsilon, so by default it has no floor
    epsilon_high: Positive = 4.0  # and at most 1 + epsilon_high
    scale_by_std: bool = True
    mask_truncated: bool = False  # a response that was cut off counts in its group's mean, but is not trained on
    resample: Natural = 0  # the most rounds in which tied groups are replaced

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        ratio = (outputs.log_probs.detach() - batch["old_log_probs"]).exp()
        weight = ratio.clamp(1 - self.epsilon, 1 + self.epsilon_high)
        loss = -weight * batch.spread(batch["advantages"]) * outputs.log_probs
        return {"loss": self.mean(batch, corrected(batch, loss)), "clip_fraction": batch.token_mean(weight != ratio)}


class LeaveOneOutLoss:
    """The base class of the losses of `algorithm=rloo`. A subclass writes `__call__`.

    It may give `beta` another value, or declare it as a dataclass field, which makes it a config key.
    """

    family: ClassVar = "leave-one-out"

    beta: float = 0.0  # the trainer subtracts this times the KL to the reference from each response's score

    @property
    def uses_reference(self) -> bool:
        """Whether a reference is loaded, and the batch has `reference_log_probs`. It is true if `beta` is above 0."""
        return self.beta > 0

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns `loss` and any statistics, as a `Loss` does.

        The batch has `advantages` and `scores`, [rows], and `old_log_probs`, [targets].
        If `uses_reference`, it has `reference_log_probs`, [targets], too.
        """
        raise NotImplementedError


@register("loss", "rloo")
@dataclass
class RLOOLoss(LeaveOneOutLoss):
    """PPO's clipped loss with a whole response as one action, which has one probability ratio."""

    term_names: ClassVar = ("loss", "policy_loss", "clip_fraction")
    takes_correction: ClassVar = True

    epsilon: Positive = 0.2  # how far a response's probability ratio may move from 1 before it is clipped
    beta: NonNegative = 0.05  # the weight of the KL that is subtracted from each score; at 0 no reference is loaded

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        log_ratio = outputs.log_probs - batch["old_log_probs"]
        # A token has no loss of its own here, so a correction weights its share of the gradient.
        ratio = batch.row_sums(log_ratio.detach() + corrected(batch, log_ratio - log_ratio.detach())).exp()
        per_row = clipped_policy_loss(ratio, batch["advantages"], self.epsilon)
        loss = batch.row_mean(per_row)
        return {
            "loss": loss,
            "policy_loss": loss,
            "clip_fraction": batch.row_mean(per_row > -batch["advantages"] * ratio),
        }
