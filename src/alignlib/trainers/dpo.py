"""Direct preference optimisation (Rafailov et al., 2023)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.registry import register
from alignlib.losses.base import check_interface
from alignlib.losses.preference import PreferenceLoss
from alignlib.trainers.base import OfflineTrainer, TrainerContext


@register("trainer", "dpo")
@dataclass
class DPO(OfflineTrainer):
    """Makes one update on each batch of chosen and rejected replies, by any `PreferenceLoss`."""

    sections: ClassVar = {"loss": {"name": "sigmoid"}, "reference": {}, "optimizer": {"lr": 1e-6}}
    takes: ClassVar = "pairs"
    loss_family: ClassVar = "preference"

    def check_loss(self, loss: Any) -> None:
        check_interface(loss, PreferenceLoss, writes="per_pair")

    def step(self, run: TrainerContext, pairs: Batch) -> None:
        run.update(run.with_reference(pairs), policy=run.loss)

    def evaluate(self, run: TrainerContext, pairs: Batch) -> None:
        run.log(**run.policy.measure(run.with_reference(pairs), run.loss))
