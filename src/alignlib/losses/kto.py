"""KTO (Ethayarajh et al., 2024): a loss on single responses that are labelled good or bad."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import NonNegative, Positive
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import Outputs
from alignlib.losses.preference import ROUNDING


class UnpairedLoss:
    """The base class of the losses of `algorithm=kto`, on single labelled responses. A subclass writes `__call__`."""

    family: ClassVar = "unpaired"

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns `loss` and any statistics, as a `Loss` does.

        The batch has three columns, each [rows]: `label`, which is true for a good response; `reference_log_probs`,
        summed over the response; and `baseline`, the step's estimate of the KL to the reference.
        """
        raise NotImplementedError


@register("loss", "kto")
@dataclass
class KTOLoss(UnpairedLoss):
    """Raises the log-ratio of a good response above the baseline, and lowers that of a bad one below it."""

    term_names: ClassVar = ("loss", "accuracy", "good_reward", "bad_reward")

    beta: Positive = 0.1  # scales the log-ratios; a higher value keeps the policy nearer to the reference
    good_weight: NonNegative = 1.0  # the weight of the good responses' loss
    bad_weight: NonNegative = 1.0  # the weight of the bad responses' loss

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        log_ratio = batch.row_sums(outputs.log_probs) - batch["reference_log_probs"]
        good = batch["label"]
        gain = self.beta * torch.where(good, log_ratio - batch["baseline"], batch["baseline"] - log_ratio)
        terms = {
            "loss": batch.row_mean(torch.where(good, self.good_weight, self.bad_weight) * (1 - gain.sigmoid())),
            "accuracy": batch.row_mean(gain > self.beta * ROUNDING),
        }
        all_labels = (batch.whole or batch)["label"]
        for name, rows, count in (("good", good, all_labels.sum()), ("bad", ~good, (~all_labels).sum())):
            if count:
                terms[f"{name}_reward"] = (self.beta * log_ratio * rows).sum() / int(count)
        return terms
