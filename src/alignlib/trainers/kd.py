"""Token-level distillation on the data's replies, and GKD (Agarwal et al., 2024), which adds the student's own."""

from dataclasses import dataclass, replace
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Fraction, Positive
from alignlib.core.registry import register
from alignlib.core.streams import stream
from alignlib.losses.distillation import Distillation
from alignlib.trainers.base import Distiller, TrainerContext


@register("trainer", "kd")
@dataclass
class KD(Distiller):
    sections: ClassVar[dict] = Distiller.sections | {"loss": {"name": "forward-kl"}, "pretrain": {}}
    takes: ClassVar = "replies"
    loss_family: ClassVar = "divergence"

    kd_ratio: Fraction = 0.5  # the weight of the divergence; the rest is the cross-entropy's
    temperature: Positive = 1.0

    def step(self, run: TrainerContext, batch: Batch) -> None:
        self.distil(run, batch, self.kd_ratio)

    def distil(self, run: TrainerContext, batch: Batch, ratio: float = 1.0) -> None:
        """By default with no cross-entropy, which on its own samples would teach the student to imitate itself."""
        run.update(replace(batch, temperature=1.0), policy=Distillation(run.loss, ratio, self.temperature))


@register("trainer", "gkd")
@dataclass
class GKD(KD):
    sections: ClassVar = KD.sections | {"loss": {"name": "jsd"}, "sampling": {"max_new_tokens": 64}}

    lam: Fraction = 0.5  # the share of steps that train on fresh samples of the student

    def step(self, run: TrainerContext, batch: Batch) -> None:
        on_policy = stream(*batch.key, "on-policy").random() < self.lam
        run.log(sampled=on_policy)
        if on_policy:
            self.distil(run, run.sample(batch))
        else:
            self.distil(run, batch, self.kd_ratio)
