"""Token-level distillation (Hinton et al., 2015)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.lazy import torch
from alignlib.losses.base import Logits, Outputs
from alignlib.losses.divergences import Divergence


@dataclass(frozen=True)
class Distillation:
    """Makes a `Loss` of a divergence: (1 - ratio) * cross-entropy + ratio * temperature² * divergence.

    A distiller builds it for an update, as in `run.update(batch, policy=Distillation(run.loss))`.
    """

    term_names: ClassVar = ("loss", "divergence", "cross_entropy")

    divergence: Divergence
    ratio: float = 1.0  # the weight of the divergence; the rest goes to the cross-entropy of the batch's own tokens
    temperature: float = 1.0  # divides both models' logits in the divergence

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        return {name: batch.token_mean(values) for name, values in outputs.beside_teacher(self.per_token).items()}

    def per_token(self, logits: Logits) -> dict[str, torch.Tensor]:
        """The loss and its parts, each [positions]."""
        log_p, log_q = logits.log_probs(self.temperature)
        divergence = self.temperature**2 * self.divergence(log_p, log_q)
        if self.ratio == 1:
            return {"loss": divergence, "divergence": divergence}
        untempered = log_q if self.temperature == 1 else logits.student.log_softmax(-1)
        nll = -untempered.gather(-1, logits.targets[:, None])[:, 0]
        return {
            "loss": (1 - self.ratio) * nll + self.ratio * divergence,
            "divergence": divergence,
            "cross_entropy": nll,
        }
