"""DistiLLM (Ko et al., 2024): a skew divergence, with an adaptive share of the student's samples, often replayed."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from alignlib.core.batch import Batch
from alignlib.core.bounds import Count, Fraction, NonNegative
from alignlib.core.registry import register
from alignlib.core.streams import stream
from alignlib.losses.language import cross_entropy
from alignlib.trainers.base import SAMPLE_NAMES, TrainerContext
from alignlib.trainers.kd import KD

logger = logging.getLogger(__name__)


@register("trainer", "distillm")
@dataclass
class DistiLLM(KD):
    """KD in which each step trains on the data's replies, on fresh samples of the student, or on replayed ones.

    The share of steps that use samples, `phi`, rises by 0.1 whenever the validation loss has risen by `loss_eps`.
    """

    sections: ClassVar = KD.sections | {
        "loss": {"name": "skew-reverse-kl"},
        "buffer": {"name": "replay"},
        "sampling": {"max_new_tokens": 64},
    }
    buffer_family: ClassVar = "replay"
    step_names: ClassVar = (*KD.step_names, *SAMPLE_NAMES, "sampled", "replayed", "threshold", "validation_loss")

    kd_ratio: Fraction = 1.0
    threshold: Fraction = 0.0  # the share of steps that train on the student's samples, at the start
    validate_every: Count | None = 100  # steps between validations; null keeps the threshold fixed
    loss_eps: NonNegative = 0.1  # the rise in validation loss that raises the threshold
    replay_ratio: Literal["decreasing", "constant", "increasing"] = "decreasing"  # the trend of fresh over replayed

    def __post_init__(self) -> None:
        self.raises = 0  # the times that the threshold has been raised
        self.baseline: float | None = None  # the validation loss when it last was, or else the first one

    @property
    def validates(self) -> bool:
        return self.validate_every is not None

    @property
    def phi(self) -> float:
        """The threshold now: the probability that a step trains on the student's samples."""
        return min(self.threshold + 0.1 * self.raises, 1.0)

    def step(self, run: TrainerContext, batch: Batch) -> None:
        if self.validate_every and run.steps_done % self.validate_every == 0:
            loss = run.policy.measure(run.held_out(), cross_entropy)["loss"]
            run.log(validation_loss=loss)
            self.adapt(loss)
        source = self.choose(stream(*batch.key, "source").random(), run.steps_done / run.total_steps, run.buffer.full)
        run.log(threshold=self.phi, sampled=source == "sample", replayed=source == "replay")
        if source == "sample":
            run.buffer.add(batch := run.sample(batch))
        elif source == "replay":
            batch = run.buffer.draw(len(batch), batch.key)
        self.distil(run, batch, self.kd_ratio if source == "gold" else 1.0)
        if not self.phi and run.steps_done == run.total_steps // 2:
            logger.warning("The threshold is still 0, so the student has not sampled. Try algorithm.threshold=0.3.")

    def choose(self, u: float, progress: float, full: bool) -> str:
        """Where a step's rows come from: `gold` (the data), `sample` or `replay`.

        `u` is uniform in [0, 1), and `progress` is the finished share of the run. Only a `full` buffer is replayed.
        """
        fresh = {"decreasing": 1 - progress, "constant": 0.5, "increasing": progress}[self.replay_ratio]
        if u >= self.phi:
            return "gold"
        return "sample" if u < self.phi * fresh or not full else "replay"

    def adapt(self, loss: float) -> None:
        """Raises the threshold if this validation loss is `loss_eps` above the baseline."""
        if self.baseline is None:
            self.baseline = loss
        elif loss >= self.baseline + self.loss_eps:
            self.raises, self.baseline = self.raises + 1, loss

    def state_dict(self) -> dict[str, Any]:
        return {"raises": self.raises, "baseline": self.baseline}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.raises, self.baseline = state["raises"], state["baseline"]
