"""DistiLLM-2 (Ko et al., 2025): skew KL on the teacher's response, and skew reverse KL on the student's."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Count, PositiveFraction
from alignlib.core.errors import Problem
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.base import Logits, Outputs
from alignlib.losses.divergences import mixture
from alignlib.losses.kl import exact_kl
from alignlib.trainers.base import Distiller, TrainerContext


@register("trainer", "distillm2")
@dataclass
class DistiLLM2(Distiller):
    """Trains on two responses to each prompt, the teacher's and then the student's, both sampled before training."""

    sections: ClassVar = Distiller.sections | {"sampling": {"max_new_tokens": 64, "temperature": 0.8, "top_p": 0.95}}
    responders: ClassVar = ("teacher", "policy")
    step_names: ClassVar = ("student_weight", "alpha")

    alpha: PositiveFraction = 0.1  # the skew: the share of the response's author in the mixture
    rising_weight: bool = False  # by half-way, the student's responses weigh 1.5 and the teacher's 0.5
    adaptive_skew: bool = False  # a row on which the models differ little gets a smaller alpha
    gap_steps: Count = 10  # the steps at the start that measure the models' usual difference

    def __post_init__(self) -> None:
        if not self.adaptive_skew and self.gap_steps != DistiLLM2.gap_steps:
            message = "algorithm.gap_steps acts only with algorithm.adaptive_skew=true. Set it."
            raise Problem("algorithm.gap_steps", message, also=["algorithm.adaptive_skew"])
        self.gaps: list[list[float]] = []  # [gap_steps, 2]: the mean gap on the teacher's and the student's responses

    def step(self, run: TrainerContext, prompts: Batch) -> None:
        pairs = run.with_responses(prompts)
        weight = 1 + 0.5 * min(1, 2 * run.steps_done / run.total_steps) if self.rising_weight else 1.0
        alphas, lengths = self.skews(run, pairs), torch.tensor(pairs.lengths)
        run.log(student_weight=weight, alpha=alphas.mean())
        per_row = {
            "by_student": torch.arange(len(pairs)) % 2 == 1,
            "weight": torch.tensor([2 - weight, weight]).repeat(len(prompts)) / lengths,
            "alpha": alphas,
        }
        run.update(
            pairs.with_tokens(**{name: each.repeat_interleave(lengths) for name, each in per_row.items()}),
            policy=self.loss,
        )

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": batch.row_mean(outputs.beside_teacher(partial(self.per_token, batch))["loss"])}

    def per_token(self, batch: Batch, logits: Logits) -> dict[str, torch.Tensor]:
        """[positions]: the weighted KL from the model that wrote the response to its mixture with the other."""
        log_p, log_q = logits.log_probs()
        by_student, alpha = (batch[name][logits.at, None] for name in ("by_student", "alpha"))
        # On the student's own responses, no gradient flows through its share of the mixture.
        author, other = torch.where(by_student, log_q, log_p), torch.where(by_student, log_p, log_q)
        return {"loss": batch["weight"][logits.at] * exact_kl(author, mixture(author.detach(), other, alpha))}

    def skews(self, run: TrainerContext, pairs: Batch) -> torch.Tensor:
        """[rows]: each response's alpha. A gap is the author's probability per token minus the other model's."""
        alphas = torch.full([len(pairs)], self.alpha)
        if not self.adaptive_skew:
            return alphas
        p, q = (
            (pairs.row_sums(role.log_probs(pairs)) / torch.tensor(pairs.lengths)).exp()
            for role in (run.teacher, run.policy)
        )
        gaps = (p - q).view(-1, 2) * torch.tensor([1, -1])
        if len(self.gaps) < self.gap_steps:
            self.gaps.append(gaps.mean(0).tolist())
            return alphas
        return self.skew(torch.tensor(self.gaps).mean(0), gaps).flatten()

    def skew(self, usual: torch.Tensor, gap: torch.Tensor) -> torch.Tensor:
        """[pairs, 2]: the alphas for each `gap`, [pairs, 2], given the `usual` gaps, [2]."""
        return (1 - (1 - self.alpha) * usual / (gap + 1e-5)).clamp(min(0.01, self.alpha), self.alpha)

    def state_dict(self) -> dict[str, Any]:
        return {"gaps": self.gaps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gaps = state["gaps"]
