"""KTO (Ethayarajh et al., 2024). Each labelled row comes with a mismatched one: its prompt, another's response."""

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.trainers.base import OfflineTrainer, TrainerContext


@register("trainer", "kto")
@dataclass
class KTO(OfflineTrainer):
    sections: ClassVar = {"loss": {"name": "kto"}, "reference": {}, "optimizer": {"lr": 1e-6}}
    takes: ClassVar = "labelled replies"
    loss_family: ClassVar = "unpaired"

    def step(self, run: TrainerContext, batch: Batch) -> None:
        run.update(self.with_baseline(run, batch), policy=run.loss)

    def evaluate(self, run: TrainerContext, batch: Batch) -> None:
        run.log(**run.policy.measure(self.with_baseline(run, batch), run.loss))

    def with_baseline(self, run: TrainerContext, batch: Batch) -> Batch:
        """The labelled rows, and the estimate of the KL that their gains are measured from."""
        batch = run.with_reference(batch)
        labelled, mismatched = batch.side(0), batch.side(1)
        log_ratio = mismatched.row_sums(run.policy.log_probs(mismatched)) - mismatched["reference_log_probs"]
        baseline = max(0.0, log_ratio.mean().item())
        run.log(kl=baseline)
        return labelled.with_rows(baseline=torch.full([len(labelled)], baseline))
