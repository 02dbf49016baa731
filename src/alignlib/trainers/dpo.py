"""Direct preference optimisation, with any loss of `losses/preference.py`."""

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.registry import register
from alignlib.trainers.base import OfflineTrainer, TrainerContext


@register("trainer", "dpo")
@dataclass
class DPO(OfflineTrainer):
    sections: ClassVar = {"loss": {"name": "sigmoid"}, "reference": {}, "optimizer": {"lr": 1e-6}}
    takes: ClassVar = "pairs"
    loss_family: ClassVar = "preference"

    def step(self, run: TrainerContext, pairs: Batch) -> None:
        run.update(run.with_reference(pairs), policy=run.loss)

    def evaluate(self, run: TrainerContext, pairs: Batch) -> None:
        run.log(**run.policy.measure(run.with_reference(pairs), run.loss))
