"""Token-level distillation on the data's replies, and GKD (Agarwal et al., 2024), which adds the student's own."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Fraction, Positive
from alignlib.core.registry import register
from alignlib.core.streams import stream
from alignlib.losses.distillation import Distillation
from alignlib.losses.divergences import check_divergence
from alignlib.trainers.base import SAMPLE_NAMES, Distiller, Names, TrainerContext


@register("trainer", "kd")
@dataclass
class KD(Distiller):
    """Matches the teacher's next-token distributions along the data's replies, by any `Divergence`."""

    sections: ClassVar[dict] = Distiller.sections | {"loss": {"name": "forward-kl"}, "pretrain": {}}
    takes: ClassVar = "replies"
    loss_family: ClassVar = "divergence"
    step_names: ClassVar[Names] = Distillation.term_names

    kd_ratio: Fraction = 0.5  # the weight of the divergence; the rest is the cross-entropy's
    temperature: Positive = 1.0  # divides both models' logits in the divergence

    def check_loss(self, loss: Any) -> None:
        check_divergence(loss)

    def step(self, run: TrainerContext, batch: Batch) -> None:
        self.distil(run, batch, self.kd_ratio)

    def distil(self, run: TrainerContext, batch: Batch, ratio: float = 1.0) -> None:
        """Makes one update, in which the divergence has the weight `ratio` and the cross-entropy has the rest.

        Leave `ratio` at 1 for the student's own samples, where the cross-entropy would teach it to imitate itself.
        """
        run.update(replace(batch, temperature=1.0), policy=Distillation(run.loss, ratio, self.temperature))


@register("trainer", "gkd")
@dataclass
class GKD(KD):
    """KD in which a random share of the steps replace the data's replies with the student's own samples."""

    sections: ClassVar = KD.sections | {"loss": {"name": "jsd"}, "sampling": {"max_new_tokens": 64}}
    step_names: ClassVar = (*KD.step_names, *SAMPLE_NAMES, "sampled")

    lam: Fraction = 0.5  # the share of steps that train on fresh samples of the student

    def step(self, run: TrainerContext, batch: Batch) -> None:
        on_policy = stream(*batch.key, "on-policy").random() < self.lam
        run.log(sampled=on_policy)
        if on_policy:
            self.distil(run, run.sample(batch))
        else:
            self.distil(run, batch, self.kd_ratio)
