"""KTO (Ethayarajh et al., 2024): alignment on single replies that are labelled good or bad."""

from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import check_interface, check_uses_reference
from alignlib.losses.kto import UnpairedLoss
from alignlib.trainers.base import OfflineTrainer, TrainerContext


@register("trainer", "kto")
@dataclass
class KTO(OfflineTrainer):
    """Makes one update on each batch of labelled replies, by any `UnpairedLoss`.

    In its batches each labelled row is followed by a mismatched one: the same prompt with another row's reply.
    The mismatched rows only estimate the KL to the reference, and are not trained on.
    """

    sections: ClassVar = {"loss": {"name": "kto"}, "reference": {}, "optimizer": {"lr": 1e-6}}
    takes: ClassVar = "labelled replies"
    loss_family: ClassVar = "unpaired"
    step_names: ClassVar = ("kl",)
    evaluation_names: ClassVar = ("kl",)

    def check_loss(self, loss: Any) -> None:
        check_interface(loss, UnpairedLoss)
        check_uses_reference(loss)

    def step(self, run: TrainerContext, batch: Batch) -> None:
        run.update(self.with_baseline(run, batch), policy=run.loss)

    def evaluate(self, run: TrainerContext, batch: Batch) -> None:
        run.log(**run.policy.measure(self.with_baseline(run, batch), run.loss))

    def with_baseline(self, run: TrainerContext, batch: Batch) -> Batch:
        """The labelled rows alone, with `reference_log_probs` and with the KL estimate as `baseline`, both [rows]."""
        batch = run.with_reference(batch)
        labelled, mismatched = batch.side(0), batch.side(1)
        log_ratio = mismatched.row_sums(run.policy.log_probs(mismatched)) - mismatched["reference_log_probs"]
        baseline = max(0.0, log_ratio.mean().item())
        run.log(kl=baseline)
        return labelled.with_rows(baseline=torch.full([len(labelled)], baseline))
