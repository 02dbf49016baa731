"""DPO (Rafailov et al., 2023) and its relatives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from alignlib.core.batch import Batch
from alignlib.core.bounds import BelowHalf, NonNegative, Positive
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.core.transfers import to_device
from alignlib.losses.base import Outputs, check_pairs

# A log-ratio below this many nats counts as 0 in `accuracy`. While the policy equals its reference, log-ratios are
# rounding errors, whose signs would depend on the parallel layout.
ROUNDING = 1e-3


class Side(NamedTuple):
    """The chosen or the rejected responses of a micro-batch, as a `PreferenceLoss` passes them to `per_pair`."""

    log_prob: torch.Tensor  # [pairs]: the policy's log-probability of the whole response
    log_ratio: torch.Tensor  # [pairs]: `log_prob` minus the reference's; `log_prob` itself if there is no reference
    length: torch.Tensor  # [pairs]: the number of targets in the response


def log_sigmoid(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.logsigmoid(values)


@dataclass
class PreferenceLoss:
    """The base class of the losses of `algorithm=dpo`. A subclass writes `per_pair`, and perhaps `reward`.

    Its batch is grouped in pairs, with each chosen row just before its rejected one. If `uses_reference`, it has
    `reference_log_probs`, [rows], which `run.with_reference` adds.
    """

    family: ClassVar = "preference"
    uses_reference: ClassVar = True  # if false, no reference is loaded
    term_names: ClassVar = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward", "chosen_nll")

    beta: Positive = 0.1  # scales the implicit reward
    sft_coef: NonNegative = 0.0  # the weight of the cross-entropy of the chosen responses

    def reward(self, side: Side) -> torch.Tensor:
        """[pairs]: the implicit reward of one side's responses, from which `margin` and `accuracy` are logged."""
        return self.beta * side.log_ratio

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        """[pairs]: the loss of each pair."""
        raise NotImplementedError

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        check_pairs(self, batch)
        log_probs = batch.row_sums(outputs.log_probs)
        log_ratios = log_probs - batch["reference_log_probs"] if self.uses_reference else log_probs
        lengths = to_device(torch.tensor(batch.lengths, dtype=log_probs.dtype), log_probs.device)
        columns = (log_probs, log_ratios, lengths)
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
    """A preference loss whose rewards can be averaged over the response's tokens, and not summed."""

    length_average: bool = False  # divide each log-ratio by its response's length

    def reward(self, side: Side) -> torch.Tensor:
        return self.beta * side.log_ratio / (side.length if self.length_average else 1)


@register("loss", "sigmoid")
@dataclass
class Sigmoid(_MayAverage):
    """DPO's own loss: the logistic loss of the margin between the two implicit rewards."""

    label_smoothing: BelowHalf = 0.0  # the share of labels believed to be wrong

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        margin = self.reward(chosen) - self.reward(rejected)
        return -(1 - self.label_smoothing) * log_sigmoid(margin) - self.label_smoothing * log_sigmoid(-margin)


@register("loss", "hinge")
@dataclass
class Hinge(_MayAverage):
    """A loss that is 0 once the chosen response's implicit reward leads by 1."""

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        return (1 - self.reward(chosen) + self.reward(rejected)).relu()


@register("loss", "ipo")
@dataclass
class IPO(PreferenceLoss):
    """IPO (Azar et al., 2023): regresses the margin between the length-averaged log-ratios on 1 / (2 * beta)."""

    def reward(self, side: Side) -> torch.Tensor:
        return self.beta * side.log_ratio / side.length

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        return (chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length - 1 / (2 * self.beta)) ** 2


@register("loss", "simpo")
@dataclass
class SimPO(PreferenceLoss):
    """SimPO (Meng et al., 2024), whose reward is the mean log-probability per token. It needs no reference."""

    uses_reference: ClassVar = False

    beta: Positive = 2.5
    gamma: NonNegative = 1.375  # the margin by which the chosen reward should lead

    def reward(self, side: Side) -> torch.Tensor:
        return self.beta * side.log_prob / side.length

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        return -log_sigmoid(self.reward(chosen) - self.reward(rejected) - self.gamma)


@register("loss", "orpo")
@dataclass
class ORPO(PreferenceLoss):
    """ORPO (Hong et al., 2024): the cross-entropy plus `beta` times an odds-ratio loss. It needs no reference."""

    uses_reference: ClassVar = False

    sft_coef: NonNegative = 1.0

    def reward(self, side: Side) -> torch.Tensor:
        return self.beta * side.log_prob / side.length

    def per_pair(self, chosen: Side, rejected: Side) -> torch.Tensor:
        return -self.beta * log_sigmoid(self.log_odds(chosen) - self.log_odds(rejected))

    def log_odds(self, side: Side) -> torch.Tensor:
        """[pairs]: log(p / (1 - p)) of the geometric mean p of a response's token probabilities, kept below 1."""
        mean = (side.log_prob / side.length).clamp(max=-1e-6)
        return mean - (-mean.expm1()).log()
