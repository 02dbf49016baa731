"""DPO (Rafailov et al., 2023) and its relatives. A new one needs only `per_pair`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from alignlib.core.batch import Batch
from alignlib.core.bounds import BelowHalf, NonNegative, Positive
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import Outputs

# In nats. A policy that equals its reference has log-ratios of pure rounding, whose signs would depend on the layout.
ROUNDING = 1e-3


class Side(NamedTuple):
    """The chosen or the rejected responses, with one entry per pair."""

    log_prob: torch.Tensor  # summed over the response
    log_ratio: torch.Tensor  # less the reference's, if the loss uses one
    length: torch.Tensor


def log_sigmoid(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.logsigmoid(values)


@dataclass
class PreferenceLoss:
    family: ClassVar = "preference"
    uses_reference: ClassVar = True

    beta: Positive = 0.1
    sft_coef: NonNegative = 0.0  # the weight of the cross-entropy of the chosen responses

    def reward(self, side: Side) -> torch.Tensor:
        """The implicit reward."""
        return self.beta * side.log_ratio

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        raise NotImplementedError

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        log_probs = batch.row_sums(outputs.log_probs)
        log_ratios = log_probs - batch["reference_log_probs"] if self.uses_reference else log_probs
        columns = (log_probs, log_ratios, log_probs.new_tensor(batch.lengths))
        chosen, rejected = (Side(*(column[first::2] for column in columns)) for first in (0, 1))
        nll = -chosen.log_prob.sum() / sum((batch.whole or batch).lengths[::2])
        margin = self.reward(chosen) - self.reward(rejected)
        moved = chosen.log_ratio.abs() + rejected.log_ratio.abs() > ROUNDING
        return {
            "loss": batch.row_mean(self.per_pair(chosen, rejected)) + self.sft_coef * nll,
            "accuracy": batch.row_mean((margin > 0) & moved),
            "margin": batch.row_mean(margin),
            "chosen_reward": batch.row_mean(self.reward(chosen)),
            "rejected_reward": batch.row_mean(self.reward(rejected)),
            "chosen_nll": nll,
        }


@dataclass
class _MayAverage(PreferenceLoss):
    length_average: bool = False

    def reward(self, side: Side) -> torch.Tensor:
        return self.beta * side.log_ratio / (side.length if self.length_average else 1)


@register("loss", "sigmoid")
@dataclass
class Sigmoid(_MayAverage):
    label_smoothing: BelowHalf = 0.0  # the share of labels believed to be wrong

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        margin = self.reward(chosen) - self.reward(rejected)
        return -(1 - self.label_smoothing) * log_sigmoid(margin) - self.label_smoothing * log_sigmoid(-margin)


@register("loss", "hinge")
@dataclass
class Hinge(_MayAverage):
    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        return (1 - self.reward(chosen) + self.reward(rejected)).relu()


@register("loss", "ipo")
@dataclass
class IPO(PreferenceLoss):
    """Azar et al. (2023), on length-averaged log-ratios."""

    def reward(self, side: Side) -> torch.Tensor:
        return self.beta * side.log_ratio / side.length

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        return (chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length - 1 / (2 * self.beta)) ** 2


@register("loss", "simpo")
@dataclass
class SimPO(PreferenceLoss):
    """Meng et al. (2024)."""

    uses_reference: ClassVar = False

    beta: Positive = 2.5
    gamma: NonNegative = 1.375  # the margin asked for

    def reward(self, side: Side) -> torch.Tensor:
        return self.beta * side.log_prob / side.length

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        return -log_sigmoid(self.reward(chosen) - self.reward(rejected) - self.gamma)


@register("loss", "orpo")
@dataclass
class ORPO(PreferenceLoss):
    """Hong et al. (2024). `beta` weighs the odds ratio against the cross-entropy."""

    uses_reference: ClassVar = False

    sft_coef: NonNegative = 1.0

    def reward(self, side: Side) -> torch.Tensor:
        return self.beta * side.log_prob / side.length

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        return -self.beta * log_sigmoid(self.log_odds(chosen) - self.log_odds(rejected))

    def log_odds(self, side: Side) -> torch.Tensor:
        mean = (side.log_prob / side.length).clamp(max=-1e-6)
        return mean - (-mean.expm1()).log()
