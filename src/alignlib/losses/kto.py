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


@register("loss", "kto")
@dataclass
class KTOLoss:
    family: ClassVar = "unpaired"

    beta: Positive = 0.1
    good_weight: NonNegative = 1.0
    bad_weight: NonNegative = 1.0

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        log_ratio = batch.row_sums(outputs.log_probs) - batch["reference_log_probs"]
        good = batch["label"]
        gain = self.beta * torch.where(good, log_ratio - batch["baseline"], batch["baseline"] - log_ratio)
        terms = {
            "loss": batch.row_mean(torch.where(good, self.good_weight, self.bad_weight) * (1 - gain.sigmoid())),
            "accuracy": batch.row_mean(gain > self.beta * ROUNDING),
        }
        all_good = (batch.whole or batch)["label"]
        for name, rows, count in (("good", good, all_good.sum()), ("bad", ~good, (~all_good).sum())):
            if count:
                terms[f"{name}_reward"] = (self.beta * log_ratio * rows).sum() / int(count)
        return terms
